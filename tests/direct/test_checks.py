"""`check_attention` and `assert_attention`, as a kernel's own tests would call them."""

import math
import re

import pytest
import torch
from planted.declare import ALL, Design, declare
from planted.styles import STYLES
from planted.tensors import in_hand
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attn_conformance import Case, assert_attention, check_attention, reference_attention


def call(queries=24, keys=40, dtype=torch.bfloat16, batch=2, **keywords):
    """The arguments for a right answer, forward and backward, in `bshd`."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(batch, n, heads, 32) for n, heads in ((queries, 4), (keys, 2), (keys, 2), (queries, 4))]
    q, k, v, dout = (torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes)
    out, lse = reference_attention(q, k, v, **keywords)
    grads = torch.autograd.grad(out, (q, k, v), dout.double())
    return {"out": out.to(dtype), "q": q, "k": k, "v": v, "lse": lse.float(), "dout": dout, "grads": grads, **keywords}


def changed(x, where, value):
    x = x.detach().clone()
    x[where] = value
    return x


def outcomes(result):
    return {str(clause): str(verdict.outcome) for clause, verdict in result.verdicts.items()}


@pytest.mark.parametrize("style", ["plain", "small-tiles", "exp2", "paged", "scores16", "tf32"])
@pytest.mark.parametrize(
    "terms",
    [
        "causal={},window=9:,softcap=2,b=2",
        "causal={},chunk=8,sinks=1,alibi=1,scale=0.3",
        "mask=random,bias=keys,b=2,views=permuted+packed+strided+inner",
    ],
)
def test_each_layout_and_keyword_passes_and_5_percent_fails(style, terms):
    kernel = STYLES[style]
    case = Case.parse(f"q=20,kv=37,h=4/2,d=32,dv=16,dtype={kernel.capabilities.dtypes[0]},{terms.format(kernel.align)}")
    given = in_hand(kernel, case)
    assert {"output": "pass", "lse": "pass", "grad": "pass"}.items() <= outcomes(check_attention(**given)).items()
    assert outcomes(check_attention(**given | {"out": given["out"] * 1.05}))["output"] == "fail"


@pytest.mark.parametrize("style", ["exp2", "paged"])
def test_ragged_batches_with_empty_sequences(style):
    given = in_hand(STYLES[style], Case.parse("q=5+0+30+2,kv=40+7+20+0,h=2,d=32,dtype=fp16,causal=br"))
    assert set(outcomes(check_attention(**given)).items()) == {
        (clause, "pass") for clause in ("output", "lse", "grad", "empty-output", "empty-lse", "empty-grad")
    }
    assert "out[seq=2, query=29, head=1, dim=3]" in str(
        check_attention(**given | {"out": changed(given["out"], (34, 1, 3), 9)})
    )


def test_a_cache_whose_free_slots_hold_nan():
    given = call(1, 16)
    k, v = (torch.nn.functional.pad(given[x], (0, 0, 0, 0, 0, 9), value=math.nan) for x in "kv")
    assert_attention(given["out"][:, 0], given["q"][:, 0], k, v, layout="cache", kv_lens=[16, 16])


def test_fp8_keys_and_values():
    kernel = declare("k", Design(f"{ALL} k_scale v_scale", layout="paged", backward=False))
    given = in_hand(kernel, Case.parse("q=3,kv=50,h=2,d=32,dtype=bf16,fp8=1"))
    assert given["k"].dtype == torch.float8_e4m3fn
    assert_attention(**given | {"k_scale": torch.tensor([0.5, 0.5])})
    assert not check_attention(**given | {"v_scale": 1.0}).ok


def test_v_within_k():
    given = call()
    out = reference_attention(given["q"], given["k"], given["k"][..., :16])[0].bfloat16()
    assert check_attention(out, given["q"], given["k"], None, latent=True).status == "right"


def test_a_failure_reads_like_the_suites_and_points_at_the_callers_line():
    with pytest.raises(AssertionError) as caught:
        assert_attention(**call(causal=True, window=(8, None)) | {"window": (7, None)})
    assert re.search(r"`output` fail: out\[seq=0, query=0, head=0, dim=\d+\]: expected \S+, got", str(caught.value))
    assert "diagnosis: window keeps 9 keys, 8 asked [window-off-by-one]" in str(caught.value)
    assert [str(entry.path) for entry in caught.traceback.filter(caught)] == [__file__]


def test_an_unexplained_failure_says_where_the_errors_lie():
    given = call()
    result = check_attention(**given | {"out": changed(given["out"], (1, slice(16, None), 3), 1)})
    assert "sequence 1 of 2, head 3 of 4, queries 16-23 of 24" in str(result) and not result


def eager(given):
    q, k, v = (given[x].transpose(1, 2).repeat_interleave(1 + (x != "q"), 1) for x in "qkv")
    return ((4 * q @ k.mT).softmax(-1, dtype=torch.float32).to(q.dtype) @ v).transpose(1, 2)


def test_each_wrong_declaration_gets_its_hint():
    given = call(causal=True, align="tl")
    both = given | {"align": "br", "lse": given["lse"] / math.log(2)}
    assert 'pass with lse_base="2" and align="tl"' in str(check_attention(**both))
    square = call(24, 24)
    assert 'pass with layout="bhsd"' in str(check_attention(*(square[x].transpose(1, 2) for x in ("out", *"qkv"))))
    assert 'pass with precision="scores16"' in str(check_attention(eager(given), *map(given.get, "qkv"), scale=4))
    assert "exact in bf16" in str(check_attention(*(square[x].float() for x in ("out", *"qkv"))))


def test_a_real_fault_gets_no_hint():
    given = call(dtype=torch.float32)
    assert "hint" not in (said := str(check_attention(**given | {"out": given["out"] * 1.001}))) and "wrong" in said


@pytest.mark.parametrize("index", range(3))
def test_one_gradient_alone(index):
    given = call()
    only = [x if n == index else None for n, x in enumerate(given["grads"])]
    assert check_attention(**given | {"grads": only}).verdicts["grad"].outcome == "pass"
    only[index] = only[index] * 1.2
    assert check_attention(**given | {"grads": only}).verdicts["grad"].element.where.startswith(f"d{'qkv'[index]}[")


@pytest.mark.parametrize("style", ["plain", "exp2"])
def test_a_loss_on_the_lse(style):
    given = in_hand(STYLES[style], Case.parse("q=20,kv=30,h=2,d=32,dtype=fp32"), loss="lse")
    assert outcomes(check_attention(**given)) == {"output": "pass", "lse": "pass", "lse-grad": "pass"}
    assert outcomes(check_attention(**given | {"dlse": given["dlse"] * 1.05}))["lse-grad"] == "fail"


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0), (2, 0, 0)])
def test_empty_tensors(batch, queries, keys):
    q, k = torch.ones(batch, queries, 2, 8), torch.ones(batch, keys, 2, 8)
    assert_attention(q * 0, q, k, k, dout=q, grads=(q * 0, k * 0, k * 0), causal=True)
    assert check_attention(q, q, k, k).ok == (not q.numel())


def test_broadcast_tensors():
    q, k, v = torch.randn(3, 4, 9, 16), *torch.randn(2, 1, 1, 12, 16).expand(2, 3, 4, 12, 16)
    mask = torch.arange(12) < 7
    assert check_attention(sdpa(q, k, v, mask[None]), q, k, v, layout="bhsd", mask=mask).status == "right"


def test_the_callers_state_neither_matters_nor_changes():
    given = call(dtype=torch.float32, causal=True)
    plain, before, state = str(check_attention(**given)), given["q"].clone(), torch.get_rng_state()
    with torch.autocast("cpu"), torch.inference_mode():
        assert str(check_attention(**given)) == plain
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert str(check_attention(**given)) == plain
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(given["q"], before) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "where", "value", "words"),
    [
        ("q", (1, 5, 3, 7), math.nan, "q[seq=1, query=5, head=3, dim=7] is nan"),
        ("v", (0, slice(32, None), 1), math.inf, "sequence 0 of 2, head 1 of 2, keys 32-39 of 40"),
        ("dout", (0, 0, 0, 0), -math.inf, "dout[seq=0, query=0, head=0, dim=0] is -inf"),
        ("bias", (2, 3), math.inf, "bias[0, 0, 2, 3] is inf"),
    ],
)
def test_bad_inputs_are_not_the_kernels_fault(name, where, value, words):
    given = call(bias=torch.zeros(24, 40))
    given[name] = changed(given[name], where, value)
    given["out"] = reference_attention(*map(given.get, "qkv"), bias=given["bias"])[0].bfloat16()
    result = check_attention(**given)
    assert (result.status, result.ok, result.failures) == ("bad-inputs", False, []) and words in str(result)


def test_a_nan_that_reaches_another_sequence_is_the_kernels_fault():
    given = call()
    result = check_attention(**given | {"k": changed(given["k"], 0, math.nan), "out": given["out"] * math.nan})
    assert result.verdicts["output"].element.where.startswith("out[seq=1,") and "k[seq=0, key=0" in str(result)


def test_nan_in_a_key_that_no_query_sees_matters_only_if_it_shows():
    given = call(mask=torch.arange(40) < 30)
    given["v"] = changed(given["v"], (..., 35, 0, 0), math.nan)
    assert check_attention(**given).status == "right"
    assert check_attention(**given | {"out": given["out"] * 1.05}).status == "wrong"
    assert check_attention(**given | {"out": changed(given["out"], (..., 0, 0), math.nan)}).status == "bad-inputs"


def test_a_right_answer_that_overflows_is_not_the_kernels_fault():
    q, k = torch.zeros(1, 8, 1, 16).half(), torch.ones(1, 1, 1, 16).half()
    grads = q * math.nan, k * math.nan, k * math.inf
    result = check_attention(q + 1, q, k, k, dout=q + 1e4, grads=grads)
    assert result.status == "overflow" and "the right dv[seq=0, key=0, head=0, dim=0] is 80000" in str(result)
    assert check_attention(q + 1, q, k, k, dout=q + 1e3, grads=grads).status == "wrong"
    huge = torch.full((1, 2, 1, 16), 1e30)
    assert check_attention(huge * math.nan, huge, huge, huge).status == "overflow"


def test_a_budget_too_wide_to_prove_anything_says_so():
    q, k, v = (call()[x].detach() for x in "qkv")
    q, k = changed(q, (..., 0), 3e3), changed(k, (..., 0), -3e3)
    out = reference_attention(q, k, v)[0].bfloat16()
    with pytest.raises(AssertionError, match=r"(?s)`output` was not judged.*too wide.*tamer inputs"):
        assert_attention(out, q, k, v)
    assert check_attention(out * math.nan, q, k, v).status == "wrong"
    q = changed(q, (..., 0), 40)
    assert "too wide to show an error of 5%" in str(
        check_attention(reference_attention(q, k, v)[0].bfloat16(), q, k, v)
    )


def test_rows_that_a_huge_finite_bias_hides_do_not_blind_the_others():
    bias = changed(torch.zeros(24, 40), 0, torch.finfo(torch.float32).min)
    given = call(dtype=torch.float32, bias=bias)
    assert check_attention(**given).ok
    dq, dk, dv = given["grads"]
    assert not check_attention(**given | {"grads": (changed(dq, (0, 5, 0, 0), 9), dk, dv)}).ok


PACKED = {"q": torch.ones(6, 2, 8), "out": torch.ones(6, 2, 8), "lse": None, "dout": None, "grads": None}
VARLEN = PACKED | {"layout": "varlen", "k": PACKED["q"], "v": PACKED["q"]}
PAGED = PACKED | {"layout": "paged", "k": torch.ones(3, 4, 2, 8), "v": torch.ones(3, 4, 2, 8), "kv_lens": [5]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda g: {"out": g["out"].half()}, "out has dtype torch.float16, but q has torch.bfloat16"),
        (lambda g: {x: g[x].double() for x in ("out", *"qkv")}, "q has dtype torch.float64"),
        (lambda g: {"out": g["out"].transpose(1, 2)}, "out has shape (2, 4, 24, 32), not [B, Sq, Hq, D]"),
        (lambda g: {"out": g["out"].flatten(2)}, "reshape it"),
        (lambda g: {"out": (g["out"], g["lse"])}, "pass the LSE as lse="),
        (lambda g: {"out": g["q"], "q": g["k"], "k": g["v"], "v": g["out"]}, "the order is out, q, k, v"),
        (
            lambda g: {x: g[x].transpose(1, 2) for x in ("out", *"qkv")} | {"dout": None, "grads": None},
            'fit layout="bhsd"',
        ),
        (lambda g: {"lse": g["lse"].mT}, "transpose it"),
        (lambda g: {"lse": torch.zeros(2, 4, 32)}, "cut off its padding"),
        (lambda g: {"k": g["k"].to("meta")}, "k is on the meta device"),
        (lambda g: {"q": g["q"].detach().float().numpy()}, "q must be a torch tensor, not ndarray"),
        (lambda g: {"grads": g["grads"][::-1]}, "the order is dq, dk, dv"),
        (lambda g: {"grads": (None,) * 3}, "no gradient to judge"),
        (lambda g: {"dout": None}, "gradients need dout"),
        (lambda g: {"is_causal": True}, "did you mean 'causal'"),
        (lambda g: {"causal": "tl"}, "pass causal=True, align='tl'"),
        (lambda g: {"window": (-1, 0)}, "None for unbounded"),
        (lambda g: {"window": 8}, "window takes (left, right)"),
        (lambda g: {"scale": math.nan}, "scale takes a finite number"),
        (lambda g: {"mask": torch.ones(2, 40, dtype=torch.bool)}, "does not broadcast"),
        (lambda g: {"dropout_p": 0.1}, "dropout cannot be judged"),
        (lambda g: {"layout": "sbhd"}, "unknown layout"),
        (lambda g: {"kv_lens": [3, 4]}, 'kv_lens needs layout="paged" or "cache"'),
        (lambda g: VARLEN | {"layout": "bshd"}, 'packed sequences need layout="varlen"'),
        (lambda g: VARLEN, "needs cu_seqlens_k"),
        (lambda g: VARLEN | {"cu_seqlens_k": [2, 4]}, "offsets that start at 0"),
        (lambda g: VARLEN | {"cu_seqlens_k": [0, 2, 5]}, "ends at 5, but k has 6 tokens"),
        (lambda g: VARLEN | {"cu_seqlens_k": [0, 2, 6]}, "give cu_seqlens_q"),
        (lambda g: PAGED | {"block_table": [[0, 7]]}, "names page 7, but k has pages 0 to 2"),
        (lambda g: PAGED | {"block_table": [[0]]}, "room for 0 to 4 keys"),
    ],
)
def test_a_mistake_is_a_value_error_that_names_it(change, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        check_attention(**(given := call()) | change(given))
