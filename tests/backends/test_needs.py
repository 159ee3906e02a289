"""The built-in rows on GPUs that are only stated, and on other releases of their libraries."""

import importlib.metadata
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from attn_conformance import Case
from attn_conformance.backends import discovery, hardware, needs
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.call import has_backward
from attn_conformance.backends.function import Kernel
from attn_conformance.backends.limits import why_not
from attn_conformance.runner import describe

ROWS = {row.name: row for source in discovery.BUILT_IN for row in discovery.built_in(source)}
ON_GPUS = [name for name, row in ROWS.items() if row.device != "cpu"]
ARCHES = ("sm75", "sm80", "sm89", "sm90", "sm100", "sm120", "gfx90a")
PLAIN = "q=16,kv=16,h=2,d=128,dtype=fp16"
SPARSE = "q=1,kv=200,d=576,dv=512,dtype=bf16,latent=1,topk=128"


@pytest.fixture
def state(monkeypatch):
    """Makes torch report a GPU. On ROCm it gives a gfx90a the capability 9.0."""

    def gpu(arch):
        amd = arch.startswith("gfx")
        major, minor = divmod(90 if amd else int(arch[2:]), 10)
        properties = SimpleNamespace(name="a GPU", major=major, minor=minor, gcnArchName=f"{arch}:sramecc+:xnack-")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        monkeypatch.setattr(torch.version, "hip", "6.4" if amd else None)
        hardware.gpu.cache_clear()

    yield gpu
    hardware.gpu.cache_clear()


def where(state, holds):
    found = []
    for arch in ARCHES:
        state(arch)
        if holds():
            found.append(arch)
    return " ".join(found)


def is_present(row):
    """As it would be if its library imported."""
    with_torch = row.with_options(about=replace(row.about, library=Library("torch", "torch"), underneath=""))
    return not describe.describe(with_torch, "").info.absent


@pytest.mark.parametrize("name", ON_GPUS)
def test_every_row_for_a_gpu_states_its_gpus_and_has_hopper_among_them(name, state):
    assert any(not need.case and not need.backward for need in needs._of_row(name))
    state("sm90")
    assert is_present(ROWS[name])


@pytest.mark.parametrize(
    ("name", "arches"),
    [
        ("flashinfer-paged-fa3", "sm90"),
        ("flashinfer-ragged-fa3", "sm90"),
        ("flashinfer-mla-fa3", "sm90"),
        ("flashinfer-paged-fa2", "sm75 sm80 sm89 sm90 sm100 sm120"),
        ("flashinfer-xqa", "sm90 sm100 sm120"),
        ("flash-attn-3-paged", "sm80 sm89 sm90"),
        ("vllm-flashmla", "sm90"),
        ("vllm-flashmla-sparse", "sm90 sm100"),
        ("xformers-cutlass", "sm75 sm80 sm89 sm90"),
        ("torch-sdpa-cudnn", "sm80 sm89 sm90 sm100 sm120"),
        ("torch-varlen", "sm80 sm89 sm90 sm100 sm120 gfx90a"),
        ("torch-math", " ".join(ARCHES)),
    ],
)
def test_where_a_row_is_present(name, arches, state):
    assert where(state, lambda: is_present(ROWS[name])) == arches


@pytest.mark.parametrize(
    ("name", "case", "arches"),
    [
        ("vllm-triton-unified", f"{PLAIN},causal=br,fp8=kv", "sm89 sm90 sm100 sm120"),
        ("vllm-triton-unified", PLAIN.replace("fp16", "bf16"), "sm80 sm89 sm90 sm100 sm120 gfx90a"),
        ("flashinfer-xqa", "q=1,kv=70,h=40/2,d=128,dtype=bf16", "sm100 sm120"),
        ("flash-attn-3", f"{PLAIN},fp8=qkv", "sm90"),
        ("flash-attn-3", "q=16,kv=16,h=2,d=192,dv=128,dtype=fp16", "sm90"),
        ("flash-attn-4", "q=16,kv=16,h=2,d=160,dtype=fp16", "sm80 sm89 sm90 sm120"),
        ("vllm-flashmla-sparse", f"{SPARSE},h=16/1", "sm90"),
        ("vllm-flashmla-sparse", f"{SPARSE},h=64/1", "sm90 sm100"),
    ],
)
def test_where_a_row_takes_a_case(name, case, arches, state):
    assert where(state, lambda: is_present(ROWS[name]) and not why_not(ROWS[name], Case.parse(case))) == arches


@pytest.mark.parametrize(
    ("name", "case", "arches"),
    [
        ("flash-attn-4", PLAIN, "sm90 sm100 sm120"),
        ("flash-attn-4", f"{PLAIN},sinks=1", "sm90 sm100"),
        ("flash-attn-2", "q=16,kv=16,h=2,d=256,dtype=fp16,dropout=0.25", "sm80 sm90 sm100 gfx90a"),
    ],
)
def test_where_a_row_has_a_backward_pass(name, case, arches, state):
    assert where(state, lambda: is_present(ROWS[name]) and has_backward(ROWS[name], Case.parse(case))) == arches


def test_an_amd_gpu_is_named_as_one_and_a_users_kernel_may_have_a_rows_name(state):
    state("gfx90a")
    assert describe.describe(ROWS["torch-sdpa-cudnn"], "").info.absent == "needs sm80 or later, and this GPU is gfx90a"
    info = describe.describe(Kernel(function=lambda q, k, v: q, name="flashinfer-xqa"), __file__).info
    assert (info.arch, info.absent) == ("gfx90a", None)


def test_the_sparse_kernel_is_not_held_to_the_dense_ones_check(monkeypatch):
    ops = SimpleNamespace(
        is_flashmla_dense_supported=lambda: (False, "Hopper"), is_flashmla_sparse_supported=lambda: (True, None)
    )
    monkeypatch.setitem(describe.sys.modules, "vllm.v1.attention.ops", SimpleNamespace(flashmla=ops))
    ROWS["vllm-flashmla-sparse"].about.library.check()
    with pytest.raises(RuntimeError, match="Hopper"):
        ROWS["vllm-flashmla"].about.library.check()


@pytest.mark.parametrize(
    ("name", "version", "said"),
    [
        ("sglang-triton-decode", "0.5.23", "it needs 1.0 or later"),
        ("sglang-backend-auto", "0.5.23", "it needs 1.0 or later"),
        ("cudnn-dense", "1.34.0", "it needs 1.35 or later"),
        ("cudnn-dense", "1.35.0rc1", ""),
        ("vllm-fa3-paged", "0.36.0", ""),
    ],
)
def test_a_release_that_lacks_the_adapters_arguments_is_absent(name, version, said, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    library = replace(ROWS[name].about.library, module="torch", check=None, install=version)
    info = describe.describe(Kernel(function=lambda q, k, v: q, device="cpu", about=About(library)), "").info
    assert (info.absent or "").endswith(said) and bool(info.absent) == bool(said) and not info.warnings
