"""Stored formats, int8 and mixed dtypes in `check_attention`, `check` and `reference_attention`."""

import pytest
import torch
from planted.declare import declare
from planted.formats import SOUND
from planted.rows import OWN
from planted.styles import FEATURE_STYLES
from planted.tensors import KINDS, in_hand, of_kind
from safetensors.torch import save_file

from attn_conformance import Case, KVFormat, assert_attention, check_attention, reference_attention
from attn_conformance.cases import kv_formats
from attn_conformance.cli import main

INT8 = FEATURE_STYLES["int8"]


def noise(dtype=torch.bfloat16, queries=40, keys=100, d=64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, n, 2, d, generator=generator).to(dtype) for n in (queries, keys, keys)]


def checked(given, **changes):
    return check_attention(**given | changes)


@pytest.mark.parametrize("name", [*kv_formats.BUILT_IN, "custom"])
def test_a_paged_cache_of_rows_is_judged_as_sharply_as_16_bits(name):
    head = "h=4/1,d=576,dv=512,latent=1" if name == kv_formats.MLA else "h=4/2,d=64"
    dtype = "fp32" if name in kv_formats.SIXTEEN_BITS else "bf16"
    case = Case.parse(f"q=20+9,kv=70+33,{head},dtype={dtype},causal=br,kv_format={name}")
    given = in_hand(FEATURE_STYLES[name][1], case) | {"kv_format": OWN if name == "custom" else name}
    result = checked(given)
    assert result.ok and f"kv_format={name}" in result.call
    assert checked(given, out=given["out"] * 1.03).status == "wrong"


@pytest.mark.parametrize("kind", ["constant", "a shared mean", "few tokens", "outliers", "v is k", "small"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_dequantising_in_16_bits_is_right_on_any_data_and_hides_no_fault(kind, dtype):
    case = Case.parse(f"q=20,kv=200,h=2,d=64,dtype={dtype},kv_format=int8_per_token_head")
    given = in_hand(FEATURE_STYLES[case.kv_format][1], case, of_kind(kind, case))
    assert checked(given).status != "wrong"
    assert checked(given, out=given["out"] * 1.08).status == "wrong"


@pytest.mark.parametrize("sink", [-30.0, 6.0, 9.0])
def test_weights_that_carry_vs_scale_may_underflow_beside_a_sink(sink):
    stored = KVFormat.named("int8")
    q, k, v = noise(torch.float16)
    k, v = stored.encode(k.float()), stored.encode(v.float() / 8)
    codes = v[..., :-4].view(torch.int8).float()
    scales = v[..., -4:].contiguous().view(torch.float32)[..., 0].mT[:, :, None]
    logits = torch.einsum("bqhd,bkhd->bhqk", q.float(), stored.decode(k).float()) / 8
    peak = logits.amax(3, keepdim=True).clamp(min=sink)
    weights = (logits - peak).exp()
    total = weights.sum(3, keepdim=True) + (sink - peak).exp()
    out = torch.einsum("bhqk,bkhd->bqhd", (weights * scales).half().float() / total, codes).half()
    options = {"kv_format": stored, "sinks": torch.full((2,), sink)}
    assert check_attention(out, q, k, v, **options).status != "wrong"
    assert check_attention(-out, q, k, v, **options).status == "wrong"


@pytest.mark.parametrize("stored", [KVFormat.named("q8_0"), OWN], ids=["q8_0", "own"])
def test_a_scale_from_another_head_is_named(stored):
    q, k, v = noise()
    k, v = stored.encode(k.float()), stored.encode(v.float() * torch.tensor([[1], [5]]))
    misread = v.clone()
    scales = (torch.arange(68) % 34 < 2) if stored is not OWN else torch.arange(68) % 17 == 16
    misread[:, :, 1, scales] = v[:, :, 0, scales]
    out = reference_attention(q, k, misread, kv_format=stored)[0].bfloat16()
    verdict = check_attention(out, q, k, v, kv_format=stored).verdicts["output"]
    assert (verdict.diagnosis, verdict.explanation) == ("kv-scale-other-head", "each scale of V is the first head's")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_format": None}, "k has dtype torch.uint8.*say which with kv_format"),
        ({"kv_format": "q8"}, "unknown kv_format 'q8'; did you mean 'q8_0'"),
        ({"kv_format": "q4_0"}, r"k has rows of 68 in torch.uint8, but the rows of q4_0 are bytes: 18 for each 32"),
        ({"kv_format": "fp8"}, "could be fp8_per_token_head, .* takes k_scale and v_scale"),
        ({"kv_format": "fp16"}, "k has dtype torch.uint8, which is not what kv_format says"),
        ({"kv_format": 8}, "kv_format takes a name or a KVFormat"),
        ({"kv_format": KVFormat(abs, lambda rows: rows.float())}, "decode to a head dim of 68, but q has shape"),
        ({"kv_format": KVFormat(abs, lambda rows: rows.float().flatten())}, r"decode must give floats \[..., D\]"),
        ({"kv_format": KVFormat(abs, lambda rows: rows.nothing)}, "decode raises AttributeError"),
        ({"dout": noise()[0], "grads": noise()}, "with kv_format only the forward pass is judged"),
    ],
)
def test_rows_that_do_not_fit_their_format_get_a_clear_message(changes, message):
    q, k, v = noise()
    k, v = map(KVFormat.named("q8_0").encode, (k, v))
    with pytest.raises(ValueError, match=message):
        checked({"out": q, "q": q, "k": k, "v": v, "kv_format": "q8_0"}, **changes)


def test_check_reads_the_format_from_the_file_or_a_flag(tmp_path, capsys):
    q, k, v = noise()
    k, v = map(KVFormat.named("nvfp4").encode, (k, v))
    call = {"q": q, "k": k, "v": v, "out": reference_attention(q, k, v, kv_format="nvfp4")[0].float()}
    save_file(call, tmp_path / "bare.safetensors")
    save_file(call, tmp_path / "named.safetensors", {"kv_format": "nvfp4"})
    assert main(["check", str(tmp_path / "named.safetensors")]) == 0
    assert main(["check", str(tmp_path / "bare.safetensors"), "--kv-dtype", "NVFP4"]) == 0
    assert main(["check", str(tmp_path / "bare.safetensors")]) == 2
    assert "say which with kv_format" in capsys.readouterr().err


def test_an_output_may_be_wider_than_its_inputs():
    q, k, v = (x.requires_grad_() for x in noise())
    out = reference_attention(q, k, v)[0].float()
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    assert_attention(out, q, k, v, dout=dout, grads=torch.autograd.grad(out, (q, k, v), dout))
    assert check_attention(out * 1.03, q, k, v).status == "wrong"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_q_may_be_in_fp32_beside_k_and_v_in_16_bits(dtype):
    q = noise(torch.float32)[0]
    _, k, v = noise(dtype)
    out = reference_attention(q, k, v)[0].float()
    assert_attention(out, q, k, v)
    assert_attention(out.to(dtype), q, k, v)
    assert check_attention(out * 1.03, q, k, v).status == "wrong"
    assert_attention(reference_attention(q.to(dtype), k, v)[0].float(), q, k, v, precision="scores16")


def test_a_bias_and_sinks_may_have_any_dtype():
    q, k, v = noise()
    options = {"bias": torch.linspace(-2, 2, 100).half(), "sinks": torch.tensor([3.0, 4.0]).bfloat16()}
    assert_attention(reference_attention(q, k, v, **options)[0].bfloat16(), q, k, v, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_int8_kernel_is_never_wrong_whatever_its_inputs(kind):
    for kernel, dtype in zip(INT8[1:], ("bf16", "fp16", "fp32"), strict=True):
        case = Case.parse(f"q=40,kv=150,h=2,d=64,dtype={dtype}")
        assert checked(in_hand(kernel, case, of_kind(kind, case)), dout=None, grads=None).status != "wrong"


@pytest.mark.parametrize("kind", ["noise", "positive", "smooth", "each token 16 times"])
@pytest.mark.parametrize("queries", [1, 40])
def test_int8_catches_an_output_that_is_off_by_a_tenth(kind, queries):
    case = Case.parse(f"q={queries},kv=150,h=2,d=64,dtype=bf16")
    given = in_hand(INT8[3], case, of_kind(kind, case))
    assert checked(given).ok and checked(given, out=given["out"] * 1.1).status == "wrong"


def test_int8_catches_noise_of_a_tenth_and_says_what_error_it_measured():
    given = in_hand(declare("sage", SOUND["int8"][0]), Case.parse("q=64,kv=300,h=2,d=64,dtype=fp16"))
    given |= {"dout": None, "grads": None}
    result = checked(given)
    right = reference_attention(given["q"], given["k"], given["v"])[0].detach()
    error = float((given["out"] - right).detach().norm() / right.norm())
    assert result.verdicts["output"].measured == pytest.approx(error, rel=0.05) and 0.005 < error < 0.02
    assert f"measured error {100 * error:.2g}% RMS" in str(result)
    scattered = given["out"] + 0.1 * right.std() * torch.randn(right.shape, generator=torch.Generator().manual_seed(0))
    assert checked(given, out=scattered.half()).status == "wrong"


@pytest.mark.parametrize("kernel", INT8, ids=lambda kernel: kernel.name)
def test_an_int8_kernel_that_does_not_say_so_gets_a_hint(kernel):
    given = in_hand(kernel, Case.parse("q=64,kv=200,h=2,d=64,dtype=fp16")) | {"dout": None, "grads": None}
    result = checked(given, precision=None)
    assert result.verdicts["output"].diagnosis == "int8-rounding" and 'pass with precision="int8"' in str(result)


def test_a_small_fault_gets_no_hint_to_widen_the_budget():
    q, k, v = noise(torch.float16)
    assert "int8" not in str(check_attention(1.02 * reference_attention(q, k, v)[0].half(), q, k, v))
