"""Experiments on strides, alignment, and results that depend on other memory or other calls."""

import math

import torch
from bench import far_from, raises, textbook

VIEWS = {
    "plain": lambda x: x,
    "padded": lambda x: torch.cat([x, x[..., :8]], 3)[..., :-8],
    "every other token": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "part of QKV": lambda x: x.repeat(1, 1, 3, 1).chunk(3, 2)[1],
}


def _offset_by_one(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def unaligned_faults(b):
    q, k, v = b.qkv(20, 37)
    return raises(
        lambda: b.call(_offset_by_one(q) if "paged" in b.name else q, k, _offset_by_one(v)),
        ["misaligned address", "illegal instruction"],
    )


def unaligned_wrong(b):
    q, k, v = b.qkv(20, 37)
    return far_from(b.call(_offset_by_one(q), k, v)[0], textbook(q, k, v)[0])


def inner_stride_wrong(b):
    q, k, v = b.qkv(37 if b.name.endswith("prefill") else 1, 37)
    assert not far_from(b.call(q, k, v)[0], textbook(q, k, v)[0])[0]
    return far_from(b.call(torch.stack([q, -q], -1)[..., 0], k, v)[0], textbook(q, k, v)[0])


def cache_strides_ignored(b):
    inputs = b.qkv(1, 37)
    plain = VIEWS["plain"]
    padded = VIEWS["padded"]
    neither, v_alone, both = (
        far_from(b.call(*inputs, views=views)[0], textbook(*inputs)[0])
        for views in ((plain, plain), (plain, padded), (padded, padded))
    )
    assert not neither[0]
    return v_alone[0] and both[0], f"{v_alone[1]} with padded heads in V, and {both[1]} in K and V"


def second_dout_layout_wrong(b):
    q, k, v = b.qkv(20, 37, batch=2, grad=True)
    dout = torch.randn_like(q)
    padded = torch.cat([dout, dout], 3)[..., :128]
    return far_from(*(torch.autograd.grad(b.call(q, k, v)[0], v, each)[0] for each in (dout, padded)))


def other_request_leaks(b):
    q, k, v = b.qkv(20, 37, batch=2)
    v[1] = math.nan
    out = b.call(q, k, v)[0]
    return bool(out[0].isnan().any()), f"first request's out {out[0, 0, 0, 0]}"


def gap_leaks(b):
    q, k, v = b.qkv(9, 12)
    v[:, 9:] = math.nan
    out = b.call(q, k, v, seqused_k=torch.tensor([9], dtype=torch.int32, device=b.device))[0]
    return bool(out.isnan().any()), f"out {out.flatten()[0]}"


def query_gap_leaks_into_dk(b):
    def dk(in_gap):
        q, k, v = b.qkv(12, 9)
        q[:, 9:] = in_gap
        used = torch.tensor([9], dtype=torch.int32, device=b.device)
        out = b.call(*(x.requires_grad_() for x in (q, k, v)), seqused_q=used)[0][:, :9]
        assert out.isfinite().all()
        return torch.autograd.grad(out, k, torch.ones_like(out))[0]

    assert dk(1.0).isfinite().all()
    leaked = dk(math.nan)
    return bool(leaked.isnan().any()), f"dK {leaked.flatten()[0]}"


def unused_slots_leak(b):
    """Some kernels load whole pages only for a causal prefill, or for one that fills a tile of queries."""
    for queries, keys, heads in ((1, 37, (2, 2)), (70, 70, (2, 2)), (300, 330, (4, 1))):
        inputs = b.qkv(queries, keys, heads=heads)
        causal = {"causal": True} if queries > 1 else {}
        assert not b.call(*inputs, **causal)[0].isnan().any()
        if b.call(*inputs, unused=math.nan, **causal)[0].isnan().any():
            return True, f"NaN in the output of {queries} queries"
    return False, "no NaN"


def gradient_of_q(b, view):
    """dQ of two sequences, with Q held as `view` holds it."""
    torch.manual_seed(0)
    q, k, v = b.qkv(20, 37, batch=2)
    q = VIEWS[view](q).requires_grad_()
    out = b.call(q, k.requires_grad_(), v.requires_grad_())[0]
    return torch.autograd.grad(out, q, torch.ones_like(out))[0]


def strided_q_gradient_wrong(b):
    return far_from(gradient_of_q(b, "padded"), gradient_of_q(b, "plain"))


def strided_q_backward_faults(b):
    gradient_of_q(b, "plain")
    return raises(lambda: gradient_of_q(b, "every other token"), ["illegal instruction", "illegal memory access"])


def causal_bias_gradient_unwritten(b):
    q, k, v = b.qkv(256, 256, grad=True)
    bias = q.new_zeros(1, 2, 256, 256, requires_grad=True)
    out = b.call(q, k, v, causal=True, bias=bias)[0]
    dout = torch.ones_like(out)
    b.dirty(math.nan)
    (gradient,) = torch.autograd.grad(out, bias, dout)
    assert not gradient.tril().isnan().any()
    return bool(gradient.isnan().any()), f"{int(gradient.isnan().sum())} elements hold what the allocator left"


def head_dim_96_faults(b):
    return raises(lambda: b.call(*b.qkv(20, 70, d=96)), ["illegal memory access"])


def second_refused_backward_sigsegv(b):
    for _ in range(2):
        q, k, v = b.qkv(1, 70, d=576, grad=True, heads=(16, 1))
        out = b.call(q, k, v[..., :512].contiguous())[0]
        raises(lambda out=out: out.backward(torch.ones_like(out)), [])
    return False, "returned"


def mixed_batch_changes_bits(b):
    q, k, v = b.qkv(201, 330)
    alone = b.call(q[:, :1], k[:, :130], v[:, :130], causal=True)[0]
    beside_a_prefill = b.call(q, k, v, causal=True, lengths=([1, 200], [130, 200]))[0][:, :1]
    differing = int((alone != beside_a_prefill).sum())
    return differing > 0, f"{differing} of {alone.numel()} elements differ"


def decode_dropout_faults(b):
    def train(queries):
        q, k, v = b.qkv(queries, 300, batch=3, d=64, grad=True)
        b.call(q, k, v, dropout=0.5)[0].float().sum().backward()

    b.dtype = torch.float16
    assert not raises(lambda: train(2), [""])[0]
    raises(lambda: train(1), [])  # cuDNN may say only that it failed
    return raises(torch.cuda.synchronize, ["illegal memory access"])


def narrow_keys_wide_values_fault(b):
    b.dtype = torch.float16
    q, k, _ = b.qkv(9, 9, d=16, heads=(14, 2))
    v = b.qkv(9, 9, d=48)[2]
    return raises(lambda: b.call(q, k, v, learnable_sink=torch.zeros(14).to(q)), ["illegal memory access"])


def mask_past_2_32_faults(b):
    q, k, v = b.qkv(66000, 66000, heads=(1, 1))
    mask = torch.ones(66000, 66000, dtype=torch.bool, device=b.device)
    return raises(lambda: b.call(q, k, v, mask=mask), ["illegal memory access"])


def bias_past_2_32_misread(b):
    """The last query may see only the first key. Its row of the bias starts past 2^32 elements in the larger call."""

    def compared(length):
        q, k, v = b.qkv(length, length, d=64, heads=(1, 1))
        bias = q.new_zeros(1, 1, length, length)
        bias[..., -1, 1:] = -math.inf
        return far_from(b.call(q, k, v, bias=bias)[0][:, -1], v[:, 0].double())

    control_wrong, control_gap = compared(64000)
    wrong, gap = compared(66000)
    return wrong and not control_wrong, f"{gap}, and with 64,000 tokens {control_gap}"


def unaligned_lone_query_faults(b):
    q, k, v = b.qkv(1, 37)
    b.call(q, k, v)
    return raises(lambda: b.call(_offset_by_one(q), k, v), ["misaligned address"])


def other_queries_leak_into_dk(b):
    def dk(in_the_second):
        q, k, v = b.qkv(37, 37, batch=2, d=64)
        q[1] = in_the_second
        out = b.call(*(x.requires_grad_() for x in (q, k, v)))[0]
        assert out[0].isfinite().all()
        return torch.autograd.grad(out, k, torch.ones_like(out))[0][0]

    assert dk(1.0).isfinite().all()
    leaked = dk(math.nan)
    return bool(leaked.isnan().any()), f"first request's dK {leaked.flatten()[0]}"
