"""A draft is the fields of a case while it is being moved, before they are checked against one another."""

from functools import cached_property
from typing import Any

from attn_conformance.cases import stretching
from attn_conformance.cases.case import Case
from attn_conformance.cases.fields import Fields

_CACHED = [name for name, member in vars(Case).items() if isinstance(member, cached_property)]


def draft_of(case: Fields, **changes: Any) -> Fields:
    """The fields alone, unchecked. Planning makes tens of thousands, and `dataclasses.replace` is ten times slower."""
    draft = object.__new__(Fields)
    own = vars(draft)
    own.update(vars(case))
    own.update(changes)
    if isinstance(case, Case):
        for name in _CACHED:
            own.pop(name, None)
    return draft


def cost(case: Fields) -> int:
    """In scores. An element of Q or K costs about half as much to judge."""
    return max(case.scores, stretching.cost(case) // 2)
