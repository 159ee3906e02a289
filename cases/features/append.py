"""The call writes the newest keys and values to the cache, one for each query, and then attends to them too."""

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.syntax import SWITCH
from attn_conformance.cases.user_input import InputError


def _check(case: Fields) -> None:
    if min(case.held) < 0:
        raise InputError("append adds a key for each query, and kv counts those too, so it needs kv >= q")
    if "broadcast" in case.views[1:3]:
        raise InputError("append writes to K and V, so neither can be a broadcast view")


def _draw(draw: Draw) -> bool:
    if draw.fields["parts"] or 0 in draw.fields["kv"] or not draw.now_and_then("append", 40):
        return False
    draw.fields["kv"] = tuple(map(max, draw.fields["q"], draw.fields["kv"]))
    return True


FEATURE = Feature(
    "append",
    SWITCH,
    check=_check,
    not_with=("parts", "fp8", "latent"),
    draw=_draw,
    words={"append": "new keys to append"},
    forward_only=True,
    diagnoses=("cache-not-written", "cache-stray-write", "cache-unrotated"),
)
