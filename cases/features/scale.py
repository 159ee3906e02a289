"""A softmax scale other than 1 / sqrt(d)."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.syntax import NUMBER, finite

FEATURE = Feature(
    "scale",
    NUMBER,
    check=lambda case: finite("scale", case.scale, 1e4),
    draw=lambda draw: draw.rarely("scale", 0.25, 1.0, 0.02, -0.25, 0.0, compiled=True),
    words={"scale": "scale"},
    keywords=("scale",),
    other_names=("softmax_scale", "sm_scale", "scaling"),
    arguments=lambda case: (case.softmax_scale,),
    diagnoses=("scale-ignored",),
)
