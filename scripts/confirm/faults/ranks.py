"""Experiments on kernels that run on several ranks."""

import torch
from bench import far_from, textbook


def ring_dk_and_dv_wrong(b):
    inputs = b.qkv(8, 8, d=16, grad=True)
    out = textbook(*inputs)[0]
    want = [out, *torch.autograd.grad(out.square().sum(), inputs)]
    got = b.call(*(x.detach() for x in inputs))
    (out_wrong, _), (dq_wrong, _), (dk_wrong, dk_by), (dv_wrong, dv_by) = map(far_from, got, want)
    assert not out_wrong and not dq_wrong
    return dk_wrong and dv_wrong, f"dK is {dk_by}, and dV is {dv_by}"
