"""The `gate` profile: every aim that a kernel is asked in `standard`, on as few compiled variants as will do.

A *setting* gives a level for each axis that the kernel is compiled along. There is a setting with no option, one for
each option alone, and then as few more as it takes for each size to appear and for every two options to meet. Each case
moves to the nearest setting that keeps its aim.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from attn_conformance.cases import aims, corpus, families
from attn_conformance.cases.aims import Aim
from attn_conformance.cases.case import Case
from attn_conformance.cases.drafts import cost, draft_of
from attn_conformance.cases.fields import USUAL_HEAD_DIMS
from attn_conformance.cases.tailoring import Fitted, Tailored, Target, Wanted
from attn_conformance.cases.thinning import Asking, thin
from attn_conformance.cases.variant_space import Distance, Levels, Question, VariantSpace, distance, own_values

_RARE_ONE_IN = 25


@dataclass(eq=False)
class _Setting:
    levels: Levels
    witnesses: list[Question]  # these are asked on it, whatever is nearer


def on_few_variants(wanted: Sequence[Wanted], standard: Tailored, target: Target) -> Tailored:
    """`standard` says what the kernel would be asked of `wanted`."""
    places: dict[Case, list[int]] = defaultdict(list)
    for place, (case, _) in enumerate(wanted):
        if place not in standard.declined and target.domain.why_not(case) is None:
            places[case].append(place)
    for fitted in standard.fitted:
        places[fitted.case].append(fitted.origin)
    tier_of = {fitted.case: fitted.tier for fitted in standard.fitted}

    # A case for which nothing is compiled is asked as it is.
    free = {case: case for case in places if target.variant and target.variant(case) is None}
    aim_of = {case: families.aim_of(wanted[own[0]].family) for case, own in places.items() if case not in free}
    moves = [(origin, asking.case) for asking in _askings(aim_of, target) for origin in asking.origins]

    in_smoke = len(corpus.select("smoke"))
    made = Tailored(standard.declined, standard.lost, replaced=set(range(len(wanted))) - standard.declined.keys())
    for origin, case in (*moves, *free.items()):
        for place in places[origin]:
            if case == wanted[place].case:
                made.replaced.discard(place)
            else:
                made.fitted.append(Fitted(place, case, tier_of.get(origin, int(place >= in_smoke))))
    return made


def _askings(aim_of: dict[Case, Aim], target: Target) -> list[Asking]:
    """Where that makes too many variants they are thinned, and where even that does, a coarser plan is."""
    space = VariantSpace(list(aim_of), target)
    askings = _Planner(space, aim_of).plan()
    most = target.most_variants
    if most is None:
        return askings

    def count() -> int:
        return len({space.variant(asking.case) for asking in askings})

    if count() <= 2 * most:  # thinning does not get further, and takes long to find that out
        thin(askings, space, most)
    if count() > most:
        space = VariantSpace(list(aim_of), target, is_coarse=True)
        askings = _Planner(space, aim_of).plan()
        thin(askings, space, most)
    return askings


class _Planner:
    def __init__(self, space: VariantSpace, aim_of: dict[Case, Aim]) -> None:
        self._space = space
        self._moved = space.moved
        self._questions = [space.question(case, aim) for case, aim in aim_of.items()]
        self._settings: list[_Setting] = []
        self._compiled: set[Hashable] = set()

    def plan(self) -> list[Asking]:
        self._set_options_apart()
        self._meet_needs()
        self._make_options_meet()
        self._fill_in()
        askings = []
        for setting in self._settings:
            for question in setting.witnesses:
                if case := self._moved(question, setting.levels):
                    self._compiled.add(self._space.variant(case))
                    askings.append(Asking(case, question, [question.case]))
        # Plain cases first, since those with options can follow them to a variant, and not the other way round.
        for alike in sorted(self._in_other_formats(), key=lambda alike: alike[0].options > 0):
            # In turn, so that each format gets its share of every family.
            question = alike[zlib.crc32(alike[0].case.id.encode()) % len(alike)]
            case = self._nearest(question)
            self._compiled.add(self._space.variant(case))
            askings.append(Asking(case, question, [each.case for each in alike]))
        return askings

    # The settings

    def _set_options_apart(self) -> None:
        """Each option gets a setting to itself, since another could hide what its cases look for."""
        groups = defaultdict(list)
        for question in self._questions:
            if question.options <= 1 and not question.needs_a_size:
                # Only the plain cases get a setting for each of causal and not.
                own = {
                    a: level for a, level in _options_of(question).items() if a.name != "causal" or not question.options
                }
                groups[frozenset(own.items())].append(question)
        for number, group in enumerate(sorted(groups.values(), key=len, reverse=True)):
            usual, _ = Counter(question.case.causal for question in group).most_common(1)[0]
            alike = sorted((each for each in group if each.case.causal == usual), key=lambda each: cost(each.case))
            if self._space.is_coarse:  # the usual formats take turns, since few other settings will have them
                dtype = ("bf16", "fp16")[number % 2]
                alike = [each for each in alike if _has_usual_format(each.case, dtype)] or alike
            witness = alike[number % (1 + len(alike) // 2)]
            sizes = self._cheap_sizes(witness)
            if self._space.is_coarse:  # a rare option's setting is left open for the unusual sizes
                is_rare = len(group) < len(self._questions) // _RARE_ONE_IN
                sizes = self._sizes_of_twin(witness) or ({} if is_rare else sizes)
            self._settings.append(_Setting(sizes | _options_of(witness), [witness]))

    def _cheap_sizes(self, witness: Question) -> Levels:
        sizes = {axis: self._space.commonest[axis] for axis in self._space.axes if not axis.is_option}
        for axis in sizes:
            if axis.name == "batch":
                sizes[axis] = True  # any case can be given a second sequence, and none can lose one
            elif axis.name == "dtype" or (axis.name == "head dims" and witness.case.d in USUAL_HEAD_DIMS.values()):
                sizes[axis] = witness.levels[axis]
        return sizes if self._moved(witness, sizes) else {}

    def _sizes_of_twin(self, witness: Question) -> Levels | None:
        """Those of an earlier setting, whose variant also serves the witness's options."""
        for setting in self._settings:
            sizes = {axis: level for axis, level in setting.levels.items() if not axis.is_option}
            theirs = self._moved(setting.witnesses[0], setting.levels)
            own = self._moved(witness, sizes | _options_of(witness))
            if theirs and own and self._space.variant(theirs) == self._space.variant(own):
                return sizes
        return None

    def _meet_needs(self) -> None:
        by_needs: dict[frozenset[Any], Question] = {}
        for question in sorted(self._questions, key=lambda question: (question.options, cost(question.case))):
            by_needs.setdefault(frozenset(question.needs.items()), question)
        for question in sorted(by_needs.values(), key=lambda question: -len(question.needs)):
            if any(question.needs.items() <= setting.levels.items() for setting in self._settings):
                continue
            # fp8 would blunt the one setting on which a size is asked. A coarse plan has no other to spare.
            sharp = {axis: level for axis, level in question.levels.items() if axis.name == "fp8"}
            self._require(question.needs if self._space.is_coarse else question.needs | sharp, question)

    def _require(self, needs: Levels, witness: Question) -> None:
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
        meetings = self._space.meetings
        by_levels: dict[frozenset[Any], Question] = {}
        for question in sorted(self._questions, key=lambda question: cost(question.case)):
            by_levels.setdefault(frozenset(question.levels.items()), question)
        met = {meeting for setting in self._settings for meeting, _ in meetings(setting.levels)}
        # Cases with many options first: one setting then settles many pairs.
        for question in sorted(by_levels.values(), key=lambda question: -len(list(meetings(question.levels)))):
            for meeting, axes in meetings(question.levels):
                if meeting not in met:
                    fixed = {axis: level for axis, level in question.levels.items() if axis.fixed}
                    # As a witness that two options meet, a case has no aim of its own to keep.
                    witness = replace(question, aim=aims.PLAIN)
                    self._require(fixed | {axis: question.levels[axis] for axis in axes}, witness)
                    met |= {each for setting in self._settings for each, _ in meetings(setting.levels)}
                    met.add(meeting)

    def _fill_in(self) -> None:
        """An axis that no need has settled gets its plainest level, or else that of the setting's first case."""
        for setting in self._settings:
            own = setting.witnesses[0].levels
            for axis in [axis for axis in self._space.axes if axis not in setting.levels]:
                plainest = None if axis.is_option else self._space.commonest[axis]
                for level in (axis.name == "batch" or plainest, own[axis]):
                    if all(self._moved(each, setting.levels | {axis: level}) for each in setting.witnesses):
                        break
                setting.levels[axis] = level

    # The cases

    def _in_other_formats(self) -> list[list[Question]]:
        """A family asks most of its cases in several formats. One of each is enough, unless it is about the numbers."""
        groups = defaultdict(list)
        for question in self._questions:
            case = question.case
            usual = _has_usual_format(case, case.dtype) and not case.shapes_logits
            others = tuple(vars(draft_of(case, dtype="", d=0, dv=0)).values())
            groups[others if usual else case].append(question)
        return list(groups.values())

    def _nearest(self, question: Question) -> Case:
        """To save compiling a variant, a case that has an option may be given others. A plain one stays plain."""
        fitting = [each.levels for each in self._settings if question.needs.items() <= each.levels.items()]
        fitting.sort(key=lambda levels: distance(question.levels, levels))
        nearest = None
        least = Distance(0, 0, 0)
        for levels in fitting:
            away = distance(question.levels, levels)
            if nearest and (away.lost > least.lost or (question.is_plain and away.changed > least.changed)):
                break
            if self._space.target.most_variants:
                as_it_is = self._moved(question, levels | own_values(question.case, levels))
                if as_it_is and self._is_compiled(as_it_is):
                    return as_it_is
            case = self._moved(question, levels)
            if case and self._is_compiled(case):
                return case
            if case and not nearest:
                nearest = case
                least = away
        return nearest or self._moved(question, question.levels) or question.case

    def _is_compiled(self, case: Case) -> bool:
        return self._space.variant(case) in self._compiled


def _has_usual_format(case: Case, dtype: str) -> bool:
    return case.dtype == dtype and case.d == case.dv == USUAL_HEAD_DIMS[dtype]


def _options_of(question: Question) -> Levels:
    return {axis: level for axis, level in question.levels.items() if axis.is_option}


def _agree(first: Levels, second: Levels) -> bool:
    return all(second.get(axis, level) == level for axis, level in first.items())
