"""An explicit boolean mask."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.patterns import PATTERNS, check_size, pattern
from attn_conformance.cases.syntax import choice

FEATURE = Feature(
    "mask",
    choice("mask", PATTERNS),
    check=check_size,
    draw=lambda draw: draw.rarely("mask", *PATTERNS),
    words={"mask": "boolean mask"},
    keywords=("mask",),
    other_names=("attn_mask", "attention_mask"),
    tensors=lambda case: [pattern("mask", str(case.mask), case, case.stream(5))],
    diagnoses=("mask-ignored",),
)
