"""Experiments on what an engine's backend makes of a layer's options."""

import math
import os
import signal
import tempfile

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


def _is_uncapped(b, queries, **options):
    inputs = b.qkv(queries, 40, d=256)
    far, by = far_from(b.call(*inputs, softcap=0.25, **options)[0], textbook(*inputs, right=0)[0], by=0.02)
    return not far, f"{by} from the result with no softcap"


def softcap_ignored_in_decoding(b):
    assert not _is_uncapped(b, 8)[0]
    return _is_uncapped(b, 1)


def softcap_ignored_beside_sinks(b):
    return _is_uncapped(b, 8, sinks=b.sinks(-100))


def alibi_ignored(b):
    inputs = b.qkv(8, 40)
    same = b.call(*inputs, alibi_slopes=[0.5, 0.25])[0].equal(b.call(*inputs)[0])
    return same, "the same bits as without ALiBi" if same else "another result"


def logits_summed_in_fp16(b):
    """Every product of Q and K gains 4,096, which softmax cancels. In bf16 the sums are in fp32."""

    def error(dtype):
        b.dtype = dtype
        q, k, v = b.qkv(70, 70, d=64)
        q[..., 0] = k[..., 0] = 64
        return far_from(b.call(q, k, v)[0], textbook(q, k, v, right=0)[0], by=0.05)

    assert not error(torch.bfloat16)[0]
    return error(torch.float16)


def prefill_at_head_dim_72_wrong(b):
    def error(d):
        inputs = b.qkv(70, 70, d=d)
        return far_from(b.call(*inputs)[0], textbook(*inputs, right=0)[0])

    assert not error(64)[0]
    return error(72)


def decode_at_head_dim_192_wrong(b):
    def error(d):
        inputs = b.qkv(1, 10, d=d)
        return far_from(b.call(*inputs, prefills=False)[0], textbook(*inputs)[0], by=0.05)

    assert not error(128)[0]
    return error(192)


def many_heads_merged_in_the_wrong_base(b):
    """The backend's own merge, of two states whose LSE is in base 2, as FlashInfer returns it."""
    from sglang.srt.layers.attention.flashinfer_backend import _safe_merge_state

    q, k, v = b.qkv(1, 40, heads=(96, 8))
    states = []
    for part in (slice(36, 40), slice(0, 36)):
        out, lse = textbook(q, k[:, part], v[:, part])
        states += [out[0].half().contiguous(), (lse[0].T / math.log(2)).float().contiguous()]
    return far_from(_safe_merge_state(*states)[0], textbook(q, k, v)[0][0], by=0.05)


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


def _latent_error(b, queries, scale):
    q, k, v = b.qkv(queries, 70, d=64, heads=(16, 1))
    out = b.call(q, k, v, scale=scale)[0][..., :64]
    return far_from(out, textbook(q, k, v, right=0, scale=scale)[0], by=0.05)


def latent_negative_scale_wrong(b):
    assert not _latent_error(b, 1, 0.25)[0]
    return _latent_error(b, 1, -0.25)


def latent_scale_of_0_or_less_wrong(b):
    """At a scale of 0, some kernels go wrong only where causal masking hides a key."""
    assert not _latent_error(b, 20, 0.25)[0]
    negative, negative_by = latent_negative_scale_wrong(b)
    zero, zero_by = _latent_error(b, 20, 0.0)
    return negative and zero, f"{zero_by} at a scale of 0, and {negative_by} at -0.25"


def causal_though_told_not_to_be(b):
    inputs = b.qkv(8, 8)
    out = b.call(*inputs, causal=False)[0]
    wrong, by = far_from(out, textbook(*inputs)[0])
    return wrong and not far_from(out, textbook(*inputs, right=0)[0])[0], f"{by}, and right for a causal mask"


def drafts_in_a_chunked_layer_raise(b):
    """Triton's caches would hide it, if they held the same kernel from a layer without chunks."""
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TRITON_CACHE_DIR"] = empty
        b.call(*b.qkv(20, 70), chunk=64, page=16)
        return raises(lambda: b.call(*b.qkv(3, 70), chunk=64, page=16), ["split_k_segment_layout"])


def large_group_does_not_compile(b):
    b.call(*b.qkv(1, 40, heads=(16, 1)))
    return raises(lambda: b.call(*b.qkv(1, 40, heads=(48, 1))), ["static assertion failed"])


def narrow_cache_write_hangs_sigalrm(b):
    """Two KV heads of 16 return, and two of 8 do not."""
    b.call(*b.qkv(70, 70, d=16))[0].cpu()
    signal.alarm(5)
    b.call(*b.qkv(70, 70, d=8))[0].cpu()
    signal.alarm(0)
    return False, "it returned"


def decodes_rightly(b):
    """Not a fault: it shows that a direct call of MLA is wired rightly."""
    far, by = _latent_error(b, 1, 0.125)
    return not far, by


def is_right(b):
    """Not a fault: it shows that a direct call is wired rightly. It is not for MLA."""
    wrong = [far_from(b.call(*x, causal=True)[0], textbook(*x, right=0)[0]) for x in (b.qkv(8, 40), b.qkv(1, 40, 3))]
    return not any(far for far, _ in wrong), ", ".join(by for _, by in wrong)
