"""Selectors: short descriptions of a set of cases, such as `causal=br,q>kv,!window`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from attn_conformance.cases import ids
from attn_conformance.cases.capabilities import FEATURES
from attn_conformance.cases.case import Case
from attn_conformance.cases.features.views import ODD_VIEWS
from attn_conformance.cases.words import one_of

_SHAPES: dict[str, Callable[[Case], bool]] = {
    "q>kv": lambda case: any(q > kv for q, kv in zip(case.q, case.kv, strict=True)),
    "q>128": lambda case: max(case.q) > 128,
    "q>kv>=64": lambda case: any(q > kv >= 64 for q, kv in zip(case.q, case.kv, strict=True)),
    "q<kv": lambda case: any(q < kv for q, kv in zip(case.q, case.kv, strict=True)),
    "no-keys": lambda case: 0 in case.kv or 0 in (case.parts or ()),
    "no-queries": lambda case: 0 in case.q,
    "decode": lambda case: max(case.q) == 1,
    "scale<=0": lambda case: case.softmax_scale <= 0,
    "extreme": lambda case: abs(case.logits or 0) >= 1e4 or case.bias == "low",
    **{view: (lambda case, view=view: view in case.views) for view in (*ODD_VIEWS, "far")},
}


@lru_cache(maxsize=4096)
def terms(case: Case) -> frozenset[str]:
    """Every selector term that is true of `case`."""
    spelt = case.id.split(",")
    defaults = {f"values={case.values}", f"align={case.align}", f"dv={case.dv}", f"b={case.batch}", f"seed={case.seed}"}
    shapes = {name for name, holds in _SHAPES.items() if holds(case)}
    return case.features.union(spelt, defaults, shapes, (term.partition("=")[0] for term in spelt))


def _canonical(term: str) -> str:
    if term in _SHAPES:
        return term
    word, equals, text = term.partition("=")
    if not equals:
        return one_of("selector term", word, {**_SHAPES, **FEATURES, **ids.KEYS})
    key = one_of("key", word, ids.KEYS)
    value = ids.KEYS[key].value(key, text)
    return f"{key}={text if value is None else ids.KEYS[key].spell(value)}"


@dataclass(frozen=True)
class Selector:
    required: frozenset[str]
    excluded: frozenset[str]

    @classmethod
    def parse(cls, text: str) -> "Selector":
        words = [word for word in "".join(text.lower().split()).split(",") if word not in ("", "*")]
        return cls(
            frozenset(_canonical(word) for word in words if not word.startswith("!")),
            frozenset(_canonical(word[1:]) for word in words if word.startswith("!")),
        )

    def matches(self, case: Case) -> bool:
        true = terms(case)
        return self.required <= true and self.excluded.isdisjoint(true)
