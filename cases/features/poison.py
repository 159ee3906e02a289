"""What fills unowned storage, and every second request. The `isolation` clause reads it."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.syntax import choice

_POISONS = ("nan", "inf", "huge", "queries")  # the last is NaN, in the other requests' Q and dO too

FEATURE = Feature(
    "poison",
    choice("poison", _POISONS),
    draw=lambda draw: draw.pick(*_POISONS) if draw.chance(15) and len(draw.fields["q"]) > 1 else None,
)
