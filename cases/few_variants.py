"""The `gate` profile: every aim that a kernel is asked in `standard`, on as few compiled variants as will do.

A *level* is a value of one axis that stands for all of its kind, and a *setting* gives a level for each axis that the
kernel is compiled along. There is a setting with no option, one for each option alone, and then as few more as it takes
for each size to appear and for every two options to meet. Each case moves to the nearest setting that keeps its aim.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

from attn_conformance.cases import aims, corpus, families
from attn_conformance.cases.aims import Aim
from attn_conformance.cases.case import Case
from attn_conformance.cases.drafts import cost, draft_of
from attn_conformance.cases.fields import USUAL_HEAD_DIMS, Fields
from attn_conformance.cases.moves import Lost, finished
from attn_conformance.cases.tailoring import Fitted, Tailored, Target, Wanted
from attn_conformance.cases.variant_axes import AXES, VariantAxis, triton_variant

Levels = dict[VariantAxis, Any]

_ON = "on"  # the level of an option that is compiled in, while its value is read at run time
_CHEAP = 2**18  # in scores: what a case may always cost once it has moved
_PROBES = 12  # cases on which an axis is changed, to see whether the variant changes with it
_MOST_DECLARED = 8  # a longer list of sizes is a range, which the kinds sample


@dataclass(eq=False)
class _Question:
    """One case of `standard`, as fitted to the kernel."""

    case: Case
    aim: Aim
    places: list[int]  # in the selection, of the cases whose aim it asks
    levels: Levels
    needs: Levels  # the levels without which it would ask nothing
    options: int  # how many are on, causal masking aside


@dataclass(eq=False)
class _Setting:
    levels: Levels
    witnesses: list[_Question]  # these are asked on it, whatever is nearer


class _Distance(NamedTuple):
    lost: int  # 2 for each option that is lost, and 1 for one that has another value
    changed: int  # options, lost or not, and a group of heads that is lost
    differing: int  # axes


def on_few_variants(wanted: Sequence[Wanted], standard: Tailored, target: Target) -> Tailored:
    """`standard` says what the kernel would be asked of `wanted`."""
    places: dict[Case, list[int]] = defaultdict(list)
    for place, (case, _) in enumerate(wanted):
        if place not in standard.declined and target.domain.why_not(case) is None:
            places[case].append(place)
    for fitted in standard.fitted:
        places[fitted.case].append(fitted.origin)
    tier_of = {fitted.case: fitted.tier for fitted in standard.fitted}

    in_smoke = len(corpus.select("smoke"))

    made = Tailored(standard.declined, standard.lost, replaced=set(range(len(wanted))) - standard.declined.keys())
    for question, case in _Planner(places, wanted, target).plan():
        for place in question.places:
            if case == wanted[place].case:
                made.replaced.discard(place)
            else:
                made.fitted.append(Fitted(place, case, tier_of.get(question.case, int(place >= in_smoke))))
    return made


class _Planner:
    def __init__(self, places: dict[Case, list[int]], wanted: Sequence[Wanted], target: Target) -> None:
        self._target = target
        self._variant: Callable[[Case], Hashable] = target.variant or triton_variant
        self._level_of: dict[
            VariantAxis, dict[Any, Any]
        ] = {}  # by value, for each axis that the kernel is compiled along
        self._commonest: Levels = {}
        for axis in AXES:
            self._learn(axis, list(places))
        self._questions = [self._question(case, own, wanted[own[0]].family) for case, own in places.items()]
        self._settings: list[_Setting] = []
        self._compiled: set[Hashable] = set()

    def plan(self) -> Iterator[tuple[_Question, Case]]:
        self._set_options_apart()
        self._meet_needs()
        self._make_options_meet()
        self._fill_in()
        for setting in self._settings:
            for question in setting.witnesses:
                if case := self._moved(question, setting.levels):
                    self._compiled.add(self._variant(case))
                    yield question, case
        # Plain cases first, since those with options can follow them to a variant, and not the other way round.
        for alike in sorted(self._in_other_formats(), key=lambda alike: alike[0].options > 0):
            # In turn, so that each format gets its share of every family.
            question = alike[zlib.crc32(alike[0].case.id.encode()) % len(alike)]
            case = self._nearest(question)
            self._compiled.add(self._variant(case))
            yield from ((each, case) for each in alike)

    # What the kernel is compiled along

    def _learn(self, axis: VariantAxis, cases: list[Case]) -> None:
        by_value = defaultdict(list)
        for case in cases:
            by_value[axis.read(case)].append(case)
        values = sorted(by_value, key=lambda value: -len(by_value[value]))
        if len(values) < 2:
            return
        is_on = [value for value in values if value is not None or not axis.is_option]
        self._commonest[axis] = next(iter(is_on), None)
        if self._changes_the_variant(axis, is_on, by_value):
            kind = (lambda value: value) if self._is_declared(axis) else axis.kind
            first_of_kind: dict[Hashable, Any] = {}
            for value in sorted(is_on, key=axis.oddness):
                first_of_kind.setdefault(kind(value), value)
            levels = {value: first_of_kind[kind(value)] for value in is_on}
        elif self._changes_the_variant(axis, values, by_value):
            levels = dict.fromkeys(is_on, _ON)
        else:
            return
        self._level_of[axis] = dict.fromkeys(values) | levels

    def _changes_the_variant(self, axis: VariantAxis, values: list[Any], by_value: dict[Any, list[Case]]) -> bool:
        for value in values[:_PROBES]:
            own = by_value[value]
            for case in {own[0]: None, own[len(own) // 2]: None, own[-1]: None}:
                for other in values[:4]:
                    changed = self._taken(axis.put(draft_of(case), other, self._target.domain))
                    if changed and self._variant(changed) != self._variant(case):
                        return True
        return False

    def _is_declared(self, axis: VariantAxis) -> bool:
        """Each size that a kernel lists must be judged."""
        domain = self._target.domain
        listed = {"head dims": domain.head_dims, "heads": domain.heads, "page": domain.page_sizes}.get(axis.name)
        return listed is not None and (self._target.lists_count or len(listed) <= _MOST_DECLARED)

    def _taken(self, draft: Fields) -> Case | None:
        with suppress(Lost):
            case = finished(draft)
            if self._target.domain.why_not(case) is None and self._target.why_not(case) is None:
                return case
        return None

    # What each case needs

    def _question(self, case: Case, places: list[int], family: str) -> _Question:
        aim = families.aim_of(family)
        levels = {axis: level_of[axis.read(case)] for axis, level_of in self._level_of.items()}
        options = sum(axis.is_option and axis.name != "causal" and level is not None for axis, level in levels.items())
        needs = {}
        for axis, level in levels.items():
            is_its_aim = not axis.is_option and self._is_about(axis, case, aim)
            is_its_path = not options and _chooses_the_path(axis, case, aim)
            if axis.fixed or is_its_aim or is_its_path:
                needs[axis] = level
        # A level stands for every size of its kind.
        keeps = tuple(fact for fact in aim.keeps if fact not in (aims.group, aims.rare_head_dim, aims.longest))
        return _Question(case, replace(aim, keeps=keeps), places, levels, needs, options)

    def _is_about(self, axis: VariantAxis, case: Case, aim: Aim) -> bool:
        if axis.name == "batch":
            return case.batch > 1
        if axis.name == "page":
            return case.page is not None
        if axis.name == "head dims" and case.d != case.dv:
            return True
        return not aim.kept(case, axis.put(draft_of(case), self._commonest[axis], self._target.domain))

    # The settings

    def _set_options_apart(self) -> None:
        """Each option gets a setting to itself, since another could hide what its cases look for."""
        groups = defaultdict(list)
        for question in self._questions:
            if question.options <= 1 and not self._needs_a_size(question):
                # Only the plain cases get a setting for each of causal and not.
                own = {
                    a: level for a, level in _options_of(question).items() if a.name != "causal" or not question.options
                }
                groups[frozenset(own.items())].append(question)
        for number, group in enumerate(sorted(groups.values(), key=len, reverse=True)):
            usual, _ = Counter(question.case.causal for question in group).most_common(1)[0]
            alike = sorted((each for each in group if each.case.causal == usual), key=lambda each: cost(each.case))
            witness = alike[number % (1 + len(alike) // 2)]
            self._settings.append(_Setting(self._cheap_sizes(witness) | _options_of(witness), [witness]))

    def _meet_needs(self) -> None:
        by_needs: dict[frozenset[Any], _Question] = {}
        for question in sorted(self._questions, key=lambda question: (question.options, cost(question.case))):
            by_needs.setdefault(frozenset(question.needs.items()), question)
        for question in sorted(by_needs.values(), key=lambda question: -len(question.needs)):
            # fp8 would blunt the one setting on which a size is asked.
            sharp = {axis: level for axis, level in question.levels.items() if axis.name == "fp8"}
            if not any(question.needs.items() <= setting.levels.items() for setting in self._settings):
                self._require(question.needs | sharp, question)

    def _needs_a_size(self, question: _Question) -> bool:
        return any(not axis.is_option and axis.name != "batch" for axis in question.needs)

    def _cheap_sizes(self, witness: _Question) -> Levels:
        sizes = {axis: self._commonest[axis] for axis in self._level_of if not axis.is_option}
        for axis in sizes:
            if axis.name == "batch":
                sizes[axis] = True  # any case can be given a second sequence, and none can lose one
            elif axis.name == "dtype" or (axis.name == "head dims" and witness.case.d in USUAL_HEAD_DIMS.values()):
                sizes[axis] = witness.levels[axis]
        return sizes if self._moved(witness, sizes) else {}

    def _require(self, needs: Levels, witness: _Question) -> None:
        """Adds the needs to the first setting that can take them, or makes one more."""
        for setting in self._settings:
            if not _agree(needs, setting.levels):
                continue
            merged = setting.levels | needs
            if all(self._moved(each, merged) for each in (witness, setting.witnesses[0])):
                setting.levels = merged
                setting.witnesses.append(witness)
                return
        if self._moved(witness, needs):
            self._settings.append(_Setting(dict(needs), [witness]))

    def _make_options_meet(self) -> None:
        """Each level appears, and each two options that meet in `standard` meet. Unusual sizes count as one option."""
        by_levels: dict[frozenset[Any], _Question] = {}
        for question in sorted(self._questions, key=lambda question: cost(question.case)):
            by_levels.setdefault(frozenset(question.levels.items()), question)
        met = {meeting for setting in self._settings for meeting, _ in self._meetings(setting.levels)}
        # Cases with many options first: one setting then settles many pairs.
        for question in sorted(by_levels.values(), key=lambda question: -len(list(self._meetings(question.levels)))):
            for meeting, axes in self._meetings(question.levels):
                if meeting not in met:
                    fixed = {axis: level for axis, level in question.levels.items() if axis.fixed}
                    self._require(fixed | {axis: question.levels[axis] for axis in axes}, self._plainly(question))
                    met = {each for setting in self._settings for each, _ in self._meetings(setting.levels)} | met
                    met.add(meeting)

    def _plainly(self, question: _Question) -> _Question:
        """As a witness that two options meet, a case has no aim of its own to keep."""
        return replace(question, aim=aims.PLAIN)

    def _meetings(self, levels: Levels) -> Iterator[tuple[Hashable, tuple[VariantAxis, ...]]]:
        traits = []
        for axis, level in levels.items():
            if axis.is_option and level is None:
                continue
            yield (axis, level), (axis,)
            if trait := self._trait(axis, level):
                traits.append((axis, trait))
        for first, second in combinations(sorted(traits, key=lambda trait: trait[0].name), 2):
            yield (first, second), (first[0], second[0])

    def _trait(self, axis: VariantAxis, level: Any) -> Hashable:
        if axis.name == "window" and level != _ON and level[1]:
            return "lookahead"
        if axis.is_option:
            return _ON
        if axis.name == "dtype":
            return level
        if axis.name == "heads":
            group = level[0] // level[1]
            return "padded" if group & (group - 1) else group > 1
        if axis.name == "head dims":
            return level[0] != level[1] or level[0] not in USUAL_HEAD_DIMS.values()
        return axis.name == "batch" and not level

    def _fill_in(self) -> None:
        """An axis that no need has settled gets its plainest level, or else that of the setting's first case."""
        for setting in self._settings:
            own = setting.witnesses[0].levels
            for axis in [axis for axis in self._level_of if axis not in setting.levels]:
                plainest = None if axis.is_option else self._commonest[axis]
                for level in (axis.name == "batch" or plainest, own[axis]):
                    if all(self._moved(each, setting.levels | {axis: level}) for each in setting.witnesses):
                        break
                setting.levels[axis] = level

    # The cases

    def _in_other_formats(self) -> list[list[_Question]]:
        """A family asks most of its cases in several formats. One of each is enough, unless it is about the numbers."""
        groups = defaultdict(list)
        for question in self._questions:
            case = question.case
            usual = case.d == case.dv == USUAL_HEAD_DIMS[case.dtype] and not case.shapes_logits
            others = tuple(vars(draft_of(case, dtype="", d=0, dv=0)).values())
            groups[others if usual else case].append(question)
        return list(groups.values())

    def _nearest(self, question: _Question) -> Case:
        """To save compiling a variant, a case that has an option may be given others. A plain one stays plain."""
        fitting = [each.levels for each in self._settings if question.needs.items() <= each.levels.items()]
        fitting.sort(key=lambda levels: _distance(question.levels, levels))
        is_plain = not question.options and not self._needs_a_size(question)
        nearest = None
        least = _Distance(0, 0, 0)
        for levels in fitting:
            distance = _distance(question.levels, levels)
            if nearest and (distance.lost > least.lost or (is_plain and distance.changed > least.changed)):
                break
            case = self._moved(question, levels)
            if case and self._variant(case) in self._compiled:
                return case
            if case and not nearest:
                nearest = case
                least = distance
        return nearest or self._moved(question, question.levels) or question.case

    def _moved(self, question: _Question, levels: Levels) -> Case | None:
        """The question's case at these levels, if the kernel takes that and it still has its aim."""
        origin = draft_of(question.case)
        if question.aim.any_options or self._needs_a_size(question):  # its options are not what it is about
            for axis in (axis for axis, level in levels.items() if axis.is_option and level is None):
                origin = axis.put(origin, None, self._target.domain)
        draft = origin
        for axis, level in levels.items():
            own = axis.read(origin)
            if axis.fixed or level == own:
                continue
            if level != _ON:
                draft = axis.put(draft, level, self._target.domain)
            elif question.levels[axis] is None:
                draft = axis.put(draft, self._commonest[axis], self._target.domain)
        if cost(draft) > max(_CHEAP, 2 * cost(origin)) or not question.aim.kept(origin, draft):
            return None
        if draft.sinks and not origin.sinks and aims.empty_rows(origin):  # with a sink, no row's sum is 0
            return None
        return self._taken(draft)


def _chooses_the_path(axis: VariantAxis, case: Case, aim: Aim) -> bool:
    """Kernels split long keys only when a call has few sequences and KV heads."""
    if aims.long_keys not in aim.keeps:
        return False
    return axis.name == "batch" or (axis.name == "heads" and aims.grouped(case))


def _options_of(question: _Question) -> Levels:
    return {axis: level for axis, level in question.levels.items() if axis.is_option}


def _distance(own: Levels, other: Levels) -> _Distance:
    """To lose an option is worst, and to gain one is next. Any other size will do."""
    differing = [axis for axis, level in other.items() if own[axis] != level]
    lost = 0
    for axis in differing:
        if axis.is_option and axis.name != "causal" and own[axis] is not None:
            lost += 2 if other[axis] is None else 1
        elif axis.name == "fp8":  # to gain that is to lose sharpness
            lost += 2
    changed = sum(axis.is_option or _ungroups(axis, own, other) for axis in differing)
    return _Distance(lost, changed, len(differing))


def _ungroups(axis: VariantAxis, own: Levels, other: Levels) -> bool:
    return axis.name == "heads" and own[axis][0] != own[axis][1] and other[axis][0] == other[axis][1]


def _agree(first: Levels, second: Levels) -> bool:
    return all(second.get(axis, level) == level for axis, level in first.items())
