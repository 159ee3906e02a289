"""The fp8 tensors are in e5m2, which has more range and one bit less than e4m3."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.syntax import SWITCH

FEATURE = Feature(
    "e5m2",
    SWITCH,
    only_with="fp8",
    draw=lambda draw: draw.now_and_then("e5m2", 30),
    words={"e5m2": "e5m2"},
    option="e5m2",
)
