"""Where the diagonal lies: it ends bottom-right, or starts top-left."""

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.syntax import choice

ALIGNMENTS = ("br", "tl")


def _draw(draw: Draw) -> str | None:
    allowed = [align for align in ALIGNMENTS if draw.allows(align)]
    if not allowed or draw.chance(15):
        draw.fields["kv"] = draw.fields["q"]
    if not allowed:
        return None
    align = draw.pick(*allowed)
    draw.take(align)
    return align


FEATURE = Feature(
    "align",
    choice("align", ALIGNMENTS),
    draw=_draw,
    words={"br": "bottom-right alignment", "tl": "top-left alignment"},
    needs=lambda case: (),  # that depends on the other features, so `Case.features` decides it
    keywords=("align",),
    arguments=lambda case: (case.align,),
    diagnoses=("causal-alignment",),
)
