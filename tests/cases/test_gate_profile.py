"""`gate` asks what `standard` asks, on few compiled variants."""

import subprocess
import sys
from functools import cache
from itertools import combinations

import pytest
from planted.faults import FAULTS
from planted.narrow import Trial, cases_for

from attn_conformance.backends import discovery
from attn_conformance.backends.function import Kernel
from attn_conformance.cases.variant_axes import triton_variant

ROWS = {row.name: row for source in discovery.BUILT_IN for row in discovery.built_in(source)}
OPTIONS = {"causal", "window", "chunk", "softcap", "alibi", "sinks", "mask", "bias", "fp8", "gqa"}


@cache
def asked(name, profile):
    return cases_for(ROWS[name], profile)


@pytest.mark.parametrize(
    ("name", "most"), [("vllm-triton-unified", 100), ("flashinfer-paged-fa2", 7), ("torch-flex", 80)]
)
def test_few_variants_are_compiled_and_every_feature_is_asked(name, most):
    gate, standard = asked(name, "gate"), asked(name, "standard")
    assert len({ROWS[name].variant(case) for case in gate} - {None}) <= most
    assert len(gate) > len(standard) / 4
    assert set().union(*(case.features for case in gate)) == set().union(*(case.features for case in standard))


def test_every_two_options_that_meet_in_standard_meet():
    def pairs(profile):
        traits = ({case.dtype, *(case.features & OPTIONS)} for case in asked("vllm-triton-unified", profile))
        return {pair for own in traits for pair in combinations(sorted(own), 2)}

    assert pairs("gate") >= pairs("standard")


def test_a_library_that_is_slow_to_compile_keeps_its_options_meetings_and_its_windows():
    gate, standard = (asked("flashinfer-paged-fa2", profile) for profile in ("gate", "standard"))
    compiled = [case for case in gate if ROWS["flashinfer-paged-fa2"].variant(case)]
    for pair in combinations(("window", "softcap", "fp8"), 2):
        assert any(case.features.issuperset(pair) for case in compiled)
    assert {(case.d, case.dv) for case in compiled} == {(64, 64), (128, 128), (192, 128), (256, 256)}
    assert len({case.window for case in compiled}) > 20
    # It refuses these before it compiles, which costs nothing to ask.
    assert {case for case in gate if case.d % 64} == {case for case in standard if case.d % 64}


@pytest.mark.parametrize("name", ["vllm-triton-unified", "vllm-triton-unified-split", "torch-flex"])
def test_a_budget_leaves_a_head_dim_that_is_padded(name):
    assert any(case.d == 72 for case in asked(name, "gate"))


def test_long_keys_are_not_hidden_behind_a_window():
    long = [case for case in asked("vllm-triton-unified", "gate") if case.values == "segments"]
    assert len(long) > 10 and not any(case.window or case.chunk or case.alibi for case in long)


def test_lengths_vary_around_a_few_windows_only_where_the_window_is_compiled_in():
    def windows(name):
        return {case.window for case in asked(name, "gate") if case.window}

    assert len(windows("vllm-triton-unified")) <= 12
    edges = {
        kv - case.window[0]
        for case in asked("vllm-triton-unified", "gate")
        if case.window == (20, None)
        for kv in case.kv
    }
    assert {0, 1, 2} <= edges


def test_each_size_that_a_kernel_lists_is_asked_and_the_choice_is_the_same_in_any_process():
    source = """
from attn_conformance.backends.function import Kernel
from planted.narrow import cases_for
kernel = Kernel(function=lambda q, k, v, *, causal, sinks: q, head_dims=range(16, 200, 16), dtypes="fp16", device="cpu")
print(*sorted(case.id for case in cases_for(kernel, "gate")))
"""
    environment = {"PYTHONPATH": ":".join(sys.path), "PYTHONHASHSEED": "1"}
    there = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True, check=True)
    kernel = Kernel(
        function=lambda q, k, v, *, causal, sinks: q, head_dims=range(16, 200, 16), dtypes="fp16", device="cpu"
    )
    cases = cases_for(kernel, "gate")
    assert {case.d for case in cases} == set(range(16, 200, 16))
    assert there.stdout.split() == sorted(case.id for case in cases)
    assert len(set(map(triton_variant, cases))) < len(set(map(triton_variant, cases_for(kernel, "standard")))) / 2


@pytest.mark.parametrize(
    "names",
    [
        ("window-one-short", "window-zero-is-off"),
        ("window-swapped", "lse-plus-inf", "alibi-without-abs"),
        ("window-one-long-at-tile",),
        ("split-lse-layout",),
        ("odd-group-padded-in-decode",),
        ("dbias-nan-on-empty-rows",),
    ],
)
def test_it_catches_planted_faults(names):
    assert len({FAULTS[name].design for name in names}) == 1
    assert sorted(Trial(names, {}, profile="gate").run().caught) == sorted(names)
