"""Each built-in format, against its library's own encoder or its specification."""

import ctypes
import struct

import numpy as np
import pytest
import torch

from attn_conformance import Case, KVFormat
from attn_conformance.backends.adapters import ggml
from attn_conformance.cases import encodings, kv_formats, tensors

SCALED = [name for name in kv_formats.BUILT_IN if name not in kv_formats.SIXTEEN_BITS]
E4M3 = torch.float8_e4m3fn


def values(name):
    """What the cases give a format: noise, and each kind of codes."""
    head = "d=576,dv=512,latent=1" if name == kv_formats.MLA else "d=128"
    kinds = ("", ",codes=uneven", ",codes=zeros", ",codes=outlier", ",codes=extreme")
    problems = [tensors.build(Case.parse(f"q=1,kv=30,h=2,{head},dtype=fp32,kv_format={name}{kind}")) for kind in kinds]
    return torch.cat([problem.k for problem in problems]).flatten(0, 1)


@pytest.mark.parametrize("name", kv_formats.BUILT_IN)
def test_the_oracle_starts_from_what_the_rows_decode_to(name):
    stored, x = KVFormat.named(name), values(name)
    rows = stored.encode(x)
    assert torch.equal(stored.decode(rows), encodings.once_stored(name, x).float())
    assert name in kv_formats.SIXTEEN_BITS or kv_formats.FORMATS[name].has_rows_of(rows.shape[1])
    assert stored.decode(stored.encode(x[:0])).shape == (0, x.shape[1])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", kv_formats.BUILT_IN)
def test_a_gpu_encodes_the_same_bits(name):
    x = values(name)
    x = torch.cat([x, *(torch.randn(4096, x.shape[1]).to(dtype).float() for dtype in (torch.bfloat16, torch.float16))])
    stored = KVFormat.named(name)
    assert torch.equal(stored.decode(stored.encode(x.cuda())).cpu(), encodings.once_stored(name, x).float())


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_poison_lands_in_the_scales(name, poison):
    codes, scales = encodings.ENCODINGS[name].quantise(torch.full_like(values(name)[:1], poison))
    assert codes.isfinite().all() and not scales.isfinite().any()


@pytest.mark.parametrize("name", SCALED)
def test_the_cases_reach_the_largest_and_the_least_code(name):
    codes = encodings.ENCODINGS[name].quantise(values(name))[0].abs()
    least = {448: 2**-9, 6: 0.5}.get(kv_formats.FORMATS[name].largest_code, 1)
    assert (codes.max(), codes[codes > 0].min()) == (kv_formats.FORMATS[name].largest_code, least)


def test_rounding_to_e4m3_is_that_of_torch():
    x = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.float16).float()
    x = x[x.abs() <= 448]
    assert torch.equal(encodings.nearest_e4m3(x.clone()), x.to(E4M3).float())


@pytest.mark.skipif(not ggml.ggml_path().exists(), reason="needs llama.cpp")
@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_ggmls_own_encoder_gives_the_same_bytes(name):
    x = values(name)
    ours = KVFormat.named(name).encode(x)
    theirs = torch.empty_like(ours)
    encode = getattr(ggml.ggml_library(), f"quantize_row_{name}_ref")
    encode(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(theirs.data_ptr()), ctypes.c_int64(x.numel()))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(("name", "width"), [("mxfp8", 128), ("nvfp4", 64)])
def test_mlx_decodes_the_microscaling_formats_alike(name, width):
    mx = pytest.importorskip("mlx.core")
    stored = KVFormat.named(name)
    rows = stored.encode(values(name))
    codes, scales = (np.ascontiguousarray(part) for part in np.split(rows.numpy(), [width], 1))
    theirs = mx.dequantize(mx.array(codes.view(np.uint32)), mx.array(scales), mode=name, dtype=mx.float32)
    assert torch.equal(stored.decode(rows), torch.from_numpy(np.array(theirs)))


def test_mxfp8_chooses_its_scales_as_the_ocp_specification_does():
    blocks = values("mxfp8").double().view(-1, 32)
    blocks = blocks[blocks.any(1)]
    scales = 2 ** (blocks.abs().amax(1, keepdim=True).log2().floor() - 8)
    right = (blocks / scales).clamp(-448, 448).float().to(E4M3).double() * scales
    assert torch.equal(encodings.once_stored("mxfp8", blocks).double(), right)


def test_nvfp4_takes_the_nearest_code_under_a_scale_in_e4m3():
    blocks = values("nvfp4").view(-1, 16)
    scales = (blocks.abs().amax(1, keepdim=True) / 6).to(E4M3).float()
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) * scales[..., None]
    nearest = (blocks.abs()[..., None] - grid).abs().amin(2)
    assert torch.allclose((encodings.once_stored("nvfp4", blocks) - blocks).abs(), nearest, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("name", "code", "most"), [("int8", torch.int8, 127), ("fp8", E4M3, 448)])
def test_a_row_of_vllms_cache_is_its_codes_and_then_its_scale(name, code, most):
    x = torch.tensor([[0.5, -2.0, 0.0, 1.5]])
    row = KVFormat.named(f"{name}_per_token_head").encode(x)[0]
    assert bytes(row[4:].tolist()) == struct.pack("<f", 2 / most)
    assert row[:4].view(code).float().tolist() == {127: [32, -127, 0, 95], 448: [112, -448, 0, 320]}[most]


def test_a_row_of_deepseeks_cache_is_512_codes_then_4_scales_then_64_values_in_bf16():
    x = torch.cat([torch.tensor([1.0, 2, 3, -4]).repeat_interleave(128), torch.arange(64.0)])
    row = KVFormat.named("fp8_ds_mla").encode(x[None])[0]
    assert row[:512].view(E4M3).float().tolist() == [448] * 384 + [-448] * 128
    assert bytes(row[512:528].tolist()) == struct.pack("<4f", 1 / 448, 2 / 448, 3 / 448, 4 / 448)
    assert row[528:].view(torch.bfloat16).tolist() == list(range(64))
