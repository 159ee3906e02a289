"""Rotary embedding pairs each even column with the next. Otherwise it pairs the first half with the second."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.syntax import SWITCH

FEATURE = Feature(
    "interleaved", SWITCH, only_with="rotary", draw=lambda draw: bool(draw.fields["rotary"]) and draw.chance(50)
)
