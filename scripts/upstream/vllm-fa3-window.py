"""It counts each query's keys from its LSE. At head dim 128, a window of 256 is right, and with one of 301, 83 queries
see too many. With Phi-3's head dim of 96 and window of 2,047, 389 of 3,000 queries do.
"""

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

n, wrong = 3000, 0
starts = torch.tensor([0, n], dtype=torch.int32, device="cuda")
for d, window in ((128, 256), (128, 301), (96, 2047)):
    q = k = v = torch.zeros(n, 1, d, dtype=torch.bfloat16, device="cuda")  # every visible key has the weight 1
    lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": n, "max_seqlen_k": n}
    options = {"causal": True, "window_size": [window - 1, 0], "return_softmax_lse": True, "fa_version": 3}
    keys_seen = flash_attn_varlen_func(q, k, v, **lengths, **options)[1][0].exp().round()
    queries = (keys_seen > window).nonzero().flatten().tolist()
    print(f"head dim {d}, window {window}: {len(queries)} queries see too many keys, from {queries[:1]}")
    wrong += len(queries)
assert not wrong
