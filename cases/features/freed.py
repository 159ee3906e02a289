"""The pages that lie wholly left of every query's window have been freed, so they may hold anything."""

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.syntax import SWITCH
from attn_conformance.cases.user_input import InputError


def freed_keys(case: Fields, page: int) -> tuple[int, ...]:
    """How many first keys of each sequence lie in such pages. The paged layout reads it."""
    assert case.window and case.window[0] is not None
    counts = []
    for queries, keys in zip(case.q, case.kv, strict=True):
        first_query = keys - queries if case.align == "br" else 0
        first_seen = max(0, first_query - case.window[0])
        counts.append(first_seen // page * page)
    return tuple(counts)


def _check(case: Fields) -> None:
    if not case.window or case.window[0] is None:
        raise InputError("freed needs a window with a left side")


FEATURE = Feature(
    "freed",
    SWITCH,
    check=_check,
    not_with=("append", "shared"),
    draw=lambda draw: bool(draw.fields["window"]) and draw.now_and_then("freed", 40),
    words={"freed": "freed pages left of a window"},
    option="freed_pages",
    forward_only=True,
)
