"""Selectors: short descriptions of a set of cases, such as `causal=br,q>kv,!window`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from attn_conformance.cases import features, ids
from attn_conformance.cases.capabilities import FEATURES
from attn_conformance.cases.case import Case
from attn_conformance.cases.features.views import ODD_VIEWS
from attn_conformance.cases.syntax import spell, spell_runs
from attn_conformance.cases.user_input import one_of


def _most_queries_in_a_chunk(case: Case) -> int:
    """Of one sequence, whose queries are its last tokens. Without chunks, a sequence is one chunk."""
    if not case.chunk:
        return max(case.q)
    most = 0
    for queries, keys in zip(case.q, case.kv, strict=True):
        in_the_first = min(queries, (queries - keys) % case.chunk)
        in_the_second = min(queries - in_the_first, case.chunk)
        most = max(most, in_the_first, in_the_second)
    return most


_SHAPES: dict[str, Callable[[Case], bool]] = {
    "q>kv": lambda case: any(q > kv for q, kv in zip(case.q, case.kv, strict=True)),
    "q>=64": lambda case: max(case.q) >= 64,
    "q>128": lambda case: max(case.q) > 128,
    "q>kv>=64": lambda case: any(q > kv >= 64 for q, kv in zip(case.q, case.kv, strict=True)),
    "q/chunk<=8": lambda case: _most_queries_in_a_chunk(case) <= 8,
    "q<kv": lambda case: any(q < kv for q, kv in zip(case.q, case.kv, strict=True)),
    "q*group>=1024": lambda case: max(case.q) * case.heads >= 1024 * case.kv_heads,
    "tiles*group>=24": lambda case: -(-max(case.q) // 32) * case.heads >= 24 * case.kv_heads,
    "kv_heads*d<32": lambda case: case.kv_heads * case.d < 32,
    "heads*d>8192": lambda case: case.heads * case.d > 8192,
    "group>16": lambda case: case.heads > 16 * case.kv_heads,
    "odd-group": lambda case: (case.heads // case.kv_heads).bit_count() > 1,
    "kv%128=64": lambda case: any(kv % 128 == 64 for kv in case.kv),
    "kv%8>0": lambda case: any(kv % 8 for kv in case.kv),
    "d<dv<=64": lambda case: case.d < case.dv <= 64,
    "no-keys": lambda case: 0 in case.kv or 0 in (case.parts or ()),
    "no-queries": lambda case: 0 in case.q,
    "decode": lambda case: max(case.q) == 1,
    "scale<=0": lambda case: case.softmax_scale <= 0,
    "logits<-88": lambda case: (case.logits or 0) < -88,  # where exp(-logit) overflows float32
    "extreme": lambda case: abs(case.logits or 0) >= 1e4 or case.bias == "low",
    **{view: (lambda case, view=view: view in case.views) for view in ODD_VIEWS},
    "far": lambda case: case.reaches_far,
}

_LENGTHS = ("q", "kv")
_SPELT_AT_DEFAULT = ("values", "align", "seed")
_OFF = {feature.key: feature.default for feature in features.ALL if feature.key not in _SPELT_AT_DEFAULT}


def _lengths_term(key: str, lengths: tuple[int, ...]) -> str:
    """One spelling for each list, whichever way an id or a selector has it."""
    return f"{key}={spell(lengths) if len(lengths) <= ids.LISTED else spell_runs(lengths)}"


@lru_cache(maxsize=4096)
def terms(case: Case) -> frozenset[str]:
    """Every selector term that is true of `case`."""
    spelt = [term for term in case.id.split(",") if term.partition("=")[0] not in _LENGTHS]
    defaults = {f"{key}={getattr(case, key)}" for key in (*_SPELT_AT_DEFAULT, "dv")} | {f"b={case.batch}"}
    # Lengths match in full, or as the shortest list that repeats to them.
    for key, lengths in zip(_LENGTHS, (case.q, case.kv), strict=True):
        spelt += [_lengths_term(key, each) for each in (lengths, ids.period(lengths))]
    shapes = {name for name, holds in _SHAPES.items() if holds(case)}
    keys = {term.partition("=")[0] for term in spelt}
    return case.features.union(spelt, defaults, shapes, keys)


def _canonical(word: str) -> tuple[str, bool]:
    """The term that a selector's word stands for, and whether it must hold."""
    term = word.removeprefix("!")
    holds = not word.startswith("!")
    name, equals, text = term.partition("=")
    if term in _SHAPES or not equals:
        return one_of("selector term", term, {**_SHAPES, **FEATURES, **ids.KEYS}), holds
    key = one_of("key", name, ids.KEYS)
    value = ids.KEYS[key].value(key, text)
    if key in _LENGTHS:
        return _lengths_term(key, value), holds
    if key in _OFF and value == _OFF[key]:  # an id leaves out what is off
        return key, not holds
    return f"{key}={ids.KEYS[key].spell(value)}", holds


@dataclass(frozen=True)
class Selector:
    required: frozenset[str]
    excluded: frozenset[str]

    @classmethod
    def parse(cls, text: str) -> "Selector":
        required = set()
        excluded = set()
        for word in "".join(text.lower().split()).split(","):
            if word in ("", "*"):
                continue
            term, holds = _canonical(word)
            if holds:
                required.add(term)
            else:
                excluded.add(term)
        return cls(frozenset(required), frozenset(excluded))

    def matches(self, case: Case) -> bool:
        true = terms(case)
        return self.required <= true and self.excluded.isdisjoint(true)
