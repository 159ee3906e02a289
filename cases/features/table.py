"""What a block table holds: in its unused entries the pages of other requests or -1, or pages far into a large pool."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.syntax import choice

_FILLINGS = ("stale", "negative")

FEATURE = Feature(
    "table",
    choice("table", (*_FILLINGS, "far")),
    draw=lambda draw: draw.pick(*_FILLINGS) if draw.now_and_then("table", 15) else None,
    words={"table": "block table with other entries in its unused part"},
    optional=lambda case: case.table == "negative",
)
