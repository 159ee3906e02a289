"""The oracle, against things that share none of its code."""

import itertools
import math
from dataclasses import replace

import mpmath
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from attn_conformance import features, merge_states, oracle, reference_attention
from attn_conformance.cases import Case, strategies, tensors
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.sections import Section
from attn_conformance.repro import reference as plain

quick = settings(max_examples=40, derandomize=True, database=None, deadline=None)


def randn(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed + len(shape)))


def qkv(sq, sk, heads=4, kv_heads=2, d=3, dv=2, batch=1):
    return randn(batch, sq, heads, d, seed=1), randn(batch, sk, kv_heads, d, seed=2), randn(batch, sk, kv_heads, dv)


def options_for(sq, sk, heads=4):
    bias = randn(1, heads, sq, sk, seed=5)
    everything = {
        "scale": -0.7,
        "window": (2, 1),
        "chunk": 3,
        "softcap": 1.5,
        "mask": randn(sq, sk, seed=4) > -0.8,
        "bias": bias.masked_fill(bias < -1, -math.inf),
        "alibi_slopes": torch.linspace(0.1, 0.9, heads, dtype=torch.float64),
        "sinks": randn(heads, seed=6),
    }
    singles = [{name: value} for name, value in everything.items()]
    bands = [{"causal": True}, {"window": (0, None)}, {"window": (None, 0)}, {"causal": True, "window": (1, 5)}]
    return [{}, *singles, *bands, everything, {**everything, "sinks": None, "causal": True}]


def by_definition(q, k, v, i, h, *, align, scale=None, causal=False, window=None, **more):
    """One row, in 50 digits."""
    sq, sk, kv_head = q.shape[1], k.shape[1], h // (q.shape[2] // k.shape[2])
    p, (left, right) = i + (sk - sq if align == "br" else 0), window or (None, None)
    weights = {}
    for j in range(sk):
        hidden = (causal and j > p) or (left is not None and j < p - left) or (right is not None and j > p + right)
        hidden = hidden or ("chunk" in more and j // more["chunk"] != p // more["chunk"])
        if hidden or (more.get("mask") is not None and not more["mask"][i, j]):
            continue
        x = mpmath.fdot(q[0, i, h].tolist(), k[0, j, kv_head].tolist()) * (scale or 1 / mpmath.sqrt(q.shape[3]))
        if more.get("softcap"):
            x = more["softcap"] * mpmath.tanh(x / more["softcap"])
        if more.get("bias") is not None:
            x += more["bias"][0, h, i, j].item()
        if more.get("alibi_slopes") is not None:
            x -= more["alibi_slopes"][h].item() * abs(p - j)
        weights[j] = mpmath.exp(x)
    total = sum(weights.values()) + (0 if more.get("sinks") is None else mpmath.exp(more["sinks"][h].item()))
    if total == 0:
        return [0.0] * v.shape[3], -math.inf
    out = [sum(w * v[0, j, kv_head, c].item() for j, w in weights.items()) / total for c in range(v.shape[3])]
    return [float(x) for x in out], float(mpmath.log(total))


@pytest.mark.parametrize("align", ["br", "tl"])
@pytest.mark.parametrize(("sq", "sk"), [(3, 5), (6, 2), (1, 1), (2, 0)])
def test_matches_mpmath(sq, sk, align):
    q, k, v = qkv(sq, sk)
    with mpmath.workdps(50):
        for options in options_for(sq, sk):
            out, lse = reference_attention(q, k, v, align=align, **options)
            for i in range(sq):
                for h in range(4):
                    want_out, want_lse = by_definition(q, k, v, i, h, align=align, **options)
                    assert out[0, i, h].tolist() == pytest.approx(want_out, abs=1e-13), options
                    assert lse[0, h, i].item() == pytest.approx(want_lse, abs=1e-13), options


@pytest.mark.parametrize("kept_scores", [0, 2**27], ids=["recomputed", "kept"])
@pytest.mark.parametrize(("sq", "sk"), [(3, 4), (5, 2)])
def test_gradcheck(sq, sk, kept_scores, monkeypatch):
    monkeypatch.setattr(oracle, "_KEPT_SCORES", kept_scores)
    for options in options_for(sq, sk):
        names = [name for name in ("bias", "alibi_slopes", "sinks") if options.get(name) is not None]

        def attend(q, k, v, *rest, options=options, names=names):
            out, lse = reference_attention(q, k, v, **{**options, **dict(zip(names, rest, strict=True))})
            return out, lse.masked_fill(lse == -math.inf, 0)

        leaves = [x.clone().requires_grad_() for x in (*qkv(sq, sk), *(options[name] for name in names))]
        assert torch.autograd.gradcheck(attend, leaves, fast_mode=True), options


@pytest.mark.parametrize("masking", ["none", "causal", "mask"])
def test_matches_pytorch_math_across_blocks(masking):
    leaves = [x.requires_grad_() for x in qkv(600, 530, d=8, dv=8, batch=2)]
    mask = randn(600, 530) > 0 if masking == "mask" else None
    out, _ = reference_attention(*leaves, causal=masking == "causal", align="tl", mask=mask)
    with sdpa_kernel(SDPBackend.MATH):
        theirs = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in leaves), mask, is_causal=masking == "causal", enable_gqa=True
        ).transpose(1, 2)
    dout = randn(*out.shape)
    torch.testing.assert_close(out, theirs, rtol=0, atol=1e-12)
    for ours, other in zip(*(torch.autograd.grad(x, leaves, dout) for x in (out, theirs)), strict=True):
        torch.testing.assert_close(ours, other, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("sk", "options"),
    [
        (0, {}),
        (1, {"causal": True}),
        (1, {"window": (0, 0)}),
        (3, {"mask": torch.tensor([False, False, False, True])[:, None]}),
        (3, {"bias": torch.tensor([-math.inf] * 3 + [0])[:, None], "softcap": 2.0}),
    ],
)
@pytest.mark.parametrize("loss", ["sum", "square", "logaddexp"])
def test_empty_rows_are_exact_with_finite_gradients(sk, options, loss):
    q, k, v = (x.requires_grad_() for x in qkv(4, sk))
    out, lse = reference_attention(q, k, v, **options)
    assert (out[:, :3] == 0).all() and (lse[..., :3] == -math.inf).all()
    on_lse = {"sum": lse, "square": lse**2, "logaddexp": torch.logaddexp(lse, lse)}[loss]
    gradients = torch.autograd.grad(out.sum() + on_lse.sum(), (q, k, v))
    assert all(x.isfinite().all() for x in gradients)
    assert (gradients[0][:, :3] == 0).all()


def test_a_row_of_very_low_logits_is_not_empty():
    q, k, v = qkv(2, 3)
    plain, plain_lse = reference_attention(q, k, v)
    out, lse = reference_attention(q, k, v, bias=torch.tensor(-1e6, dtype=torch.float64))
    torch.testing.assert_close(out, plain, rtol=0, atol=1e-9)
    torch.testing.assert_close(lse, plain_lse - 1e6, rtol=0, atol=1e-9)


@quick
@given(st.lists(st.integers(0, 5), min_size=2, max_size=5), st.integers(0, 99))
def test_split_then_merge_is_one_pass(parts, seed):
    q, k, v = (x.requires_grad_() for x in qkv(4, sum(parts)))
    mask = randn(4, sum(parts), seed=seed) > 0.3
    pieces = zip(k.split(parts, 1), v.split(parts, 1), mask.split(parts, 1), strict=True)
    merged = merge_states(*zip(*(reference_attention(q, a, b, mask=m) for a, b, m in pieces), strict=True))
    whole = reference_attention(q, k, v, mask=mask)
    torch.testing.assert_close(merged, whole)
    ours, theirs = (torch.autograd.grad(out.sum() + lse.exp().sum(), (q, k, v)) for out, lse in (merged, whole))
    torch.testing.assert_close(ours, theirs)


@quick
@given(st.permutations(range(7)), st.floats(-500, 500))
def test_key_order_and_a_shift_of_logits_do_not_matter(order, shift):
    (q, k, v), bias = qkv(3, 7), randn(3, 7)
    out, lse = reference_attention(q, k, v, bias=bias)
    moved = reference_attention(q, k[:, order], v[:, order], bias=bias[:, order] + shift)
    torch.testing.assert_close(moved, (out, lse + shift))


@quick
@given(strategies.cases(limit=0))
def test_the_suites_reference_is_the_plain_definition(case):
    """Covers ragged batches, and the gradients that the checks compute without autograd."""
    problem = tensors.build(case)
    if case.dropout:
        problem = replace(problem, options={**problem.options, "dropout_mask": randn(*case.score_shape) > 0})
    section, want = Section.whole(problem), {}
    for loss, suffix in (("out", ""), ("lse", "_lse")):
        scope = {"itertools": itertools, "math": math, "torch": torch, **problem.variables}
        scope |= {f.__name__: f for meaning in features.in_use(problem.options) for f in meaning.script_functions}
        exec(plain.source(problem.options, loss), scope)
        want |= {
            n + suffix * (n[0] == "d"): x
            for n, x in scope["reference"](range(case.batch), range(case.kv_heads)).items()
        }
    want = {name: section.cut(name, x) for name, x in want.items() if name != "dv_lse"}
    names = ("out", "lse") if case.forward_only else want
    right = Expected(section).reference("fp32", 2).right
    torch.testing.assert_close(*({name: x[name] for name in names} for x in (right, want)), rtol=1e-6, atol=1e-6)


def test_a_window_visits_only_its_band():
    problem = tensors.build(Case.parse("q=4096,kv=4096,h=1,d=8,dtype=fp32,causal=br,window=127:"))
    (attention,) = Expected(Section.whole(problem)).attentions
    visited = sum((rows.stop - rows.start) * (keys.stop - keys.start) for rows, keys in attention.spans())
    assert visited < 4096**2 / 10


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"window": (-1, 0)}, "None for unbounded"),
        ({"window": 3}, "None for unbounded"),
        ({"causal": "tl"}, "pass causal=True, align='tl'"),
        ({"sinks": [0.0] * 4}, "must be a tensor"),
        ({"chunk": 0}, "positive whole number"),
        ({"softcap": 0.0}, "None for off"),
        ({"align": "bottom"}, "unknown align"),
        ({"mask": torch.ones(2, 3)}, "must be bool"),
        ({"bias": torch.ones(2, 3, dtype=torch.bool)}, "floating point"),
        ({"bias": torch.ones(2, 4)}, "does not broadcast"),
        ({"sinks": torch.ones(2)}, r"must be \[Hq\]"),
        ({"k": torch.ones(1, 3, 3, 3), "v": torch.ones(1, 3, 3, 3)}, "3 KV heads do not divide 4"),
        ({"q": torch.ones(2, 4, 3)}, r"must be \[B, S, H, D\]"),
    ],
)
def test_bad_input_names_its_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        reference_attention(**{**dict(zip("qkv", qkv(2, 3), strict=True)), **change})


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("poisoned", ["k", "v"])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"window": (None, 0), "softcap": 2.0, "sinks": randn(4)},
        {"chunk": 5},
        {"mask": torch.ones(6, 6, dtype=torch.bool).tril()},
        {"bias": torch.ones(6, 6).tril().log()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_hidden_key_does_not_reach_the_answer(options, poisoned, poison):
    def answer(spoil):
        leaves = dict(zip("qkv", qkv(6, 6), strict=True))
        if spoil:
            leaves[poisoned][:, -1] = poison
        out, lse = reference_attention(**{name: x.requires_grad_() for name, x in leaves.items()}, **options)
        (dq,) = torch.autograd.grad(out.sum() + lse.sum(), leaves["q"])
        return out, lse.mT, dq

    for clean, spoilt in zip(answer(False), spoilt_answer := answer(True), strict=True):
        torch.testing.assert_close(spoilt[:, :5], clean[:, :5], rtol=0, atol=1e-14)
    assert not spoilt_answer[0][:, 5].isfinite().all()  # the query that sees it


def test_a_query_of_nan_does_not_reach_the_keys_that_it_does_not_see():
    q, k, v = qkv(4, 4)
    q[:, 0] = math.nan
    gradients = torch.autograd.grad(
        reference_attention(q, k.requires_grad_(), v.requires_grad_(), causal=True)[0].sum(), (k, v)
    )
    assert all(x[:, 1:].isfinite().all() and x[:, 0].isnan().all() for x in gradients)
