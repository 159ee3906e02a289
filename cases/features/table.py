"""What the unused entries of a block table hold: the pages of other requests, or -1."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.syntax import choice

_FILLINGS = ("stale", "negative")

FEATURE = Feature(
    "table",
    choice("table", _FILLINGS),
    draw=lambda draw: draw.pick(*_FILLINGS) if draw.now_and_then("table", 15) else None,
    words={"table": "block table with other entries in its unused part"},
    optional=lambda case: case.table == "negative",
)
