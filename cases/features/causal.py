"""Causal masking. An id spells it with its alignment, as `causal=br`."""

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.syntax import SWITCH


def _draw(draw: Draw) -> bool:
    if draw.sometimes("causal", 45):
        return True
    return not draw.take("noncausal") and draw.take("causal")  # some kernels are always causal


FEATURE = Feature(
    "causal",
    SWITCH,
    draw=_draw,
    words={"causal": "causal masking", "noncausal": "non-causal attention"},
    needs=lambda case: ["causal" if case.causal else "noncausal"],
    keywords=("causal",),
    arguments=lambda case: (case.causal,),
    positional=True,
    last_part_only=True,
    diagnoses=("causal-ignored", "causal-off-by-one"),
)
