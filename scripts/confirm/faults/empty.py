"""Experiments on rows, requests and calls that have no keys or no queries."""

import math

import torch
from bench import far_from, lse_is, raises, textbook


def tall_lse_plus_inf(b):
    return lse_is(b.call(*b.qkv(5, 3), causal=True)[1][..., :2], torch.isposinf)


def tall_lse_finite(b):
    return lse_is(b.call(*b.qkv(34, 1), causal=True)[1][..., :33], torch.isfinite)


def tall_output_not_zero(b):
    out = b.call(*b.qkv(34, 1), causal=True)[0][0, :33]
    return bool(out.any()), f"largest out {out.abs().max()}"


def no_keys_lse_plus_inf(b):
    return lse_is(b.call(*b.qkv(5, 0))[1], torch.isposinf)


def no_keys_lse_finite(b):
    return lse_is(b.call(*b.qkv(5, 0))[1], torch.isfinite)


def no_keys_lse_unwritten(b):
    inputs = b.qkv(5, 0)
    b.dirty(1234.0)
    return lse_is(b.call(*inputs)[1], lambda lse: (lse == 1234).any())


def no_keys_nan(b):
    out, lse = b.call(*b.qkv(5, 0))
    return bool(out.isnan().any() or lse.isnan().any()), f"out {out.flatten()[0]}, LSE {lse.flatten()[0]}"


def no_keys_raises(b):
    b.call(*b.qkv(5, 5))
    return raises(lambda: b.call(*b.qkv(5, 0)), [""])


def no_keys_returns_nothing(b):
    return b.call(*b.qkv(5, 0))[0] is None, "the output is None"


def no_keys_backward_raises(b):
    out = b.call(*b.qkv(5, 0, grad=True))[0]
    return raises(lambda: out.backward(torch.ones_like(out)), ["invalid argument", "max_seqlen_k required"])


def no_keys_sigfpe(b):
    b.call(*b.qkv(5, 0))  # confirmed by the process's death
    return False, "returned"


def no_keys_with_sinks_sigfpe(b):
    b.call(*b.qkv(5, 5), sinks=b.sinks(1))
    b.call(*b.qkv(5, 0), sinks=b.sinks(1))
    return False, "returned"


def _one_empty_request(b, grad=False):
    q, k, v = b.qkv(3, 13, grad=grad)
    return q, b.call(q, k, v, lengths=([1, 1, 1], [4, 0, 9]))


def empty_request_lse_plus_inf(b):
    return lse_is(_one_empty_request(b)[1][1][..., 1], torch.isposinf)


def empty_request_lse_finite(b):
    return lse_is(_one_empty_request(b)[1][1][..., 1], torch.isfinite)


def empty_request_dq_unwritten(b):
    q, (out, _) = _one_empty_request(b, grad=True)
    dout = torch.ones_like(out)
    b.dirty(math.nan)
    (dq,) = torch.autograd.grad(out, q, dout)
    return bool(dq[0, 1].isnan().any()), f"dQ {dq[0, 1, 0, :2].tolist()}"


def bias_row_lse_zero(b):
    return lse_is(b.call(*b.qkv(16, 16), **b.hide_first_row(as_bias=True))[1][..., 0], lambda lse: lse == 0)


def bias_row_nan(b):
    out = b.call(*b.qkv(16, 16), **b.hide_first_row(as_bias=True))[0]
    return bool(out[0, 0].isnan().all()), f"out {out[0, 0, 0, 0]}"


def mask_row_attends(b):
    return far_from(b.call(*b.qkv(16, 16), **b.hide_first_row(as_bias=False))[0][0, 0], torch.zeros(1))


def no_keys_mask_raises(b):
    mask = torch.ones(5, 0, dtype=torch.bool, device=b.device)
    return raises(lambda: b.call(*b.qkv(5, 0), mask=mask), ["invalid argument"])


def no_pages_mask_raises(b):
    import flashinfer

    queries, pages, indices, last = (torch.tensor(x, dtype=torch.int32).cuda() for x in ([0, 5], [0, 0], [], [0]))
    space = torch.zeros(2**27, dtype=torch.uint8).cuda()
    mask = torch.ones(0, dtype=torch.bool).cuda()
    plan = flashinfer.BatchPrefillWithPagedKVCacheWrapper(space, backend="auto" if "auto" in b.name else "fa2").plan
    options = {"custom_mask": mask, "q_data_type": b.dtype}
    return raises(lambda: plan(queries, pages, indices, last, 2, 2, 128, 16, **options), ["negative dimension"])


def no_queries_raises(b):
    b.call(*b.qkv(5, 5))
    return raises(
        lambda: b.call(*b.qkv(0, 5)), ["ONNXRuntimeError" if b.name.startswith("ort-") else "invalid argument"]
    )


def no_queries_sigfpe(b):
    b.call(*b.qkv(0, 5))
    return False, "returned"


def no_keys_gradient_sigfpe(b):
    b.call(*b.qkv(20, 0), gradients=True)
    return False, "returned"


def lone_empty_query_gradient_nan(b):
    q, k, v = b.qkv(1, 20, grad=True)
    out = b.call(q, k, v, bias=q.new_full((1, 2, 1, 20), -math.inf))[0]
    (dq,) = torch.autograd.grad(out, q, torch.ones_like(out))
    return bool(dq.isnan().any()), f"dQ {dq.flatten()[0]}"


def no_keys_does_not_compile(b):
    return raises(lambda: b.call(*b.qkv(130, 0)), ["LoweringException"])


def padding_request_nan(b):
    assert not b.call(*b.qkv(1, 3))[0].isnan().any()
    out = b.call(*b.qkv(1, 0))[0]
    return bool(out.isnan().all()), f"out {out.flatten()[0]}"


def padding_request_unwritten(b):
    out = b.call(*b.qkv(1, 0))[0]
    return bool((out == 1234).all()), f"out {out.flatten()[0]}, as it was before the call"


def tall_output_nan(b):
    inputs = b.qkv(5, 3)
    out = b.call(*inputs, causal=True)[0]
    assert not far_from(out[:, 2:], textbook(*inputs, right=0)[0][:, 2:])[0]
    return bool(out[:, :2].isnan().all()), f"out {out.flatten()[0]}"


def bias_row_gradient_nan(b):
    import jax

    q, k, v, bias = (x.numpy() for x in (*b.qkv(16, 16), b.hide_first_row(as_bias=True)["bias"]))
    gradient = jax.grad(lambda bias: jax.nn.dot_product_attention(q, k, v, bias)[:, 1:].sum())(bias)
    return bool(jax.numpy.isnan(gradient[:, :, 0]).all()), f"dbias {gradient[0, 0, 0, 0]}"


def no_keys_lse_omits_sink(b):
    assert not far_from(b.call(*b.qkv(1, 8), sinks=b.sinks(10))[1], torch.full((1,), 10.0))[0]
    if b.name == "vllm-fa3-paged":
        assert b.call(*b.qkv(258, 1), causal=True, sinks=b.sinks(1))[1].flatten()[0].isneginf()
    return lse_is(b.call(*b.qkv(1, 0), sinks=b.sinks(10))[1], torch.isneginf)


def masked_rows_with_sink_lse_not_finite(b):
    mask = torch.ones(1, 1, 130, 130, dtype=torch.bool, device=b.device)
    mask[:, :, 0] = False
    mask[:, :, 128:] = False
    lse = b.call(*b.qkv(130, 130), sinks=b.sinks(1), mask=mask)[1][0, 0]
    assert lse[1:128].isfinite().all()
    return bool(lse[0].isposinf() and lse[128].isnan()), f"LSE {lse[0]} for one row, and {lse[128]} for a whole tile"


def empty_request_lse_misplaced(b):
    q, k, v = b.qkv(3, 13)
    b.dirty(1234.0)
    lse = b.call(q, k, v, lengths=([1, 1, 1], [4, 0, 9]))[1]
    return not lse[..., 1].isinf().all(), f"LSE {lse.tolist()}"


def causal_no_keys_unwritten(b):
    inputs = b.qkv(78, 9)
    torch.use_deterministic_algorithms(True, warn_only=True)  # so that torch.empty is filled with NaN
    out, lse = b.call(*inputs, causal=True, lengths=([3, 5, 70], [4, 5, 0]))
    assert not out[0, :8].isnan().any()
    return bool(out[0, 8:].isnan().all()), f"out {out[0, 8, 0, 0]}, LSE {lse[0, 0, 8]}"


def split_empty_request_nan(b):
    short, long = (b.call(*b.qkv(2, keys, heads=(5, 1)), lengths=([1, 1], [keys, 0]))[0][0, 1] for keys in (9, 100_000))
    assert not short.any()
    return bool(long.isnan().all()), f"out {long.flatten()[0]}"
