"""Kernels as their owners wrote them for revision 2. The files beside this one are what that release wrote."""

import torch

from attn_conformance import Backend, Capabilities, kernel, reference_attention


@kernel(name="trainer", device="cpu", dtypes=("fp32", "bf16"), backward=True, deterministic=True)
def attend(q, k, v, *, scale, causal, window, block_size=64):
    # dK and dV are 3% too large, and a row with no keys has an LSE of +inf.
    k, v = (x.double() * 1.03 - x.detach().double() * 0.03 for x in (k, v))
    out, lse = reference_attention(q.double(), k, v, scale=scale, causal=causal, window=window)
    return out.to(q.dtype), lse.detach().float().nan_to_num(neginf=torch.inf)


class Subclass(Backend):
    name, device = "subclass", "cpu"
    capabilities = Capabilities(dtypes=("fp32",))

    def declines(self, case):
        return "too long" if max(case.kv) > 64 else None

    def attend(self, tensors, options):
        return reference_attention(*tensors)[0].to(tensors[0].dtype)
