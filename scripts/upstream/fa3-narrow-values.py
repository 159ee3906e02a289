"""V is all ones, so the output must be too. It prints every eighth column of a row,
`[1.0, 1.0, 0.0, 0.0, 0.0, 0.0]`.
"""

import torch
from flash_attn_interface import flash_attn_with_kvcache

shapes = (1, 20, 2, 16), (8, 16, 2, 16), (8, 16, 2, 48)
q, k, v = (torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
table = torch.arange(8, dtype=torch.int32, device="cuda")[None]
out = flash_attn_with_kvcache(q, k, v, page_table=table, cache_seqlens=128)
print(out[0, 0, 0, ::8].tolist())
assert (out == 1).all()
