"""What each keyword of a kernel means. How a case asks for it is in `cases/features`, in a module of the same name."""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from attn_conformance.cases import features as asked
from attn_conformance.features.meaning import Meaning

# In the order of a case's fields, which is the order in which they change the logits.
MEANINGS: dict[str, type[Meaning]] = {
    feature.keywords[0]: import_module(name).MEANING
    for feature in asked.ALL
    if find_spec(name := f"{__name__}.{feature.key}")
}
_KEYWORDS = {first: {*asked.BY_KEYWORD[first].keywords} for first in MEANINGS}


def in_use(options: Mapping[str, Any]) -> list[Meaning]:
    given = {keyword for keyword, value in options.items() if value is not None and value is not False}
    return [kind(options.get(first), options) for first, kind in MEANINGS.items() if given & _KEYWORDS[first]]
