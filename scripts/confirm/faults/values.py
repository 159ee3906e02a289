"""Experiments on wrong values and gradients in rows that have keys."""

import math

import torch
from bench import far_from, lse_is, raises, textbook


def lse_gradient_dropped(b):
    q, k, v = b.qkv(8, 8, grad=True)
    (dq,) = torch.autograd.grad(b.call(q, k, v)[1].sum(), q)
    return not dq.any(), f"largest dQ {dq.abs().max()}"


def tall_window_wrong(b):
    inputs = b.qkv(64, 8)
    return far_from(b.call(*inputs, window=(3, 20))[0], textbook(*inputs, 3, 20)[0])


def tall_causal_wrong(b):
    inputs = b.qkv(5, 3)
    return far_from(b.call(*inputs, causal=True)[0], textbook(*inputs, right=0)[0])


def lone_window_sees_later_keys(b):
    inputs = b.qkv(8, 8)
    out = b.call(*inputs, window=(2, 0))[0]
    assert not far_from(out, textbook(*inputs, left=2)[0])[0]
    return far_from(out, textbook(*inputs, 2, 0)[0])


def window_backward_wrong(b):
    q, k, v = b.qkv(32, 32, grad=True)
    out = b.call(q, k, v, causal=True, window=(3, 0))[0]
    want = textbook(q, k, v, 3, 0)[0]
    assert not far_from(out, want)[0]
    return far_from(*(torch.autograd.grad(x, v, torch.ones_like(x))[0] for x in (out, want)))


def alibi_lse_shifted(b):
    inputs = b.qkv(8, 8)
    slopes = torch.tensor([0.5, 0.5], device=b.device)
    out, lse = b.call(*inputs, causal=True, alibi_slopes=slopes)
    want_out, want_lse = textbook(*inputs, right=0, extra=lambda ahead: -0.5 * ahead.abs())
    assert not far_from(out, want_out)[0]
    return not far_from(lse, want_lse + 0.5 * torch.arange(8, device=b.device))[0], far_from(lse, want_lse)[1]


def negative_scale_wrong(b):
    inputs = b.qkv(70, 70)
    return far_from(b.call(*inputs, scale=-0.25, causal=True)[0], textbook(*inputs, right=0, scale=-0.25)[0])


def negative_scale_nan(b, scales=(-0.25,)):
    inputs = b.qkv(20, 70, heads=(16, 1))
    control = b.call(*inputs, scale=0.25)[0].isnan().sum().item()
    seen = [b.call(*inputs, scale=scale)[0].isnan().sum().item() for scale in scales]
    return min(seen) > 0 == control, f"{seen} NaN at scales of {scales}, and {control} at 0.25"


def scale_of_0_or_less_nan(b):
    return negative_scale_nan(b, (-0.25, 0.0))


def zero_scale_counts_padding(b):
    lse = b.call(*b.qkv(20, 70, heads=(16, 1)), scale=0.0)[1]
    return lse_is(lse, lambda x: (x - math.log(128)).abs() < 1e-3)  # and not that of the 70 keys


def low_logits_wrong(b):
    q, k, v = b.qkv(1, 64)
    q[..., -1] = 1024
    k[..., -1] = -2048
    return far_from(b.call(q, k, v / 8 + 3)[0], torch.full((1,), 3.0), by=1)


def sinks_ignored(b):
    inputs = b.qkv(8, 8)
    out = b.call(*inputs, sinks=b.sinks(10))[0]
    return not far_from(out, textbook(*inputs)[0])[0], "a sink of 10 changes nothing"


def head_dim_72_wrong(b):
    inputs = [x.half() for x in b.qkv(20, 70, d=72)]
    return far_from(b.call(*inputs)[0], textbook(*inputs)[0])


def tall_causal_full_tile_wrong(b):
    # The first tile that needs a mask is found from Sk - Sq, unsigned. That wraps, so only a last, partial one gets it.
    # A tile of queries that passes the last query is masked all the same, so the group's heads must fill one.
    inputs = b.qkv(100, 70, heads=(8, 2))
    return far_from(b.call(*inputs, causal=True)[0], textbook(*inputs, right=0)[0])


def open_window_wrong(b):
    inputs = b.qkv(193, 320)
    return far_from(b.call(*inputs, window=(100, -1))[0], textbook(*inputs, left=100)[0])


def key_gradients_summed_in_16_bits(b):
    """Against the same kernel with V repeated for each head, whose gradient is then summed in float32."""
    b.dtype = torch.bfloat16
    q, k, v = b.qkv(37, 37, grad=True, heads=(71, 1))
    dout = torch.randn_like(q)
    exact = v.detach().double().requires_grad_()
    (want,) = torch.autograd.grad(textbook(q, k, exact)[0], exact, dout.double())
    repeated = (x.float().repeat(1, 1, 71, 1).to(b.dtype) for x in (k, v))
    gradients = (torch.autograd.grad(b.call(q, *kv)[0], v, dout)[0] for kv in ((k, v), repeated))
    grouped, apart = (((dv - want).norm() / want.norm()).item() for dv in gradients)
    return grouped > 3 * apart, f"dV off by {grouped:.2%}, and by {apart:.2%} with K and V repeated"


def grouped_short_queries_raise(b):
    return raises(lambda: b.call(*b.qkv(67, 128, heads=(4, 2)), causal=True), ["NoValidChoicesError"])


def lse_omits_sink(b):
    inputs = b.qkv(1, 8)
    out, lse = b.call(*inputs, sinks=b.sinks(10))
    assert out.abs().max() < 0.01
    return not far_from(lse, textbook(*inputs)[1])[0], f"LSE {lse.max():.3g}, with a sink of 10"


def products_overflow(b):
    """Against the kernel for grouped heads, on the same logits."""
    b.dtype = torch.float16
    q, k, v = b.qkv(1, 8)
    q[..., -1] = 256
    k[..., -1] = 256
    assert not b.call(q, k[:, :, :1], v[:, :, :1])[0].isnan().any()
    out = b.call(q, k, v)[0]
    return bool(out.isnan().all()), f"out {out.flatten()[0]}"


def symmetric_window_drops_values(b):
    inputs = b.qkv(8, 8)
    out = b.call(*inputs, window=(2, 2))[0]
    want = textbook(*inputs, 2, 2)[0]
    assert not far_from(out[:, 0], want[:, 0])[0]
    return far_from(out, want)


def products_rounded(b):
    """Against the kernel for grouped heads, on the same logits."""
    q, k, v = (x.half() for x in b.qkv(1, 1))
    q[..., -1] = 33
    k[..., -1] = 1001
    k = k[:, :, :1].repeat(1, 1, 2, 1)
    want = textbook(q, k, v)[1]
    apart, grouped = (far_from(b.call(q, k[:, :, :heads], v[:, :, :heads])[1], want) for heads in (2, 1))
    return apart[0] and not grouped[0], f"LSE {apart[1]}, and {grouped[1]} with grouped heads"


def grouped_decode_lse_wrong(b):
    inputs = b.qkv(1, 70, batch=2, heads=(4, 2))
    b.dirty(1234.0)
    out, lse = b.call(*inputs)
    want_out, want_lse = textbook(*inputs)
    assert not far_from(out, want_out)[0]
    return far_from(lse, want_lse, by=0.02)


def window_sees_later_keys(b):
    """Only the keys after one query have values, so that query must give 0."""

    def leak(queries, keys, d, left, query):
        q, k, v = b.qkv(queries, keys, d=d, heads=(32, 32))
        v[:, : keys - queries + query + 1] = 0
        return b.call(q, k, v, causal=True, window=(left, 0))[0][0, query].abs().max().item()

    assert not leak(1000, 1000, 128, 255, 400)
    prefill = leak(1000, 1000, 128, 300, 400)
    draft = leak(4, 2303, 96, 2046, 0)
    return prefill > 0 and draft > 0, f"out {prefill:.2g} in a prefill, and {draft:.2g} for Phi-3's draft tokens"


def low_logits_with_sink_lse_plus_inf(b):
    q, k, v = b.qkv(1, 64)
    q[..., -1] = 1024
    k[..., -1] = -1024
    return lse_is(b.call(q, k, v, sinks=b.sinks(1))[1], torch.isposinf)


def _with_sink(inputs, sink):
    out, lse = textbook(*inputs, right=0)
    return out * (lse - sink).sigmoid().mT[..., None]


def sinks_read_as_zero(b):
    inputs = b.qkv(8, 8)
    out = b.call(*inputs, causal=True, sinks=b.sinks(10))[0]
    return not far_from(out, _with_sink(inputs, 0), by=0.02)[0], far_from(out, _with_sink(inputs, 10))[1]


def sink_counted_in_each_split(b):
    def shrunk_by(queries, keys):
        inputs = b.qkv(queries, keys)
        out = b.call(*inputs, causal=True, sinks=b.sinks(10))[0]
        return (_with_sink(inputs, 10)[:, -1].norm() / out[:, -1].double().norm()).item()

    assert abs(shrunk_by(8, 8) - 1) < 0.02
    shrunk = shrunk_by(257, 257)
    return shrunk > 1.5, f"the output is {shrunk:.3g} times too small"


def narrow_values_wrong(b):
    q, k, v = b.qkv(20, 70, d=192)
    assert not far_from(b.call(q, k, v)[0], textbook(q, k, v)[0])[0]
    v = v[..., :128].contiguous()
    return far_from(b.call(q, k, v)[0], textbook(q, k, v)[0])


def wide_values_cut(b):
    from flash_attn_interface import flash_attn_with_kvcache

    q, k, v = b.qkv(20, 256, d=48)
    q, k = (x[..., :16].contiguous() for x in (q, k))
    want = textbook(q, k, v)[0]
    control_wrong, control_gap = far_from(flash_attn_with_kvcache(q, k, v, cache_seqlens=256), want)
    table = torch.arange(16, dtype=torch.int32, device=b.device)[None]
    pages = (x.view(16, 16, *x.shape[2:]) for x in (k, v))
    wrong, gap = far_from(flash_attn_with_kvcache(q, *pages, page_table=table, cache_seqlens=256), want)
    return wrong and not control_wrong, f"{gap}, and without a page table {control_gap}"


def odd_bias_raises(b):
    def attend(queries, keys):
        q, k, v = b.qkv(queries, keys, d=64)
        b.call(q, k, v, bias=q.new_zeros(1, 2, queries, keys))

    attend(40, 16)
    attend(41, 9)
    return raises(lambda: attend(40, 9), ["check_supported"])


def many_heads_raises(b):
    """`merge_states` takes another kernel unless there are more queries than states."""
    b.call(*b.qkv(5, 20, heads=(64, 1)))
    return raises(lambda: b.call(*b.qkv(5, 20, heads=(71, 1))), ["invalid argument"])


def decode_dropout_gradient_wrong(b):
    """The output is linear in V, so dV times V must give its square back if both passes drop the same keys."""

    def share_given_back(queries):
        q, k, v = b.qkv(queries, 300, batch=3, grad=True)
        out = b.call(q, k, v, dropout=0.5)[0]
        (dv,) = torch.autograd.grad(out, v, out)
        return ((dv.double() * v).sum() / out.double().square().sum()).item()

    assert abs(share_given_back(2) - 1) < 0.01
    share = share_given_back(1)
    return share < 0.9, f"dV accounts for {share:.0%} of the output"


def _gradients_at_low_logits(b, queries, keys):
    q, k, v = b.qkv(queries, keys)
    q[..., 0], k[..., 0] = 32, -42.5  # every logit is near -120
    if b.name.startswith("jax"):
        return b.call(q, k, v, gradients=True)
    inputs = [x.requires_grad_() for x in (q, k, v)]
    out = b.call(*inputs)[0]
    assert not far_from(out, textbook(*inputs)[0])[0]
    return torch.autograd.grad(out, inputs, torch.randn_like(out))


def low_logits_dq_nan(b):
    """Against keys that fill their last tile of 128."""
    full, half = (_gradients_at_low_logits(b, n, n)[0] for n in (128, 192))
    assert full.isfinite().all()
    return bool(half.isnan().any()), f"{int(half.isnan().sum())} of {half.numel()} elements of dQ are NaN"


def low_logits_in_decode_dk_nan(b):
    dk = _gradients_at_low_logits(b, 1, 128)[1]
    return bool(dk.isnan().any()), f"{int(dk.isnan().sum())} of {dk.numel()} elements of dK are NaN"


def head_dim_160_wrong(b):
    def compared(d):
        inputs = b.qkv(70, 70, d=d)
        return far_from(b.call(*inputs, causal=True)[0], textbook(*inputs, right=0)[0])

    wrong, gap = compared(160)
    control_wrong, control_gap = compared(192)
    return wrong and not control_wrong, f"{gap}, and at a head dim of 192 {control_gap}"


def noncausal_window_races(b):
    def distinct_results(heads):
        inputs = b.qkv(70, 70, batch=2, heads=heads)
        results = torch.stack([b.call(*inputs, window=(2, 2))[0] for _ in range(60)])
        return len(results.unique(dim=0))

    racing = {group: distinct_results((2 * group, 2)) for group in (3, 5, 6, 7, 12, 71)}
    controls = {group: distinct_results((2 * group, 2)) for group in (1, 2, 4, 8, 16)}
    seen = min(racing.values()) > 1 == max(controls.values())
    return seen, f"distinct results in 60 calls, by group: {racing}, and {controls}"


def _planned_fp8_call(b, q, k, v, *, page, pages_per_part, **plan):
    """A function that runs FlashInfer's paged prefill on one request, with head dims of 192 and 128."""
    import flashinfer

    layout = "HND" if "hnd" in b.name else "NHD"
    backend = "auto" if "auto" in b.name else "fa2"
    if "fixed" in b.name:
        plan["fixed_split_size"] = pages_per_part
    cache = tuple(x[0].unflatten(0, (-1, page)) for x in (k, v))
    pages = len(cache[0])
    if layout == "HND":
        cache = tuple(x.transpose(1, 2).clone(memory_format=torch.contiguous_format) for x in cache)
    lists = [0, q.shape[1]], [0, pages], range(pages), [page]
    tables = [torch.tensor(x, dtype=torch.int32, device=b.device) for x in lists]
    space = torch.zeros(2**27, dtype=torch.uint8, device=b.device)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(space, layout, backend=backend)
    wrapper.plan(*tables, 2, 2, 192, page, head_dim_vo=128, q_data_type=q.dtype, kv_data_type=k.dtype, **plan)
    return lambda: wrapper.run(q[0], cache)


def fp8_keys_of_192_wrong(b, **plan):
    q, k, _ = b.qkv(37, 48, d=192)
    v = b.qkv(37, 48)[2]
    k, v = (x.to(torch.float8_e4m3fn) for x in (k, v))
    attend = _planned_fp8_call(b, q, k, v, page=16, pages_per_part=128, **plan)
    return far_from(attend()[None], textbook(q, k.float(), v.float())[0])


def capped_fp8_keys_of_192_wrong(b):
    """In the module that `gate` asks for, with a window and a softcap that change nothing here."""
    return fp8_keys_of_192_wrong(b, window_left=127, logits_soft_cap=100.0)


def fp8_keys_of_192_vary(b):
    """The same call 50 times, each after a product of other matrices."""
    q, k, v = b.qkv(177, 177, d=192)
    k, v = (x.contiguous().to(torch.float8_e4m3fn) for x in (k, v[..., :128]))
    plan = {"causal": True, "window_left": 127, "logits_soft_cap": 2.0}
    attend = _planned_fp8_call(b, q, k, v, page=1, pages_per_part=2048, **plan)
    outs = []
    for size in range(50):
        other = size * torch.randn(2048, 2048, device=b.device, dtype=q.dtype)
        torch.mm(other, other)
        outs.append(attend())
    outs = torch.stack(outs)
    varies, gap = far_from(outs, outs[:1].double(), by=0.01)
    return varies, f"against the first call, another is {gap}"


def lone_query_scale_of_0_or_less_nan(b):
    inputs = b.qkv(1, 70)
    control, *seen = (b.call(*inputs, scale=scale)[0].isnan().sum().item() for scale in (0.25, -0.25, 0.0))
    return min(seen) > 0 == control, f"{seen} NaN at scales of -0.25 and 0, and {control} at 0.25"


def half_sinks_misread(b):
    inputs = b.qkv(1, 20)
    want = _with_sink(inputs, 5)
    sinks = torch.tensor([5.0, 5.0, -30.0, -30.0], device=b.device)  # so that a read past two sinks has its own memory
    assert not far_from(b.call(*inputs, sinks=sinks[:2])[0], want, by=0.02)[0]
    return far_from(b.call(*inputs, sinks=sinks.to(b.dtype)[:2])[0], want)


def open_window_wrong_in_a_batch_or_group(b):
    """Against one sequence without grouped heads."""

    def compared(**sizes):
        inputs = b.qkv(5, 9, d=64, **sizes)
        return far_from(b.call(*inputs, window=(2, 2))[0], textbook(*inputs, 2, 2)[0])

    alone = compared()
    batch = compared(batch=2)
    group = compared(heads=(4, 1))
    return batch[0] and group[0] and not alone[0], f"{batch[1]} in a batch, {group[1]} in a group, {alone[1]} alone"
