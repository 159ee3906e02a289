"""What a case can ask for. Each optional field has a `Feature` here; its meaning is in `conformance/features`.

Ids are read without torch, so the functions that make tensors import it themselves.
"""

import pkgutil
from dataclasses import MISSING, fields
from importlib import import_module
from itertools import compress
from operator import attrgetter, ne

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields


def _declared() -> dict[str, Feature]:
    """By key, from every module of this package."""
    found = {}
    for module in pkgutil.iter_modules(__path__):
        for value in vars(import_module(f"{__name__}.{module.name}")).values():
            if isinstance(value, Feature):
                found[value.key] = value
    return found


BY_KEY = _declared()
# In the order of the fields, which is that of an id.
ALL = tuple(BY_KEY[field.name] for field in fields(Fields) if field.default is not MISSING)
# Those with a tensor that grows with the lengths.
WITH_ELEMENTS = tuple(feature for feature in ALL if feature.elements is not Feature.elements)
BY_KEYWORD = {keyword: feature for feature in ALL for keyword in feature.keywords}
AXES = {keyword: axes for feature in ALL for keyword, axes in feature.axes.items()}

_values = attrgetter(*(feature.key for feature in ALL))
_DEFAULTS = tuple(feature.default for feature in ALL)


def in_use(case: Fields) -> tuple[Feature, ...]:
    """Several times faster than asking each feature, and planning does this for every case that it makes."""
    return tuple(compress(ALL, map(ne, _values(case), _DEFAULTS)))
