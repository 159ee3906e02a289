"""Start it with `PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --padding=4096 --error-exitcode=1 python`. That
reports a read 1 byte after V's allocation of 8,192 bytes. The library was built from commit `0251105`.
"""

import torch
from flash_attn_interface import flash_attn_with_kvcache

shapes = (1, 67, 2, 64), (8, 16, 2, 64), (8, 16, 2, 16)
q, k, v = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
table = torch.arange(8, dtype=torch.int32, device="cuda")[None]
flash_attn_with_kvcache(q, k, v, page_table=table, cache_seqlens=128, causal=True)
torch.cuda.synchronize()
