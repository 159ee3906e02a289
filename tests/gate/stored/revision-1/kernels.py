"""Kernels as their owners wrote them for the first release. The files beside this one are what that release wrote."""

import torch

from attn_conformance import Backend, Capabilities, Unsupported, kernel, reference_attention


@kernel(name="function", device="cpu", layout="bhsd", lse_base="2", dtypes=("fp32", "bf16"))
def attend(q, k, v, *, scale, causal, window):
    if q.shape[-1] == 128:
        raise Unsupported("too wide")
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out, lse = reference_attention(q, k, v, scale=scale, causal=causal, window=window)
    return out.transpose(1, 2).to(q.dtype), lse.float().nan_to_num(neginf=torch.inf) / 0.6931471805599453


@kernel(name="coarse", device="cpu", precision="scores16", backward=True)
def attend_coarsely(q, k, v, *, scale, causal):
    out, lse = reference_attention(q, k, v, scale=scale, causal=causal)
    return out.to(q.dtype), lse.to(q.dtype)


class Subclass(Backend):
    name, device = "subclass", "cpu"
    capabilities = Capabilities(dtypes=("fp32", "bf16"))

    def declines(self, case):
        return "too long" if max(case.kv) > 64 else None

    def attend(self, tensors, options):
        if tensors[0].shape[-1] == 72:
            raise ValueError("the head size is not a power of two")
        return reference_attention(*tensors)[0].to(tensors[0].dtype)

    def refuses(self, error):
        return isinstance(error, ValueError)
