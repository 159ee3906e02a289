"""The fp8 tensors have a scale for each KV head, in place of one for the tensor."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.syntax import SWITCH
from attn_conformance.cases.user_input import InputError


def _check(case: Fields) -> None:
    if "broadcast" in case.views:
        raise InputError("head_scales makes the heads differ, so it cannot be combined with a broadcast view")


FEATURE = Feature(
    "head_scales",
    SWITCH,
    check=_check,
    only_with="fp8",
    draw=lambda draw: draw.now_and_then("head_scales", 40),
    words={"head_scales": "fp8 scale for each head"},
    option="head_scales",
)
