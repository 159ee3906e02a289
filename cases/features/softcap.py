"""A soft cap on the logits."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.syntax import NUMBER, finite
from attn_conformance.cases.user_input import InputError


def _check(case: Fields) -> None:
    finite("softcap", case.softcap, 1e6)
    if (case.softcap or 0) <= 0:
        raise InputError("softcap must be positive; leave it out to turn it off")


FEATURE = Feature(
    "softcap",
    NUMBER,
    check=_check,
    draw=lambda draw: draw.rarely("softcap", 2.0, 0.5, 50.0, compiled=True),
    words={"softcap": "softcap"},
    keywords=("softcap",),
    other_names=("logits_soft_cap", "logit_cap"),
    diagnoses=("softcap-ignored", "softcap-after-mask"),
)
