"""One direct experiment for each known deviation. Each returns whether it saw the fault, and what it saw."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import torch


class Bench:
    """Random inputs for one entry point, and the textbook answer."""

    def __init__(self, name, device, call):
        self.name, self.device, self.call = name, device, call
        self.dtype = torch.float32 if device == "cpu" else torch.bfloat16
        torch.manual_seed(0)

    def qkv(self, sq, sk, batch=1, d=128, grad=False, heads=(2, 2)):
        shapes = [(batch, sq, heads[0], d), *[(batch, sk, heads[1], d)] * 2]
        return [torch.randn(shape).to(self.device, self.dtype).requires_grad_(grad) for shape in shapes]

    def hide_first_row(self, as_bias):
        keep = (torch.arange(16, device=self.device) > 0).view(1, 1, 16, 1).repeat(1, 2 if as_bias else 1, 1, 16)
        return {"bias": keep.float().log().to(self.dtype)} if as_bias else {"mask": keep}

    def dirty(self, value):
        """Leaves `value` in the blocks that the allocator will hand out next."""
        return [torch.full((2**n,), value, device=self.device) for n in range(5, 21) for _ in range(8)] and None


def textbook(q, k, v, left=math.inf, right=math.inf, scale=None, extra=0):
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    ahead = j - i[:, None] - (len(j) - len(i))
    logits = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale) + (extra(ahead) if extra else 0)
    logits = logits.masked_fill((ahead > right) | (ahead < -left), -math.inf)
    return (logits.softmax(3).nan_to_num(0) @ v).transpose(1, 2), logits.logsumexp(3)


def far_from(got, want, by=0.1):
    gap = (got.double().cpu() - want.cpu()).abs().nan_to_num(math.inf).max().item()
    return gap > by, f"off by {gap:.3g}"


def lse_is(lse, test):
    return bool(test(lse).all()), f"LSE {lse.flatten()[0].item():.6g}"


def raises(action, words):
    try:
        action()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except Exception as error:
        return any(word in str(error) for word in words), " ".join(str(error).split())[:90]
    return False, "no exception"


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
    return raises(lambda: b.call(*b.qkv(5, 0)), [""])


def no_keys_returns_nothing(b):
    return b.call(*b.qkv(5, 0))[0] is None, "the output is None"


def no_keys_backward_raises(b):
    out = b.call(*b.qkv(5, 0, grad=True))[0]
    return raises(lambda: out.backward(torch.ones_like(out)), ["invalid argument", "max_seqlen_k required"])


def no_keys_sigfpe(b):
    b.call(*b.qkv(5, 0))  # confirmed by the process's death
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
    out, want = b.call(q, k, v, causal=True, window=(3, 0))[0], textbook(q, k, v, 3, 0)[0]
    assert not far_from(out, want)[0]
    return far_from(*(torch.autograd.grad(x, v, torch.ones_like(x))[0] for x in (out, want)))


def alibi_lse_shifted(b):
    inputs, slopes = b.qkv(8, 8), torch.tensor([0.5, 0.5], device=b.device)
    out, lse = b.call(*inputs, causal=True, alibi_slopes=slopes)
    want_out, want_lse = textbook(*inputs, right=0, extra=lambda ahead: -0.5 * ahead.abs())
    assert not far_from(out, want_out)[0]
    return not far_from(lse, want_lse + 0.5 * torch.arange(8, device=b.device))[0], far_from(lse, want_lse)[1]


def negative_scale_wrong(b):
    inputs = b.qkv(70, 70)
    return far_from(b.call(*inputs, scale=-0.25, causal=True)[0], textbook(*inputs, right=0, scale=-0.25)[0])


def low_logits_wrong(b):
    q, k, v = b.qkv(1, 64)
    q[..., -1], k[..., -1] = 1024, -2048
    return far_from(b.call(q, k, v / 8 + 3)[0], torch.full((1,), 3.0), by=1)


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


def sinks_ignored(b):
    inputs = b.qkv(8, 8)
    out = b.call(*inputs, sinks=torch.full((2,), 10.0, device=b.device))[0]
    return not far_from(out, textbook(*inputs)[0])[0], "a sink of 10 changes nothing"


def head_dim_72_wrong(b):
    inputs = [x.half() for x in b.qkv(20, 70, d=72)]
    return far_from(b.call(*inputs)[0], textbook(*inputs)[0])


def head_dim_96_faults(b):
    return raises(lambda: b.call(*b.qkv(20, 70, d=96)), ["illegal memory access"])


def tall_causal_full_tile_wrong(b):
    # The first tile that needs a mask is found from Sk - Sq, unsigned. That wraps, so only a last, partial one gets it.
    # A tile of queries that passes the last query is masked all the same, so the group's heads must fill one.
    q, k, v = b.qkv(100, 70, heads=(8, 2))
    return far_from(
        b.call(q, k, v, causal=True)[0], textbook(q, *(x.repeat_interleave(4, 2) for x in (k, v)), right=0)[0]
    )


def open_window_wrong(b):
    inputs = b.qkv(193, 320)
    return far_from(b.call(*inputs, window=(100, -1))[0], textbook(*inputs, left=100)[0])


def no_keys_mask_raises(b):
    mask = torch.ones(5, 0, dtype=torch.bool, device=b.device)
    return raises(lambda: b.call(*b.qkv(5, 0), mask=mask), ["invalid argument"])


def no_pages_mask_raises(b):
    import flashinfer

    queries, pages, indices, last = (torch.tensor(x, dtype=torch.int32).cuda() for x in ([0, 5], [0, 0], [], [0]))
    space, mask = torch.zeros(2**27, dtype=torch.uint8).cuda(), torch.ones(0, dtype=torch.bool).cuda()
    plan = flashinfer.BatchPrefillWithPagedKVCacheWrapper(space, backend="fa2").plan
    options = {"custom_mask": mask, "q_data_type": b.dtype}
    return raises(lambda: plan(queries, pages, indices, last, 2, 2, 128, 16, **options), ["negative dimension"])


def no_queries_raises(b):
    return raises(lambda: b.call(*b.qkv(0, 5)), ["invalid argument"])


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


def second_refused_backward_sigsegv(b):
    for _ in range(2):
        q, k, v = b.qkv(1, 70, d=576, grad=True, heads=(16, 1))
        out = b.call(q, k, v[..., :512].contiguous())[0]
        raises(lambda out=out: out.backward(torch.ones_like(out)), [])
    return False, "returned"


def key_gradients_summed_in_16_bits(b):
    """Against the same kernel with V repeated for each head, whose gradient is then summed in float32."""
    b.dtype = torch.bfloat16
    q, k, v = b.qkv(37, 37, grad=True, heads=(71, 1))
    dout, exact = torch.randn_like(q), v.detach().double().requires_grad_()
    (want,) = torch.autograd.grad(textbook(q, k, exact)[0], exact, dout.double())
    repeated = (x.float().repeat(1, 1, 71, 1).to(b.dtype) for x in (k, v))
    gradients = (torch.autograd.grad(b.call(q, *kv)[0], v, dout)[0] for kv in ((k, v), repeated))
    grouped, apart = (((dv - want).norm() / want.norm()).item() for dv in gradients)
    return grouped > 3 * apart, f"dV off by {grouped:.2%}, and by {apart:.2%} with K and V repeated"


def grouped_short_queries_raise(b):
    return raises(lambda: b.call(*b.qkv(67, 128, heads=(4, 2)), causal=True), ["NoValidChoicesError"])


def no_keys_does_not_compile(b):
    return raises(lambda: b.call(*b.qkv(130, 0)), ["LoweringException"])


def _under_memcheck(b, call):
    """What compute-sanitizer first reports of `call`, an expression on the bench `b`."""
    bench = f"import calls, faults, torch; b = faults.Bench({b.name!r}, *calls.CALLS[{b.name!r}][1:])"
    command = ["compute-sanitizer", "--padding=4096", "--print-limit=1", "--show-backtrace=no", sys.executable, "-c"]
    done = subprocess.run(
        [*command, f"{bench}; {call}; torch.cuda.synchronize()"],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    )
    found = re.search(r"(?s)Invalid __global__ (\w+).*? at (?:void )?([\w:]+).*?and is ([^\n]*)", done.stdout)
    return f"a {found[1]} in {found[2]}, {found[3]}" if found else f"no report: {(done.stdout + done.stderr)[-200:]}"


def split_lse_overrun(b):
    said = _under_memcheck(b, "b.call(*b.qkv(5, 129))")
    return bool(re.match("a write in .*combine_kernel, .* after .* of size 40 bytes", said)), said


def mixed_batch_changes_bits(b):
    q, k, v = b.qkv(201, 330)
    alone = b.call(q[:, :1], k[:, :130], v[:, :130], causal=True)[0]
    beside_a_prefill = b.call(q, k, v, causal=True, lengths=([1, 200], [130, 200]))[0][:, :1]
    differing = int((alone != beside_a_prefill).sum())
    return differing > 0, f"{differing} of {alone.numel()} elements differ"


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


def lse_omits_sink(b):
    inputs = b.qkv(1, 8)
    out, lse = b.call(*inputs, sinks=torch.full((2,), 10.0, device=b.device))
    return out.abs().max() < 0.01 and not far_from(lse, textbook(*inputs)[1])[
        0
    ], f"LSE {lse.max():.3g}, with a sink of 10"


def products_overflow(b):
    """Against the kernel for grouped heads, on the same logits."""
    q, k, v = b.qkv(1, 8)
    q[..., -1], k[..., -1] = 256, 256
    assert not b.call(q, k[:, :, :1], v[:, :, :1])[0].isnan().any()
    out = b.call(q, k, v)[0]
    return bool(out.isnan().all()), f"out {out.flatten()[0]}"


def symmetric_window_drops_values(b):
    inputs = b.qkv(8, 8)
    out, want = b.call(*inputs, window=(2, 2))[0], textbook(*inputs, 2, 2)[0]
    assert not far_from(out[:, 0], want[:, 0])[0]
    return far_from(out, want)


def bias_row_gradient_nan(b):
    import jax

    q, k, v, bias = (x.numpy() for x in (*b.qkv(16, 16), b.hide_first_row(as_bias=True)["bias"]))
    gradient = jax.grad(lambda bias: jax.nn.dot_product_attention(q, k, v, bias)[:, 1:].sum())(bias)
    return bool(jax.numpy.isnan(gradient[:, :, 0]).all()), f"dbias {gradient[0, 0, 0, 0]}"


def products_rounded(b):
    """Against the kernel for grouped heads, on the same logits."""
    q, k, v = (x.half() for x in b.qkv(1, 1))
    q[..., -1], k[..., -1] = 33, 1001
    k = k[:, :, :1].repeat(1, 1, 2, 1)
    want = textbook(q, k, v)[1]
    apart, grouped = (far_from(b.call(q, k[:, :, :heads], v[:, :, :heads])[1], want) for heads in (2, 1))
    return apart[0] and not grouped[0], f"LSE {apart[1]}, and {grouped[1]} with grouped heads"
