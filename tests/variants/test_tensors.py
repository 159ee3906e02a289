"""`mask_mod` and `score_mod` on a user's own tensors."""

import math

import pytest
import torch
import torch.nn.functional as F

from attn_conformance import assert_attention, check_attention, reference_attention
from attn_conformance.cases.mods import gathered

B, H, SQ, SK, D = 2, 4, 70, 90, 32
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
GENERATOR = torch.Generator().manual_seed(0)
TABLE = torch.randn(H, SQ + SK, generator=GENERATOR)
SLOPES = 30 * torch.rand(H, generator=GENERATOR)
DOCUMENTS = torch.arange(SK) // 25

# Each broadcasts, so that `dense` needs nothing of the suite's.
SCORE_MODS = {
    "table": lambda s, b, h, i, j: s + TABLE[h, i - j + SK],
    "magnified": lambda s, b, h, i, j: s * (4 + 8 * b),
    "shrunk": lambda s, b, h, i, j: s / 100,
    "softcap": lambda s, b, h, i, j: 2 * torch.tanh(s / 2),
    "large-constant": lambda s, b, h, i, j: s + 900.0,
    "cancelling": lambda s, b, h, i, j: s + 90 * SLOPES[h] - 90 * SLOPES[h],
    "narrow-product": lambda s, b, h, i, j: s + TABLE.bfloat16()[h, j] * TABLE.bfloat16()[h, i] / 16,
    "kinked": lambda s, b, h, i, j: torch.log(F.relu(s) + 0.25),
    "hiding": lambda s, b, h, i, j: torch.where((i % 7 > 0) & (j > h), s, -math.inf),
    "lowest": lambda s, b, h, i, j: torch.where(j % 5 < 4, s, torch.finfo(s.dtype).min),
    "range-of-scores": lambda s, b, h, i, j: torch.where((s > 0.75) & (s < 3), s, -math.inf),
    "no-score": lambda s, b, h, i, j: s * 0 + TABLE[h, j],
}


def documents(b, h, i, j):
    return (DOCUMENTS[i] == DOCUMENTS[j] - b) & (j % (h + 1) == 0)


def inputs(dtype, queries=SQ, keys=SK, grad=True):
    generator = torch.Generator().manual_seed(1)
    shapes = [(B, queries, H, D), (B, keys, H // 2, D), (B, keys, H // 2, D), (B, queries, H, D)]
    *qkv, dout = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    return [x.requires_grad_(grad) for x in qkv], dout


def dense(q, k, v, mask_mod=None, score_mod=None, work=torch.float32):
    k, v = (x.to(work).repeat_interleave(2, 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.to(work), k) / math.sqrt(D)
    indices = [torch.arange(size).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(scores.shape)]
    if score_mod:
        scores = score_mod(scores, *indices)
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*indices), -math.inf)
    empty = scores.isneginf().all(3, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(3).masked_fill(empty, 0)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).to(q.dtype), scores.logsumexp(3).detach()


@pytest.mark.parametrize("name", SCORE_MODS)
def test_the_oracle_agrees_with_dense_attention_and_its_autograd(name):
    qkv, dout = inputs(torch.float64)
    mods = {"mask_mod": documents, "score_mod": SCORE_MODS[name]}
    ours, plain = reference_attention(*qkv, **mods), dense(*qkv, **mods, work=torch.float64)
    torch.testing.assert_close(ours[0], plain[0])
    torch.testing.assert_close(*(lse.clamp(min=-1e30) for _, lse in (ours, plain)))
    torch.testing.assert_close(*(torch.autograd.grad(out, qkv, dout) for out, _ in (ours, plain)))


def test_gradients_reach_captured_tensors_and_a_bias_beneath_the_function():
    qkv, dout = inputs(torch.float64)
    table, gain = TABLE.double().requires_grad_(), torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    bias = torch.randn(SQ, SK, dtype=torch.float64, requires_grad=True)

    def score_mod(s, b, h, i, j):
        return (gain * s).tanh() + table[h, i - j + SK]

    ours, _ = reference_attention(*qkv, bias=bias, score_mod=score_mod)
    plain, _ = dense(*qkv, score_mod=lambda s, *at: score_mod(s + bias, *at), work=torch.float64)
    torch.testing.assert_close(*(torch.autograd.grad(out, [table, gain, bias, *qkv], dout) for out in (ours, plain)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SCORE_MODS)
def test_a_sound_kernel_passes_and_an_error_of_2_percent_fails(name, dtype):
    qkv, dout = inputs(dtype)
    mods = {"mask_mod": documents, "score_mod": SCORE_MODS[name]}
    out, lse = dense(*qkv, **mods)
    dq, dk, dv = torch.autograd.grad(out, qkv, dout)
    assert_attention(out, *qkv, lse=lse, dout=dout, grads=(dq, dk, dv), **mods)
    assert check_attention(out * 1.02, *qkv, **mods).status == "wrong"
    if name != "no-score":
        assert check_attention(out, *qkv, dout=dout, grads=(None, dk * 1.1, None), **mods).status == "wrong"


def test_keys_that_are_padded_with_the_lowest_float_leave_the_budget_sharp():
    qkv, _ = inputs(torch.bfloat16, grad=False)
    mods = {"score_mod": lambda s, b, h, i, j: s + torch.where(j < 60, 0, torch.finfo(torch.float32).min)}
    assert check_attention(dense(*qkv, **mods)[0], *qkv, **mods).verdicts["output"].catches < 0.015


def test_a_check_says_that_it_leaves_out_the_gradients_of_captured_tensors():
    qkv, dout = inputs(torch.float32)
    for table in (TABLE, TABLE.clone().requires_grad_()):
        mods = {"score_mod": lambda s, b, h, i, j, table=table: s + table[h, j]}
        out, _ = dense(*qkv, **mods)
        result = check_attention(out, *qkv, dout=dout, grads=torch.autograd.grad(out, qkv, dout), **mods)
        assert result.ok and ("says nothing of the gradients" in str(result)) == table.requires_grad


def test_a_derivative_that_is_nan_spoils_only_the_gradients_and_accuses_no_kernel():
    qkv, dout = inputs(torch.float32)
    mods = {"score_mod": lambda s, b, h, i, j: torch.where(s > -1, (s + 2).sqrt(), s + 2)}
    out, _ = dense(*qkv, score_mod=lambda s, *at: torch.where(s > -1, (s + 2).clamp(min=1).sqrt(), s + 2))
    assert check_attention(out, *qkv, **mods).ok
    assert check_attention(1.02 * out, *qkv, **mods).status == "wrong"
    with pytest.raises(ValueError, match="derivative of score_mod is not finite"):
        check_attention(out, *qkv, dout=dout, grads=torch.autograd.grad(out, qkv, dout), **mods)


def test_a_function_may_change_its_arguments_and_its_own_values_in_place():
    def mask_mod(b, h, i, j):
        i += SK - SQ
        kept = j <= i
        kept |= DOCUMENTS[j] == b
        return kept

    def score_mod(s, b, h, i, j):
        s.mul_(2)
        halved = s / 4
        halved += TABLE[h, j]
        return halved

    qkv, dout = inputs(torch.float32)
    out, lse = dense(
        *qkv, lambda b, h, i, j: (j <= i + SK - SQ) | (DOCUMENTS[j] == b), lambda s, b, h, i, j: s / 2 + TABLE[h, j]
    )
    grads = torch.autograd.grad(out, qkv, dout)
    assert_attention(out, *qkv, lse=lse, dout=dout, grads=grads, mask_mod=mask_mod, score_mod=score_mod)


def test_a_score_on_a_kink_or_a_threshold_may_fall_on_either_side():
    qkv, dout = inputs(torch.float32)
    edge = float((qkv[0][0, 3, 0].double() @ qkv[1][0, 5, 0].double()).detach()) / math.sqrt(D)

    def stepped(at):
        return lambda s, b, h, i, j: torch.where(s > at, 2 * s, s - 1)

    for nudge in (-3e-7, 3e-7):
        out, _ = dense(*qkv, score_mod=stepped(edge + nudge), work=torch.float64)
        assert_attention(out, *qkv, dout=dout, grads=torch.autograd.grad(out, qkv, dout), score_mod=stepped(edge))


@pytest.mark.parametrize(
    ("keyword", "function"), [("mask_mod", lambda b, h, i, j: j % (h + 1) == 0), ("score_mod", SCORE_MODS["table"])]
)
def test_an_ignored_function_is_named_forward_and_backward(keyword, function):
    qkv, dout = inputs(torch.float16)
    plain, _ = dense(*qkv)
    ignored = f"{keyword.replace('_', '-')}-ignored"
    assert check_attention(plain, *qkv, **{keyword: function}).verdicts["output"].diagnosis == ignored
    out, _ = dense(*qkv, **{keyword: function})
    result = check_attention(out, *qkv, dout=dout, grads=torch.autograd.grad(plain, qkv, dout), **{keyword: function})
    assert result.verdicts["grad"].diagnosis == ignored and "in the backward pass only" in str(result)


def test_each_sequence_of_a_packed_batch_counts_its_own_queries_and_keys():
    (q, k, v), _ = inputs(torch.float32, grad=False)
    lengths = [(30, 90), (70, 11)]
    mods = {"mask_mod": documents, "score_mod": SCORE_MODS["table"]}
    outs = [dense(q[:, :rows], k[:, :keys], v[:, :keys], **mods)[0][n] for n, (rows, keys) in enumerate(lengths)]
    packed = [torch.cat([x[n, : own[side]] for n, own in enumerate(lengths)]) for x, side in ((q, 0), (k, 1), (v, 1))]
    offsets = {"cu_seqlens_q": [0, 30, 100], "cu_seqlens_k": [0, 90, 101]}
    assert_attention(torch.cat(outs), *packed, layout="varlen", **offsets, **mods)


@pytest.mark.parametrize(
    "function",
    [
        lambda s, b, h, i, j: s + TABLE[h][j],
        lambda s, b, h, i, j: s + (TABLE[:, i] * TABLE[:, j]).sum(),
        lambda s, b, h, i, j: s + (i - j).sum() / 9 + torch.stack([i, j]).max() / 9,
        lambda s, b, h, i, j: s + TABLE[h, i].max() * TABLE[h, j],
        lambda s, b, h, i, j: s + TABLE[0, i].squeeze() * j,
        lambda s, b, h, i, j: s + (DOCUMENTS.to(torch.int8)[j] + 120 + torch.tensor(9) > 0) * j,
    ],
)
def test_a_function_that_does_not_broadcast_means_what_it_does_for_one_pair(function):
    (q, k, v), _ = inputs(torch.float64, 3, 5, grad=False)
    at = torch.cartesian_prod(*map(torch.arange, (B, H, 3, 5)))
    bias = torch.stack([function(torch.zeros((), dtype=torch.float64), *each) for each in at]).view(B, H, 3, 5)
    torch.testing.assert_close(
        reference_attention(q, k, v, score_mod=function), reference_attention(q, k, v, bias=bias)
    )


def test_a_score_may_meet_float32_in_an_operation_that_takes_one_dtype():
    qkv, _ = inputs(torch.float32, grad=False)
    mods = {"score_mod": lambda s, b, h, i, j: torch.lerp(s, TABLE[h, j], 0.25)}
    assert_attention(dense(*qkv, **mods)[0], *qkv, **mods)


@torch.inference_mode()
def test_a_check_works_in_inference_mode_on_tensors_that_were_made_there():
    qkv, _ = inputs(torch.float32, grad=False)
    gain = torch.tensor(2.0)
    mods = {"score_mod": lambda s, b, h, i, j: s * gain}
    assert_attention(dense(*qkv, **mods)[0], *qkv, **mods)


def test_a_long_call_is_evaluated_in_blocks_and_only_where_keys_are_seen():
    q, k, v = torch.randn(3, 1, 3000, 1, 8)
    sizes = []

    def score_mod(s, b, h, i, j):
        for _ in range(4):
            j = torch._C._functorch.get_unwrapped(j) if torch._C._functorch.is_batchedtensor(j) else j
        sizes.append(j.numel())
        return s

    out, _ = reference_attention(q, k, v, mask_mod=lambda b, h, i, j: (j <= i) & (j >= i - 99), score_mod=score_mod)
    torch.testing.assert_close(out, reference_attention(q, k, v, causal=True, window=(99, None))[0])
    assert max(sizes) == 256 + 99


@pytest.mark.parametrize("name", ["table", "softcap", "cancelling"])
def test_a_large_call_whose_blocks_are_only_glanced_at_stays_sharp(name):
    q, k, v = torch.randn(3, 1, 2048, 1, 16, generator=torch.Generator().manual_seed(2)).bfloat16()
    small = SCORE_MODS[name]

    def score_mod(s, b, h, i, j):
        return small(s, b, h, i % SQ, j % SK)

    mods = {"mask_mod": lambda b, h, i, j: (i - j).abs() < 64, "score_mod": score_mod}
    out = reference_attention(q, k, v, **mods)[0]
    assert check_attention(out.bfloat16(), q, k, v, **mods).ok
    assert check_attention((1.02 * out).bfloat16(), q, k, v, **mods).status == "wrong"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mask_mod": torch.ones(SQ, SK) > 0}, "mask_mod must be a function, not Tensor"),
        ({"mask_mod": lambda b, h, i, j: i - j}, "mask_mod must give a bool, not torch.int64"),
        ({"mask_mod": lambda i, j: i >= j}, "mask_mod raised TypeError"),
        ({"mask_mod": lambda b, h, i, j: DOCUMENTS[:50][i] == 0}, "IndexError at b=0, h=3, q_idx=69"),
        ({"mask_mod": lambda b, h, i, j: i > 3 and j > 3}, "use torch.where, & and |"),
        ({"mask_mod": lambda b, h, i, j: TABLE[h] > 0}, r"one value for a query and a key, not shape \(160,\)"),
        ({"score_mod": lambda s, b, h, i, j: s.copy_(j)}, "writes into one of its arguments"),
        ({"block_mask": None}, "give its function, as mask_mod"),
        ({"score_mod": lambda s, b, h, i, j: s > 0}, "score_mod must give a number"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.rand(())}, "draws random numbers"),
        ({"score_mod": lambda s, b, h, i, j: None}, "score_mod raised"),
        ({"score_mod": lambda s, b, h, i, j: s.log()}, "score_mod gives NaN"),
    ],
)
def test_a_faulty_function_is_an_error_and_no_verdict(keywords, message):
    qkv, _ = inputs(torch.float32, grad=False)
    with pytest.raises(ValueError, match=message):
        check_attention(dense(*qkv)[0], *qkv, **keywords)


@pytest.mark.parametrize("index", ["i", "i, 2", "1, i", ":, i", "..., i", "i, :, i", "i, 1:3, 0", "None, i", "i, ..."])
def test_indexing_means_what_it_does_in_python(index):
    x = torch.randn(3, 4, 5)
    parts = eval(f"__import__('numpy').s_[{index}]", {"i": torch.tensor(2)})
    assert torch.equal(torch.vmap(lambda _: gathered(x, parts))(torch.zeros(1))[0], x[parts])
