"""Experiments on what an engine's backend makes of a layer's options."""

import signal

import torch
from bench import far_from, raises, textbook


def decode_window_one_key_short(b):
    """Against a prefill of the same request on the same layer."""
    q, k, v = b.qkv(2, 40)
    assert not far_from(b.call(q, k, v, window=(3, 0))[0], textbook(q, k, v, 3, 0)[0])[0]
    q = q[:, 1:]
    out = b.call(q, k, v, window=(3, 0))[0]
    wrong, by = far_from(out, textbook(q, k, v, 3, 0)[0])
    return wrong and not far_from(out, textbook(q, k, v, 2, 0)[0])[0], f"{by}, and right for a window of one key fewer"


def softcap_ignored(b):
    inputs = b.qkv(8, 40)
    same = b.call(*inputs, softcap=0.5)[0].equal(b.call(*inputs)[0])
    return same, "the same bits as without a softcap" if same else "another result"


def window_ignored(b):
    inputs = b.qkv(8, 40)
    out = b.call(*inputs, window=(3, 0))[0]
    return not far_from(out, textbook(*inputs, right=0)[0])[0], far_from(out, textbook(*inputs, 3, 0)[0])[1]


def alibi_raises(b):
    inputs = b.qkv(8, 40)
    b.call(*inputs)
    return raises(lambda: b.call(*inputs, alibi_slopes=[0.5, 0.25]), ["scheduler_metadata"])


def sinks_of_many_heads_raise(b):
    def call(heads):
        return b.call(*b.qkv(8, 40, heads=(heads, 8)), sinks=torch.zeros(heads, dtype=b.dtype, device=b.device))

    call(64)
    return raises(lambda: call(72), ["heads <= 64"])


def decode_without_a_positive_scale_wrong(b):
    """V is all ones, so the output must be too."""
    q, k, v = b.qkv(1, 70, heads=(16, 1))
    ones = torch.ones_like(q)
    seen = [far_from(b.call(q, k, torch.ones_like(v), scale=scale)[0][..., :128], ones) for scale in (0.25, 0.0, -0.25)]
    assert not seen[0][0]
    return seen[1][0] or seen[2][0], f"{seen[1][1]} at a scale of 0, and {seen[2][1]} at -0.25"


def narrow_cache_write_hangs_sigalrm(b):
    """Two KV heads of 16 return, and two of 8 do not."""
    b.call(*b.qkv(70, 70, d=16))[0].cpu()
    signal.alarm(5)
    b.call(*b.qkv(70, 70, d=8))[0].cpu()
    signal.alarm(0)
    return False, "it returned"


def decodes_rightly(b):
    """Not a fault: it shows that a direct call of MLA is wired rightly."""
    q, k, v = b.qkv(1, 70, batch=3, d=64, heads=(16, 1))
    far, by = far_from(b.call(q, k, v, scale=0.125)[0][..., :64], textbook(q, k, v)[0])
    return not far, by


def is_right(b):
    """Not a fault: it shows that a direct call is wired rightly. It is not for MLA."""
    wrong = [far_from(b.call(*x, causal=True)[0], textbook(*x, right=0)[0]) for x in (b.qkv(8, 40), b.qkv(1, 40, 3))]
    return not any(far for far, _ in wrong), ", ".join(by for _, by in wrong)
