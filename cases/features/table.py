"""What a block table holds: in its unused entries the pages of other requests or -1, or pages far into a large pool."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.syntax import choice
from attn_conformance.cases.user_input import InputError

_FILLINGS = ("stale", "negative")


def _check(case: Fields) -> None:
    if case.table == "far" and (case.fp8 or case.kv_format or case.views[1:3] != ("plain", "plain")):
        raise InputError(
            "table=far takes plain K and V, since fp8, a stored format or a view would copy its whole pool"
        )


FEATURE = Feature(
    "table",
    choice("table", (*_FILLINGS, "far")),
    check=_check,
    draw=lambda draw: draw.pick(*_FILLINGS) if draw.now_and_then("table", 15) else None,
    words={"table": "block table with other entries in its unused part"},
    optional=lambda case: case.table == "negative",
)
