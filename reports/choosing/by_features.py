"""The chooser's lines for a reader who names features, and no model."""

from collections.abc import Iterator, Sequence

from attn_conformance.cases.selector import Selector
from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.choosing.evidence import RowEvidence, largest
from attn_conformance.reports.choosing.faults import RowFault
from attn_conformance.reports.choosing.needs import OPTIONS, PHASES, PROPERTIES, Line, Needs, Rank, When, words_for
from attn_conformance.reports.text import plural

# A case that has one of these cannot have the other.
_OPPOSITES = {"decode": "prefill", "prefill": "decode", "noncausal": "causal"}
MISSED = "No run here met it."


def need_line(evidence: RowEvidence, need: str) -> Line:
    words = words_for(need)
    start = f"With {words}:" if need not in PROPERTIES else f"{words.capitalize()}:"
    when = (When.of(need),)
    tally = evidence.tally(need)
    if not tally.judged:
        if reason := evidence.why_declined(need):
            return Line(f"{start} declined ({reason}).", Rank.DECLINED, when)
        return Line(f"{start} no such case was judged.", Rank.UNTESTED, when)
    if need in PROPERTIES:
        cases = plural(tally.judged, "case")
        if differing := tally.judged - tally.right:
            return Line(f"{start} the bits differ on {differing:,} of {cases}.", Rank.DECLINED, when)
        return Line(f"{start} the bits are the same on {cases}.", Rank.SAFE, when)
    if not tally.right:
        return Line(f"{start} {tally}.", Rank.FAULTY, when)
    if need == "gqa" and (groups := evidence.declined_groups()):
        sizes = ", ".join(sorted((group.removeprefix("group=") for group in groups), key=int))
        reason = next(iter(groups.values()))
        return Line(f"{start} {tally}. It declines groups of {sizes} heads ({reason}).", Rank.CAVEAT, when)
    return Line(f"{start} {tally}.", Rank.SAFE, when)


def feature_lines(evidence: RowEvidence, faults: Sequence[RowFault], needs: Sequence[str]) -> Iterator[Line]:
    """`needs` are all that the chooser offers."""
    whole = evidence.tally("")
    rank = Rank.SAFE if whole.right else Rank.FAULTY if whole.judged else Rank.UNTESTED
    yield Line(f"In all, {whole}.", rank, (When.of(without=needs),))
    yield from (need_line(evidence, need) for need in needs)
    for need in sorted(evidence.always_had()):
        text = f"It was judged only with {words_for(need)}."
        if need == "decode":
            yield Line(text, Rank.CAVEAT, (When.of(without=PHASES),))
        elif need in (*OPTIONS, "latent"):
            yield Line(text, Rank.UNTESTED, (When.of(without=[need]),))

    # A lone need has its own line.
    alone = {frozenset([need, *PROPERTIES]) for need in needs}
    right = largest(evidence.combinations(right=True) | alone)
    failed = tuple(each for each in largest(evidence.combinations(right=False)) if not _lies_in(each, right))
    yield Line("No case with all of these at once was judged.", Rank.UNTESTED, unless_within=right + failed)
    if failed:
        yield Line("Each case with all of these at once failed.", Rank.FAULTY, only_within=failed, unless_within=right)

    for fault in faults:
        when = set()
        for asked, selector in fault.ways:
            options = OPTIONS.keys() & {term.partition("=")[0] for term in selector.required}
            when.add(When(asked | options, _ruled_out_by(selector, needs)))
        seen = f"Seen on {plural(len({v.case for v in fault.failures}), 'case')}." if fault.failures else MISSED
        is_unusual = fault.is_unusual and not _comes_with_its_options(fault, evidence)
        rank = Rank.SAFE if is_unusual else fault.rank_where_met
        yield Line(fault.title, rank, in_order(when), fault=fault.note(seen, is_unusual=is_unusual))


def _comes_with_its_options(fault: RowFault, evidence: RowEvidence) -> bool:
    """Whether it spoils most calls that have them. A reader who asks for those meets it, whatever models do."""
    selectors = [selector for _, selector in fault.ways]
    if not all(selector.required and selector.required <= OPTIONS.keys() for selector in selectors):
        return False
    asking = [case for case in evidence.calls if any(selector.matches(case_of(case)) for selector in selectors)]
    return 2 * len({verdict.case for verdict in fault.failures}) > len(asking)


def in_order(alternatives: set[When]) -> tuple[When, ...]:
    """Without those that another makes needless."""

    def is_needless(when: When) -> bool:
        return any(other.needs <= when.needs and other.without <= when.without for other in alternatives - {when})

    needed = (when for when in alternatives if not is_needless(when))
    return tuple(sorted(needed, key=lambda when: (sorted(when.needs), sorted(when.without))))


def _lies_in(needs: Needs, sets: Sequence[Needs]) -> bool:
    return any(needs <= each for each in sets)


def _ruled_out_by(selector: Selector, needs: Sequence[str]) -> Needs:
    """The needs that no call which the selector matches can have."""
    without = set(selector.excluded)
    for term in selector.required:
        key, _, value = term.partition("=")
        if term in _OPPOSITES:
            without.add(_OPPOSITES[term])
        elif key in ("d", "dtype") and value:
            without.update(need for need in needs if need.startswith(f"{key}=") and need != term)
    return frozenset(without.intersection(needs))
