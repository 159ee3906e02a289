"""A draft is the fields of a case while it is being moved, before they are checked against one another."""

from typing import Any

from attn_conformance.cases import stretching
from attn_conformance.cases.case import Case
from attn_conformance.cases.fields import Fields


def draft_of(case: Fields, **changes: Any) -> Fields:
    """The fields alone, unchecked. Planning makes tens of thousands, and `dataclasses.replace` is ten times slower."""
    given = vars(case)
    draft = object.__new__(Fields)
    if isinstance(case, Case):  # which also holds what it has cached
        given = {name: given[name] for name in Fields.__dataclass_fields__}
    vars(draft).update(given, **changes)
    return draft


def cost(case: Fields) -> int:
    """In scores. An element of Q or K costs about half as much to judge."""
    return max(case.scores, stretching.cost(case) // 2)
