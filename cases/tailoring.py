"""Fits a whole selection of cases to one kernel: which it takes, which stand in for the others, and which aims go."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

from attn_conformance.cases import aims, families, features
from attn_conformance.cases.aims import Aim
from attn_conformance.cases.capabilities import Capabilities
from attn_conformance.cases.case import Case
from attn_conformance.cases.drafts import cost, draft_of
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.fitting import Fitter, WhyNot
from attn_conformance.cases.moves import Lost, finished, head_pairs, moved

FOR_GPUS = "this family is sized for GPUs; a CPU runs a case of it that --case names"
TOO_MANY_VARIANTS = "would compile another variant for it"
# A kernel should get a case for every so many of the selection. With fewer, it also gets variations on those it has.
_FLOOR_ONE_IN = 12
_LEAST_FLOOR = 48
_CHEAP = 2**18  # in scores
# A kernel that takes that many as they stand compiles one more variant, for fitted cases, for every so many of those.
_VARIANTS_ONE_IN = 10

# The options that make two cases ask different things. The others are in the shape, or change only the noise.
_options = attrgetter(*(each.key for each in features.ALL if each.key not in ("align", "parts", "seed")))


class Wanted(NamedTuple):
    """A case of the selection."""

    case: Case
    family: str


class Fitted(NamedTuple):
    origin: int  # the place in the selection of the case that it stands for
    case: Case
    tier: int  # the first that has it


@dataclass
class Tailored:
    """Each case of the selection is known by its place, counted through all tiers."""

    declined: dict[int, str] = field(default_factory=dict)  # why the kernel does not take the case as it stands
    lost: dict[int, str] = field(default_factory=dict)  # why no case asks its aim
    fitted: list[Fitted] = field(default_factory=list)
    replaced: set[int] = field(default_factory=set)  # the kernel takes these, and is given a fitted case in their place


@dataclass(frozen=True, kw_only=True)
class Target:
    """What a selection is fitted to."""

    domain: Capabilities  # it may be narrower than `why_not`, where it was learnt
    why_not: WhyNot  # says which cases the kernel is not given
    on_gpu: bool = False
    in_doubt: bool = False  # it may still decline in the call, so a case outside the domain is both given and fitted
    variant: Callable[[Case], Hashable] | None = None  # for a kernel that compiles on demand
    most_variants: int | None = None  # that `gate` aims for, where each is slow to compile
    lists_count: bool = False  # each size that the domain lists must be judged
    cost: int = 0  # what a fitted case may cost, if that is more than its aim allows


def tailor(tiers: Sequence[Sequence[Wanted]], target: Target) -> Tailored:
    """The tiers are fitted in turn, so what a kernel gets from `smoke` is part of what it gets from `standard`."""
    maker = _Tailor(target)
    for cases in tiers:
        maker.add_tier(cases)
    return maker.made


class _Likeness(Enum):
    """How alike two cases with one aim must be for either to stand for both. The fewer cases, the closer."""

    CLOSE = auto()  # for a kernel that has few cases yet
    ANY_DTYPE = auto()
    ANY_OPTIONS = auto()  # for a costly case


class _Tailor:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.domain = target.domain
        self.why_not = target.why_not
        self.made = Tailored()
        self._fitter = Fitter(self.domain, self.why_not)
        self._wanted: list[Wanted] = []
        self._tier = 0
        self._asked: dict[Case, int] = {}  # each with its tier
        self._alike: dict[Hashable, list[Case]] = defaultdict(list)
        self._spare: list[tuple[int, Fields]] = []  # drafts whose aim another case asks
        self._variants: set[Hashable] = set()
        self._most_variants = math.inf
        fewest_heads = min(head_pairs(self.domain) or [(2, 2)])[0]
        self._cheap = max(_CHEAP, 8 * fewest_heads * self.domain.length_multiple**2)

    @property
    def _floor(self) -> int:
        count = len(self._wanted)
        return max(count // _FLOOR_ONE_IN, min(count // 4, _LEAST_FLOOR))

    def add_tier(self, cases: Sequence[Wanted]) -> None:
        first = len(self._wanted)
        self._wanted += cases
        # Those that the kernel takes come first, so that nothing is fitted which one of them asks already.
        misfits = [place for place in range(first, len(self._wanted)) if not self._take(place)]
        # The first tier is small, and is the one that must reach all that the kernel declares.
        if self._tier > 0 and len(self._asked) >= self._floor:
            self._most_variants = len(self._variants) + len(self._variants) // _VARIANTS_ONE_IN + 1
        for place in misfits:
            try:
                self._fit(place)
            except Lost as lost:
                self.made.lost[place] = str(lost)
        if not any(families.aim_of(family).exact for _, family in cases):
            self._cover_declarations()
            self._top_up()
        self._tier += 1

    def _take(self, place: int) -> bool:
        case, family = self._wanted[place]
        reason = self.why_not(case)
        if reason is None and self._too_slow(family):
            reason = FOR_GPUS
        if reason is not None:
            self.made.declined[place] = reason
            return False
        if self.target.in_doubt and self.domain.why_not(case):
            return False
        self._ask(case)
        return True

    def _too_slow(self, family: str) -> bool:
        return family in families.FOR_GPUS and not self.target.on_gpu

    def _ask(self, case: Case) -> None:
        if case in self._asked:
            return
        self._asked[case] = self._tier
        for key in self._keys(case).values():
            self._alike[key].append(case)
        if self.target.variant:
            self._variants.add(self.target.variant(case))

    def _stand_in(self, place: int, case: Case) -> None:
        self._ask(case)
        self.made.fitted.append(Fitted(place, case, self._asked[case]))

    def _fit(self, place: int) -> None:
        origin, family = self._wanted[place]
        if self._too_slow(family):
            raise Lost(FOR_GPUS)
        aim = families.aim_of(family)
        if aim.cost < self.target.cost:
            aim = replace(aim, cost=self.target.cost)
        draft = moved(origin, aim, self.domain)
        if twin := self._twin(draft, aim):
            self._stand_in(place, twin)
            self._spare.append((place, draft))
            return
        case = self._fitter.settle(origin, aim, draft)
        case = self._twin(case, aim) or case  # a narrower domain may have moved it further
        variant = self.target.variant
        if variant and len(self._variants) >= self._most_variants and variant(case) not in self._variants:
            raise Lost(TOO_MANY_VARIANTS)
        self._stand_in(place, case)

    def _keys(self, case: Fields) -> dict[_Likeness, Hashable]:
        """Equal for cases that take the same paths through most kernels. An aim tells them further apart."""
        tiles_of_keys = max(0, (max(case.kv) - 1) // 128).bit_length()
        shape = (aims.phase(case), tiles_of_keys, aims.batched(case), aims.grouped(case))
        details = (case.ragged, aims.own_value_dim(case), len(case.parts or ()), _options(case))
        # A kernel that lists its head dims is most likely compiled for each, in each dtype.
        listed = (case.dtype, case.d) if self.domain.head_dims else None
        return {
            _Likeness.CLOSE: (shape, details, listed, case.dtype),
            _Likeness.ANY_DTYPE: (shape, details, listed),
            _Likeness.ANY_OPTIONS: (shape, bool(case.window), case.fp8, case.kv_format),
        }

    def _twin(self, draft: Fields, aim: Aim) -> Case | None:
        """A case that is asked already, and has the draft's aim."""
        if aim.exact or len(self._asked) < self._floor:
            likeness = _Likeness.CLOSE
        elif self._tier == 0 or cost(draft) <= self._cheap:
            likeness = _Likeness.ANY_DTYPE
        else:
            likeness = _Likeness.ANY_OPTIONS
        alike = self._alike.get(self._keys(draft)[likeness])
        if not alike:
            return None
        facts = aim.facts(draft)
        return next((case for case in alike if aim.facts(case) == facts), None)

    def _cover_declarations(self) -> None:
        """Asks each size that the kernel lists, though no case of the selection is near it."""
        for narrowed in self._unasked_sizes():
            fitter = Fitter(narrowed, self.why_not)
            for place, plain in self._plain_cases():
                with suppress(Lost):
                    self._stand_in(place, fitter.settle(plain, aims.ANYTHING, moved(plain, aims.ANYTHING, narrowed)))

    def _unasked_sizes(self) -> Iterator[Capabilities]:
        domain = self.domain
        paired = domain.latent or ("dv", None) in domain.always
        for dtype in domain.dtypes:
            of_dtype = replace(domain, dtypes=(dtype,))
            asked = {case.d for case in self._asked if case.dtype == dtype}
            if not asked:
                yield of_dtype
            for width in domain.head_dims or ():
                if width not in asked and not paired:
                    yield replace(of_dtype, head_dims=(width,))
        asked_heads = {(case.heads, case.kv_heads) for case in self._asked}
        for pair in domain.heads or ():
            if pair not in asked_heads:
                yield replace(domain, heads=(pair,))
        asked_formats = {case.kv_format for case in self._asked}
        for name in domain.kv_formats:
            if name not in asked_formats:
                yield replace(domain, kv_formats=(name,))
        asked_pages = {case.page for case in self._asked}
        for page in domain.page_sizes or ():
            if page not in asked_pages:
                yield replace(domain, page_sizes=(page,), always=(*domain.always, ("page", page)))

    def _plain_cases(self) -> Iterator[tuple[int, Case]]:
        """They are reported under the first case of the family `ordinary`."""
        for place, (_, family) in enumerate(self._wanted):
            if family == "ordinary":
                yield from ((place, Case.parse(text)) for text in families.PLAIN)
                return

    def _top_up(self) -> None:
        """A narrow domain sends many aims to one case. They are spread over batches, lengths and seeds."""
        # In an order that mixes the families, and is the same everywhere.
        self._spare.sort(key=lambda spare: self._number(spare[0]), reverse=True)
        while self._spare and len(self._asked) < self._floor:
            place, draft = self._spare.pop()
            aim = families.aim_of(self._wanted[place].family)
            for varied in self._variations(draft, self._number(place)):
                if cost(varied) > self._cheap or not aim.kept(draft, varied):
                    continue
                with suppress(Lost):
                    case = finished(varied)
                    if case not in self._asked and self._fitter.why_not(case) is None:
                        self._stand_in(place, case)
                        break

    def _number(self, place: int) -> int:
        return zlib.crc32(self._wanted[place].case.id.encode())

    def _variations(self, draft: Fields, number: int) -> Iterator[Fields]:
        yield draft
        seed = 1 + number % 7
        tile = max(self.domain.length_multiple, 64)
        longer = tuple(length and length + tile for length in draft.kv)
        if number % 3 == 0:
            yield draft_of(draft, q=(*draft.q, draft.q[0]), kv=(*draft.kv, draft.kv[0]), seed=seed)
        if number % 3 == 1:
            yield draft_of(draft, q=longer if draft.q == draft.kv else draft.q, kv=longer, seed=seed)
        yield draft_of(draft, seed=seed)
