"""What each keyword of a kernel means. How a case asks for it is in `cases/features`, in a module of the same name."""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from attn_conformance.cases import features as asked
from attn_conformance.features.meaning import Meaning


def _meanings() -> dict[str, type[Meaning]]:
    """By each feature's first keyword, in the order of a case's fields. That is the order of changes to the logits."""
    meanings = {}
    for feature in asked.ALL:
        module = f"{__name__}.{feature.key}"
        if feature.keywords and find_spec(module):
            meanings[feature.keywords[0]] = import_module(module).MEANING
    return meanings


MEANINGS = _meanings()
_KEYWORDS = {first: set(asked.BY_KEYWORD[first].keywords) for first in MEANINGS}


def in_use(options: Mapping[str, Any]) -> list[Meaning]:
    given = {keyword for keyword, value in options.items() if value is not None and value is not False}
    if "also_visible" in given:  # an extension's, which no kernel takes
        given.add("mask_mod")
    return [kind(options.get(first), options) for first, kind in MEANINGS.items() if given & _KEYWORDS[first]]
