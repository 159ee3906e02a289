"""What one kernel is compiled along, where each case lies there, and where it can move without losing its aim.

A *level* is a value of one axis that stands for all of its kind. A *meeting* is a level, or a pair of traits.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

from attn_conformance.cases import aims
from attn_conformance.cases.aims import Aim
from attn_conformance.cases.case import Case
from attn_conformance.cases.drafts import cost, draft_of
from attn_conformance.cases.fields import USUAL_HEAD_DIMS, Fields
from attn_conformance.cases.moves import Lost, finished
from attn_conformance.cases.tailoring import Target
from attn_conformance.cases.variant_axes import AXES, VariantAxis, triton_variant

Levels = dict[VariantAxis, Any]

ON = "on"  # the level of an option that is compiled in, while its value is read at run time
_CHEAP = 2**18  # in scores: what a case may always cost once it has moved
_PROBES = 12  # cases on which an axis is changed, to see whether the variant changes with it
_MOST_DECLARED = 8  # a longer list of sizes is a range, which the kinds sample


@dataclass(eq=False)
class Question:
    """One case of `standard`, as fitted to the kernel."""

    case: Case
    aim: Aim
    levels: Levels
    needs: Levels  # the levels without which it would ask nothing
    options: int  # how many are on, causal masking aside

    @property
    def needs_a_size(self) -> bool:
        return any(not axis.is_option and axis.name != "batch" for axis in self.needs)

    @property
    def is_plain(self) -> bool:
        return not self.options and not self.needs_a_size

    @property
    def can_spare_its_options(self) -> bool:
        """They are not what it is about."""
        return self.aim.any_options or (self.needs_a_size and aims.window_hides not in self.aim.keeps)


class Distance(NamedTuple):
    lost: int  # 2 for each option that is lost, and 1 for one that has another value
    changed: int  # options, lost or not, and a group of heads that is lost
    differing: int  # axes


class VariantSpace:
    def __init__(self, cases: list[Case], target: Target, *, is_coarse: bool = False) -> None:
        """A coarse space tells fewer kinds of size apart."""
        self.target = target
        self.is_coarse = is_coarse
        self.variant: Callable[[Case], Hashable] = target.variant or triton_variant
        self.commonest: Levels = {}
        self._level_of: dict[VariantAxis, dict[Any, Any]] = {}  # by value
        for axis in AXES:
            self._learn(axis, cases)
        self.axes = list(self._level_of)  # those that the kernel is compiled along

    def _learn(self, axis: VariantAxis, cases: list[Case]) -> None:
        by_value = defaultdict(list)
        for case in cases:
            by_value[axis.read(case)].append(case)
        values = sorted(by_value, key=lambda value: -len(by_value[value]))
        if len(values) < 2:
            return
        is_on = [value for value in values if value is not None or not axis.is_option]
        self.commonest[axis] = next(iter(is_on), None)
        if self._changes_the_variant(axis, is_on, by_value):
            kind = self._kind(axis)
            first_of_kind: dict[Hashable, Any] = {}
            for value in sorted(is_on, key=lambda value: (self._is_too_wide(axis, value), axis.oddness(value))):
                first_of_kind.setdefault(kind(value), value)
            levels = {value: first_of_kind[kind(value)] for value in is_on}
        elif self._changes_the_variant(axis, values, by_value):
            levels = dict.fromkeys(is_on, ON)
        else:
            return
        self._level_of[axis] = dict.fromkeys(values) | levels

    def _changes_the_variant(self, axis: VariantAxis, values: list[Any], by_value: dict[Any, list[Case]]) -> bool:
        for value in values[:_PROBES]:
            own = by_value[value]
            for case in {own[0]: None, own[len(own) // 2]: None, own[-1]: None}:
                for other in values[:4]:
                    draft = axis.put(draft_of(case), other, self.target.domain)
                    if axis.is_option:  # the lengths may have followed it, and changed the variant by themselves
                        draft = draft_of(draft, q=case.q, kv=case.kv, parts=case.parts)
                    changed = self.taken(draft)
                    if changed and self.variant(changed) != self.variant(case):
                        return True
        return False

    def _kind(self, axis: VariantAxis) -> Callable[[Any], Hashable]:
        """Each size that a kernel lists must be judged, and so is a kind of its own."""
        domain = self.target.domain
        listed = {"head dims": domain.head_dims, "heads": domain.heads, "page": domain.page_sizes}.get(axis.name)
        if self.is_coarse and axis.name in _COARSE_KINDS:
            return _COARSE_KINDS[axis.name]
        if listed is not None and (self.target.lists_count or len(listed) <= _MOST_DECLARED):
            return lambda value: value
        return axis.kind

    def _is_too_wide(self, axis: VariantAxis, value: Any) -> bool:
        """To stand for many others. Its tiles often do not fit a block's shared memory."""
        return self.is_coarse and axis.name == "head dims" and max(value) > 256

    def taken(self, draft: Fields) -> Case | None:
        """A case for which nothing is compiled would most likely be refused."""
        with suppress(Lost):
            case = finished(draft)
            is_taken = self.target.domain.why_not(case) is None and self.target.why_not(case) is None
            if is_taken and self.variant(case) is not None:
                return case
        return None

    def levels(self, case: Case) -> Levels:
        return {axis: level_of.get(axis.read(case), ON) for axis, level_of in self._level_of.items()}

    def question(self, case: Case, aim: Aim) -> Question:
        levels = self.levels(case)
        options = sum(axis.is_option and axis.name != "causal" and level is not None for axis, level in levels.items())
        needs = {}
        for axis, level in levels.items():
            is_its_aim = not axis.is_option and self._is_about(axis, case, aim)
            is_its_path = not options and _chooses_the_path(axis, case, aim)
            if axis.fixed or is_its_aim or is_its_path:
                needs[axis] = level
        # A level stands for every size of its kind.
        of_sizes: list[aims.Fact] = [aims.group, aims.rare_head_dim, aims.longest]
        if self.is_coarse:
            of_sizes.append(aims.many_heads)
        keeps = tuple(fact for fact in aim.keeps if fact not in of_sizes)
        return Question(case, replace(aim, keeps=keeps), levels, needs, options)

    def _is_about(self, axis: VariantAxis, case: Case, aim: Aim) -> bool:
        if axis.name == "batch":
            return case.batch > 1
        if axis.name == "page":
            return case.page is not None
        if axis.name == "head dims" and case.d != case.dv:
            return True
        return not aim.kept(case, axis.put(draft_of(case), self.commonest[axis], self.target.domain))

    def meetings(self, levels: Levels) -> Iterator[tuple[Hashable, tuple[VariantAxis, ...]]]:
        """Each with the axes that make it."""
        traits = []
        for axis, level in levels.items():
            if axis.is_option and level is None:
                continue
            yield (axis, level), (axis,)
            if trait := self.trait(axis, level):
                traits.append((axis, trait))
        for first, second in combinations(sorted(traits, key=lambda trait: trait[0].name), 2):
            yield (first, second), (first[0], second[0])

    def trait(self, axis: VariantAxis, level: Any) -> Hashable:
        """What the level has that must meet the other axes' traits, if anything."""
        if axis.name == "window" and level != ON and level[1]:
            return "lookahead"
        if axis.name == "scale" and level != ON:  # under a scale of 0, no other option's cases would show anything
            return level > 0 and ON
        if axis.is_option:
            return ON
        if axis.name == "dtype":
            return not self.is_coarse and level
        if axis.name == "heads":
            return _grouping(level)
        if axis.name == "head dims":
            return level[0] != level[1] or level[0] not in USUAL_HEAD_DIMS.values()
        return axis.name == "batch" and not level

    def moved(self, question: Question, levels: Levels) -> Case | None:
        """The question's case at these levels, if the kernel takes that and it still has its aim."""
        domain = self.target.domain
        origin = draft_of(question.case)
        if question.can_spare_its_options:
            for axis in (axis for axis, level in levels.items() if axis.is_option and level is None):
                origin = axis.put(origin, None, domain)
        draft = origin
        for axis, level in levels.items():
            own = axis.read(origin)
            if axis.fixed or level == own:
                continue
            if level != ON:
                draft = axis.put(draft, level, domain)
            elif question.levels[axis] is None:
                draft = axis.put(draft, self.commonest[axis], domain)
        if cost(draft) > max(_CHEAP, 2 * cost(origin)) or not question.aim.kept(origin, draft):
            return None
        if draft.sinks and not origin.sinks and aims.empty_rows(origin):  # with a sink, no row's sum is 0
            return None
        if aims.long_keys(origin) and _is_local(draft) and not _is_local(origin):
            return None
        # A window that looks ahead is narrow, and often wrong in itself. Causal masking would make it look only back.
        is_as_it_was = (draft.window, draft.causal) == (origin.window, origin.causal)
        if _looks_ahead(draft) and not is_as_it_was and (draft.causal or not question.case.window):
            return None
        if self.target.most_variants and _is_slow_to_compile(draft):
            return None
        return self.taken(draft)


def own_values(case: Case, levels: Levels) -> Levels:
    """Of the options that are on in both. One variant may serve many values, such as every window."""
    values = {axis: axis.read(case) for axis, level in levels.items() if axis.is_option and level is not None}
    return {axis: value for axis, value in values.items() if value is not None}


def distance(own: Levels, other: Levels) -> Distance:
    """To lose an option is worst, and to gain one is next. Any other size will do."""
    differing = [axis for axis, level in other.items() if own[axis] != level]
    lost = 0
    for axis in differing:
        if axis.is_option and axis.name != "causal" and own[axis] is not None:
            lost += 2 if other[axis] is None else 1
        elif axis.name == "fp8":  # to gain that is to lose sharpness
            lost += 2
    changed = sum(axis.is_option or _ungroups(axis, own, other) for axis in differing)
    return Distance(lost, changed, len(differing))


def _ungroups(axis: VariantAxis, own: Levels, other: Levels) -> bool:
    return axis.name == "heads" and own[axis][0] != own[axis][1] and other[axis][0] == other[axis][1]


def _chooses_the_path(axis: VariantAxis, case: Case, aim: Aim) -> bool:
    """Kernels split long keys only when a call has few sequences and KV heads."""
    if aims.long_keys not in aim.keeps:
        return False
    return axis.name == "batch" or (axis.name == "heads" and aims.grouped(case))


def _looks_ahead(case: Fields) -> bool:
    return bool(case.window and case.window[1])


def _is_local(case: Fields) -> bool:
    """Whether only the keys near a query have any weight, so that the length of the others shows nothing."""
    return bool(case.window or case.chunk or case.alibi)


def _is_slow_to_compile(case: Fields) -> bool:
    """Without tensor cores, a wide head is unrolled into many thousands of instructions."""
    return case.dtype == "fp32" and max(case.d, case.dv) > 64


def _grouping(pair: tuple[int, int]) -> Hashable:
    group = pair[0] // pair[1]
    return "padded" if group & (group - 1) else group > 1


def _width(dims: tuple[int, int]) -> Hashable:
    d, dv = dims
    if d != dv:
        return "two"
    if d in (32, 64, 128):
        return d
    return "wide" if d > 128 else "narrow"


_COARSE_KINDS: dict[str, Callable[[Any], Hashable]] = {
    "head dims": _width,
    "heads": lambda pair: "many" if pair[0] > 64 else _grouping(pair),
    "window": lambda window: (window[0] is None, bool(window[1])),
    "softcap": lambda cap: None,
}
