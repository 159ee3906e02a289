"""Dropout on the probabilities, from torch's generator."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.syntax import NUMBER
from attn_conformance.cases.user_input import InputError

# Recovering what was kept takes a call for each dv keys, and a byte for each logit.
_MOST_CALLS = 64
_MOST_KEYS = 4096
_MOST_SCORES = 2**24


def no_dropout(dropout_p: float) -> None:
    return None


def _elements(case: Fields) -> int:
    return case.batch * case.heads * max(case.q) * max(case.kv)


def _check(case: Fields) -> None:
    if not 0 < (case.dropout or 0) <= 0.95:
        raise InputError("dropout takes a probability above 0, and at most 0.95; leave it out to turn it off")
    keys = min(_MOST_KEYS, _MOST_CALLS * case.dv)
    if max(case.kv) > keys or _elements(case) > _MOST_SCORES:
        raise InputError(f"dropout takes up to {keys:,} keys at this head dim, and {_MOST_SCORES:,} logits")
    if case.reuse == "graph":
        raise InputError("dropout cannot be combined with reuse=graph, because a graph cannot be seeded")


FEATURE = Feature(
    "dropout",
    NUMBER,
    check=_check,
    not_with=("parts", "fp8", "latent"),
    draw=lambda draw: draw.pick(0.25, 0.1, 0.5, 0.9) if draw.now_and_then("dropout", 25) else None,
    words={"dropout": "dropout"},
    keywords=("dropout_p",),
    off_defaults={"dropout_p": (0,)},
    elements=_elements,
    axes={"dropout_mask": "bhqk"},  # what the kernel kept, which the judge adds to the options
    neutral=no_dropout,
    random=True,
    diagnoses=(
        "dropout-ignored", "dropout-unscaled", "dropout-before-softmax", "lse-after-dropout",
        "dropout-rate", "dropout-repeats", "dropout-unseeded", "dropout-frozen",
    ),
)  # fmt: skip
