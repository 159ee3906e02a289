"""`check_attention` and `check` on calls with fp8, appended keys, gaps, lists of keys, dropout and learned options."""

import pytest
import torch
from planted.styles import FEATURE_STYLES
from planted.tensors import in_hand

from attn_conformance import Case, check_attention, reference_attention
from attn_conformance.cli import main
from attn_conformance.direct import dumps

RAGGED = "q=5+1+20,kv=9+70+33,h=4/2,d=32,dtype=bf16,causal=br"


def called(feature, number, terms):
    return in_hand(FEATURE_STYLES[feature][number], Case.parse(f"{RAGGED},{terms}"))


def causes(given):
    return {(str(verdict.clause), verdict.diagnosis) for verdict in check_attention(**given).failures}


@pytest.mark.parametrize(
    ("feature", "number", "terms"),
    [
        ("fp8", 1, "fp8=kv,head_scales=1"),
        ("fp8", 1, "fp8=qkv,e5m2=1"),
        ("fp8", 1, "fp8=qkvo,head_scales=1"),
        ("append", 0, "append=1,leftpad=3+0"),
        ("append", 1, "append=1,rotary=16,interleaved=1"),
        ("placement", 0, "gaps=3+0,qgaps=0+7"),
        ("placement", 1, "leftpad=70+1"),
        ("placement", 2, "table=negative,shared=9,page=4"),
        ("top-k", 1, "topk=8"),
    ],
)
def test_a_right_call_passes_from_memory_and_from_a_file_and_a_wrong_output_fails(feature, number, terms, tmp_path):
    given = called(feature, number, terms)
    assert check_attention(**given).status == "right"
    assert not check_attention(**given | {"out": (given["out"].float() / 2).to(given["out"].dtype)}).ok
    grads = dict(zip(("dq", "dk", "dv"), given.pop("grads", None) or (), strict=False))
    dumps.save(tmp_path / "call.safetensors", given | grads)
    assert main(["check", str(tmp_path / "call.safetensors")]) == 0


def test_scales_as_flash_attn_3_takes_them_and_swapped():
    given = called("fp8", 1, "fp8=qkv,head_scales=1")
    assert check_attention(**given | {"k_scale": given["k_scale"].repeat(3, 1)}).ok
    swapped = causes(given | {"k_scale": given["v_scale"], "v_scale": given["k_scale"]})
    assert ("output", "fp8-scales-swapped") in swapped


def test_an_fp8_output_that_cannot_hold_the_answer_is_not_the_kernels_fault():
    given = called("fp8", 1, "fp8=qkvo")
    assert check_attention(**given | {"out_scale": 1e-4}).status == "overflow"


def test_the_cache_is_judged_as_the_call_left_it():
    given = called("append", 0, "append=1")
    given["v"][1, 69] = 0
    assert causes(given) == {("cache", "cache-not-written")}


def training_call():
    generator = torch.Generator().manual_seed(0)
    q, k, v, dout = (torch.randn(2, 40, 2, 32, generator=generator).bfloat16().requires_grad_() for _ in range(4))
    bias, sinks = torch.randn(40, 40, generator=generator).bfloat16(), torch.tensor([2.0, 3.0])
    kept = torch.rand(2, 2, 40, 40, generator=generator) > 0.2
    options = {"bias": bias.requires_grad_(), "sinks": sinks.requires_grad_(), "dropout_p": 0.2, "dropout_mask": kept}
    out = reference_attention(q, k, v, **options)[0]
    *grads, dbias, dsinks = torch.autograd.grad(out, (q, k, v, bias, sinks), dout.double())
    given = {"out": out.bfloat16(), "q": q, "k": k, "v": v, "dout": dout, "grads": grads, **options}
    return given, {"dbias": dbias, "dsinks": dsinks}


def test_dropout_with_its_kept_set():
    given, _ = training_call()
    assert check_attention(**given).status == "right"
    assert ("output", "dropout-unscaled") in causes(given | {"out": given["out"] * 0.8})


@pytest.mark.parametrize("name", ["dbias", "dsinks"])
def test_the_gradient_of_an_option_alone_or_with_the_others(name):
    given, own = training_call()
    for grads in (given["grads"], None):
        assert check_attention(**given | {"grads": grads, name: own[name]}).verdicts["learned-grad"].outcome == "pass"
    assert causes(given | {name: own[name] * 0}) == {("learned-grad", "learned-grad-dropped")}


@pytest.mark.parametrize(
    ("feature", "terms", "change", "said"),
    [
        ("append", "append=1", {"v_new": None}, r"v_new must be \[Tq, Hkv, D\]"),
        ("append", "append=1", {"kv_lens": None}, "k_new needs kv_lens"),
        ("append", "append=1", {"kv_lens": [0, 128, 0]}, "129 with the new keys, but k has room"),
        ("append", "leftpad=1", {"cache_leftpad": [0, 72, 0]}, "cache_leftpad takes a count"),
        ("placement", "gaps=1", {"seqused_k": [11, 0, 0]}, "what cu_seqlens_k leaves room for"),
        ("placement", "gaps=1", {"k_scale": 2.0}, "with k_scale only the forward pass"),
        ("placement", "gaps=1", {"dbias": torch.ones(1)}, "dbias needs bias"),
    ],
)
def test_what_does_not_fit_is_named(feature, terms, change, said):
    with pytest.raises(ValueError, match=said):
        check_attention(**called(feature, 0, terms) | change)


def test_a_dump_with_dropout_is_replayed_and_shrunk(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    given, _ = training_call()
    dumps.save(tmp_path / "call.pt", {name: given[name] for name in ("q", "k", "v", "dropout_p", "dropout_mask")})
    (tmp_path / "mine.py").write_text(
        "import torch\nfrom attn_conformance import kernel, reference_attention\n"
        "@kernel(device='cpu')\ndef mine(q, k, v, *, dropout_p):\n"
        "    kept = torch.rand(len(q), q.shape[2], q.shape[1], k.shape[1]) > dropout_p\n"
        "    return reference_attention(q, k, v, dropout_p=0.0, dropout_mask=kept)[0].to(q.dtype)\n"
    )
    assert main(["check", "call.pt", "--backend", "mine.py"]) == 1
    assert "dropout-unscaled" in capsys.readouterr().out
    assert main(["check", "attn-results/call-mine.safetensors"]) == 1
    assert "dropout-unscaled" in capsys.readouterr().out
