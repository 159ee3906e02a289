"""A Q that is a part of a QKV buffer must get the gradient of its contiguous copy. It prints `dQ differs by 1.85`."""

import cudnn
import torch

torch.manual_seed(0)
qkv = torch.randn(40, 3, 2, 128, dtype=torch.bfloat16, device="cuda")
starts = torch.tensor([0, 20, 40], dtype=torch.int32, device="cuda")
lengths = {"cu_seqlens_q": starts, "cu_seqlens_kv": starts, "max_seqlen_q": 20, "max_seqlen_kv": 20}
gradients = []
for q in (qkv[:, 0].contiguous(), qkv[:, 0]):
    q, k, v = (x.detach().requires_grad_() for x in (q, qkv[:, 1].contiguous(), qkv[:, 2].contiguous()))
    out, _ = cudnn.sdpa_torch(q, k, v, return_lse=True, **lengths)
    gradients += torch.autograd.grad(out, q, torch.ones_like(out))
error = (gradients[0] - gradients[1]).abs().max().item()
print(f"dQ differs by {error:.2f}")
assert error < 0.05
