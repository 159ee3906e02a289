"""What a case can ask for. Each optional field of a case has a module here; its meaning is in `conformance/features`.

Ids are read without torch, so the functions that make tensors import it themselves.
"""

from dataclasses import MISSING, fields
from importlib import import_module

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields

ALL: tuple[Feature, ...] = tuple(
    import_module(f"{__name__}.{field.name}").FEATURE for field in fields(Fields) if field.default is not MISSING
)
BY_KEYWORD = {keyword: feature for feature in ALL for keyword in feature.keywords}
AXES = {keyword: axes for feature in ALL for keyword, axes in feature.axes.items()}
