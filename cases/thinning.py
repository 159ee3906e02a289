"""For a library that is slow to compile: does without each variant whose cases the other variants can take."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from attn_conformance.cases.case import Case
from attn_conformance.cases.drafts import cost, draft_of
from attn_conformance.cases.variant_axes import VariantAxis
from attn_conformance.cases.variant_space import ON, Levels, Question, VariantSpace, distance, own_values

_TILE = 128
_CHEAP = 2**22  # in scores: what a case may always cost once it is longer
_BUSY_ONE_IN = 40  # a variant that serves more of the cases than this is a main path, and stays


@dataclass(eq=False)
class Asking:
    """One case of `gate`."""

    case: Case
    question: Question  # the one that it was moved from
    origins: list[Case]  # the cases of `standard` that it stands for


def thin(askings: list[Asking], space: VariantSpace, most: int) -> None:
    """Moves the cases onto `most` variants, or as few more as it takes to lose no aim and no meeting."""
    served: dict[Hashable, list[Asking]] = defaultdict(list)
    for asking in askings:
        served[space.variant(asking.case)].append(asking)
    examples = {variant: own[0].case for variant, own in served.items()}
    levels = {variant: space.levels(example) for variant, example in examples.items()}
    met = {variant: {meeting for meeting, _ in space.meetings(own)} for variant, own in levels.items()}

    # Those with the fewest cases first, so that most cases stay as they are.
    for spare in sorted(served, key=lambda variant: len(served[variant])):
        if len(served) <= most:
            return
        others = {variant: (examples[variant], levels[variant]) for variant in served if variant != spare}
        is_busy = len(served[spare]) > len(askings) // _BUSY_ONE_IN
        if is_busy or met[spare].difference(*(met[variant] for variant in others)):
            continue
        moves = {}
        for asking in served[spare]:
            possible = _moves(asking, list(others.values()), space)
            if not (case := next((case for case in possible if space.variant(case) in others), None)):
                break
            moves[asking] = case
        else:
            del served[spare]
            for asking, case in moves.items():
                asking.case = case
                served[space.variant(case)].append(asking)


def _moves(asking: Asking, examples: list[tuple[Case, Levels]], space: VariantSpace) -> Iterator[Case]:
    """Towards the examples, nearest first."""
    question = asking.question
    own = space.levels(asking.case)
    places: dict[tuple[Any, ...], Levels] = {}
    for example, levels in sorted(examples, key=lambda each: distance(own, each[1])):
        if not _suits(question, own, levels):
            continue
        exact = {axis: ON if level == ON else axis.read(example) for axis, level in levels.items()}
        exact |= {axis: need for axis, need in question.needs.items() if not _serves(axis, levels[axis], need, space)}
        own_sizes = {axis: axis.read(asking.case) for axis in question.needs if not axis.is_option}
        for place in (exact, exact | own_sizes | own_values(asking.case, levels)):
            places.setdefault(tuple(place.values()), place)
    moves = []
    for place in places.values():
        if moved := space.moved(question, place):
            moves.append(moved)
            yield from _lengthened(moved, question, space, fewest_queries=2)
    # Decoding has a kernel of its own. A coarse plan keeps a rare variant of that only if a case aims at it.
    for moved in moves if space.is_coarse else ():
        yield from _lengthened(moved, question, space, fewest_queries=1)


def _suits(question: Question, own: Levels, other: Levels) -> bool:
    """No option is lost, and a plain case gains none. fp8 would blunt any case."""
    if question.can_spare_its_options:
        return True
    for axis, level in own.items():
        if not axis.is_option or axis.name == "causal" or level == other[axis]:
            continue
        if other[axis] is None or question.is_plain or axis.name == "fp8":
            return False
    return True


def _serves(axis: VariantAxis, level: Any, need: Any, space: VariantSpace) -> bool:
    if space.is_coarse and axis.name == "head dims" and space.trait(axis, need):
        return bool(space.trait(axis, level))  # any unusual head dims
    if space.is_coarse and axis.name == "batch":
        return bool(level or not need)  # two sequences are still few
    return bool(level == need)


def _lengthened(case: Case, question: Question, space: VariantSpace, *, fewest_queries: int) -> Iterator[Case]:
    """The case, and then the same with a whole tile more. A lone key is what a case is about, and stays."""

    def longer(lengths: tuple[int, ...], least: int = 2) -> tuple[int, ...]:
        return tuple(length + _TILE if length >= least else length for length in lengths)

    yield case
    parts = case.parts and longer(case.parts)
    kv = (sum(parts),) * case.batch if parts else longer(case.kv)
    for q in (kv,) if case.q == case.kv else (case.q, longer(case.q, fewest_queries)):
        draft = draft_of(case, q=q, kv=kv, parts=parts)
        is_affordable = cost(draft) <= max(_CHEAP, 4 * cost(case))
        if is_affordable and question.aim.kept(case, draft) and (taken := space.taken(draft)):
            yield taken
