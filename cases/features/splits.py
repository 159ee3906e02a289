"""How many splits of KV a kernel is forced to use."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.syntax import WHOLE, bounded

FEATURE = Feature(
    "splits",
    WHOLE,
    check=lambda case: bounded("splits", [case.splits], 1, 128),
    draw=lambda draw: draw.rarely("splits", 2, 3, 16, 64),
    words={"splits": "forced split count"},
    keywords=("splits",),
)
