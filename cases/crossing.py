"""Crosses a kernel's extensions with the cases that it is asked without them.

To ask every case again for each extension would take too long. So an extension gets each case that makes two traits
meet for the first time, such as a window and a ragged batch. A kernel that compiles gets those on a few variants.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from attn_conformance.cases import aims
from attn_conformance.cases.case import Case
from attn_conformance.cases.drafts import cost
from attn_conformance.cases.tailoring import Fitted, Tailored, Wanted
from attn_conformance.cases.user_input import InputError

_MOST_COST = 2**22  # in scores, unless every case costs more
_FEW_VARIANTS = 3  # for each extension, in `smoke` and in `gate`
_MANY_VARIANTS = 24
# An extension draws its arguments anew for each case, so cases that are alike still try other edges.
_ONE_IN = 16
_LEAST_OF_A_VARIANT = 24


class Crossing(NamedTuple):
    takes: Callable[[Case], bool]
    variant: Callable[[Case], Hashable] | None  # for a kernel that compiles
    few_variants: bool
    replaces: bool  # the kernel cannot run without an extension


def with_extension(case: Case, name: str) -> Case | None:
    try:
        return case.but(extension=name)
    except InputError:
        return None


def cross(
    tiers: Sequence[Sequence[Wanted]], tailored: Tailored, names: Sequence[str], crossing: Crossing
) -> dict[str, list[Case]]:
    """Adds the extensions' cases to `tailored`, and gives them by name."""
    asked = _asked(tiers, tailored)
    if crossing.replaces:
        tailored.replaced |= {each.origin for each in asked} - tailored.declined.keys()
        tailored.fitted = []
    families = [family for tier in tiers for _, family in tier]
    traits = {each.case: _traits(each.case, families[each.origin]) for each in asked}
    crossed = {}
    for name in names if asked else ():
        chooser = _Chooser(name, crossing, traits)
        chosen = list(chooser.every(asked) if crossing.replaces else chooser.some(asked))
        tailored.fitted += chosen
        crossed[name] = [each.case for each in chosen]
    return crossed


def _asked(tiers: Sequence[Sequence[Wanted]], tailored: Tailored) -> list[Fitted]:
    """Tier by tier, in an order that mixes the families and is the same everywhere."""
    wanted = [(case, number) for number, tier in enumerate(tiers) for case, _ in tier]
    left_out = tailored.declined.keys() | tailored.replaced
    as_they_stand = [Fitted(place, case, tier) for place, (case, tier) in enumerate(wanted) if place not in left_out]
    return sorted([*as_they_stand, *tailored.fitted], key=lambda each: (each.tier, _number(each.case), each.origin))


def _number(case: Case) -> int:
    return zlib.crc32(case.id.encode())


class _Traits(NamedTuple):
    options: frozenset[str]
    pairs: frozenset[Hashable]


def _traits(case: Case, family: str) -> _Traits:
    options = {feature.key for feature in case.in_use} - {"seed", "align"}
    options |= case.features & {"noncausal", "lookahead", "gqa"} | {case.dtype}
    tiles = (max(case.kv) - 1) // 64
    shape = {aims.phase(case), f"{min(tiles, 16).bit_length()} bits of tiles", *(case.features & {"ragged", "batch"})}
    if aims.empty_rows(case):
        shape.add("empty rows")
    pairs = {*combinations(sorted(options | shape), 2), (family, aims.phase(case))}
    return _Traits(frozenset(options), frozenset(pairs))


class _Chooser:
    def __init__(self, name: str, crossing: Crossing, traits: dict[Case, _Traits]) -> None:
        self.name = name
        self.crossing = crossing
        self.traits = traits
        self._tried: dict[Case, Case | None] = {}
        self._options: set[str] = set()
        self._pairs: set[Hashable] = set()
        self._variants: set[Hashable] = set()

    def _crossed(self, plain: Case) -> Case | None:
        if plain not in self._tried:
            case = with_extension(plain, self.name)
            self._tried[plain] = case if case and self.crossing.takes(case) else None
        return self._tried[plain]

    def every(self, asked: list[Fitted]) -> Iterator[Fitted]:
        for each in asked:
            if case := self._crossed(each.case):
                yield each._replace(case=case)

    def some(self, asked: list[Fitted]) -> Iterator[Fitted]:
        """The first tier is chosen alone, so that what `smoke` asks is part of what `standard` does."""
        most_cost = max(_MOST_COST, 4 * min(cost(each.case) for each in asked))
        cheap = [each for each in asked if cost(each.case) <= most_cost]
        if self.crossing.few_variants:
            yield from self._of_tier(cheap, _FEW_VARIANTS)
            return
        yield from self._of_tier([each for each in cheap if each.tier == 0], _FEW_VARIANTS)
        yield from self._of_tier([each for each in cheap if each.tier > 0], _MANY_VARIANTS)

    def _of_tier(self, asked: list[Fitted], most_variants: int) -> Iterator[Fitted]:
        variant = self.crossing.variant
        if variant is None:
            yield from self._telling(asked)
            return
        groups: dict[Hashable, list[Fitted]] = defaultdict(list)
        for each in asked:
            groups[variant(each.case)].append(each)
        for key in [key for key in groups if key in self._variants]:
            yield from self._telling(groups.pop(key))
        options = {key: {*self.traits[group[0].case].options} for key, group in groups.items()}
        sizes = {key: len({each.case for each in group}) for key, group in groups.items()}
        while groups and len(self._variants) < most_variants:
            key = max(groups, key=lambda key: self._promise(options[key], sizes[key]))
            chosen = list(self._telling(groups.pop(key)))
            if chosen:
                self._variants.add(key)
            yield from chosen

    def _promise(self, options: set[str], cases: int) -> tuple[float, int]:
        """First the variant with the most cases. Then those with options that are new, and enough cases to try them."""
        news = len(options - self._options) if self._variants else 0
        return math.sqrt(news) * min(cases, _LEAST_OF_A_VARIANT), cases

    def _telling(self, asked: list[Fitted]) -> Iterator[Fitted]:
        count = 0
        for each in asked:
            traits = self.traits[each.case]
            is_news = not traits.pairs <= self._pairs
            is_wanted = is_news or count < _LEAST_OF_A_VARIANT or _number(each.case) % _ONE_IN == 0
            if is_wanted and each.case not in self._tried and (case := self._crossed(each.case)):
                count += 1
                self._options |= traits.options
                self._pairs |= traits.pairs
                yield each._replace(case=case)
