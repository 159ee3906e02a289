"""An explicit boolean mask."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.patterns import PATTERNS, elements, pattern
from attn_conformance.cases.syntax import choice

FEATURE = Feature(
    "mask",
    choice("mask", PATTERNS),
    draw=lambda draw: draw.rarely("mask", *PATTERNS),
    words={"mask": "boolean mask"},
    keywords=("mask",),
    other_names=("attn_mask", "attention_mask"),
    tensors=lambda case: pattern("mask", str(case.mask), case, case.stream(5)),
    elements=lambda case: elements(case.mask, case),
    axes={"mask": "bhqk"},
    diagnoses=("mask-ignored", "mask-as-causal", "mask-by-tiles"),
)
