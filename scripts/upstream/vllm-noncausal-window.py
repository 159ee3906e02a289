"""V is all ones, so the output must be too. It prints `[1.0, 0.75, 0.6, 0.4, 0.2, 0.0, 0.0, 0.0]`. It also shows the
fault without a GPU, if `TRITON_INTERPRET=1` is set and `CUDA_VISIBLE_DEVICES` is empty.
"""

import torch
from vllm.v1.attention.ops.triton_unified_attention import unified_attention

device = "cuda" if torch.cuda.is_available() else "cpu"
q = torch.zeros(8, 1, 64, dtype=torch.float16, device=device)  # every visible key has the same weight
k = torch.zeros(1, 16, 1, 64, dtype=torch.float16, device=device)
v, out = torch.ones_like(k), torch.empty_like(q)
starts, lengths, table = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 8], [8], [[0]]))
scale, causal, window = 0.125, False, (2, 2)
unified_attention(q, k, v, out, starts, 8, lengths, 8, scale, causal, window, table, 0, None, None, None)
print([round(x, 2) for x in out[:, 0, 0].tolist()])
assert (out - 1).abs().max() < 0.01, "V is all ones, so the output must be too"
