"""One fault is one block, on what the judge really says of planted faults, and two faults are two."""

from dataclasses import replace

import pytest
from planted.fault import Fault, options
from planted.faults import FAULTS, FLASH, SERVING
from planted.harness import failures, run

from attn_conformance.reports.causes import causes_of
from attn_conformance.reports.joining import faults_of

FAULTS = FAULTS | {
    "top-left": Fault("top-left", "mask", None, FLASH, options(align="tl")),
    "top-left-serving": Fault("top-left-serving", "mask", None, SERVING, options(align="tl")),
}


def seen(name, *cases):
    found = [
        failures(run(FAULTS[name].kernel, f"{case},h=2,d={64 if 'row' in name else 128},dtype=bf16")) for case in cases
    ]
    assert all(found)
    return [replace(each, backend="mine") for verdicts in found for each in verdicts]


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("top-left", ["q=4,kv=6,causal=br", "q=34,kv=1,causal=br"]),
        ("top-left-serving", ["q=4,kv=6,causal=br", "q=34,kv=1,causal=br"]),
        ("lone-last-row-unwritten", ["q=65,kv=65"]),
        ("v-taken-as-contiguous", ["q=37,kv=37,causal=br,views=padded+padded+padded+padded"]),
        ("chunk-ignored-in-decode", ["q=1,kv=128,causal=br,chunk=64", "q=70+1,kv=90+130,chunk=32"]),
    ],
)
def test_one_fault_with_several_looks_is_one(name, cases):
    verdicts = seen(name, *cases)
    (fault,) = faults_of(verdicts)
    assert len(fault.parts) == len(causes_of(verdicts)) > 1
    assert fault.smallest.diagnosis not in ("nan", "unexplained")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("window-swapped", "q=8,kv=8,window=1:3"), ("empty-row-grad-is-nan", "q=12,kv=4,window=2:2")),
        (("lse-plus-inf", "q=5,kv=3,causal=br"), ("backward-skips-softcap-slope", "q=5,kv=3,causal=br,softcap=2")),
        (("lse-base-2", "q=9,kv=9,causal=br"), ("top-left", "q=4,kv=6,causal=br")),
        (("scores-16-bit", "q=20,kv=70,logits=100"), ("backward-top-left", "q=8,kv=3,causal=br")),
    ],
)
def test_two_faults_stay_two(first, second):
    assert len(faults_of(seen(*first) + seen(*second))) == 2
