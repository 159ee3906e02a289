"""A narrow kernel is judged as hard as a general one. `benchmarks/narrow_faults.py` does this for every fault."""

import pytest
from planted.narrow import Trial

TUTORIAL = {"dtypes": ("fp16",), "head_dims": (64,), "length_multiple": 128, "self_attention": True}
SERVING = {"head_dims": (96,), "heads": ((8, 1),), "always_causal": True, "max_length": 512}


@pytest.mark.parametrize(
    ("names", "domain"),
    [
        (("window-one-long-at-tile",), TUTORIAL),
        (("window-ignored-in-decode", "no-keys-unwritten"), SERVING),
        (("queries-past-4096-unwritten",), {"dtypes": ("bf16",), "head_dims": (128,), "heads": ((4, 4),)}),
        (("split-ignores-window",), {"length_multiple": 16, "self_attention": True}),
    ],
)
def test_standard_catches_faults_in_a_narrow_domain(names, domain):
    assert sorted(Trial(names, domain).run().caught) == sorted(names)
