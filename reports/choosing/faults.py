"""The faults of one row: those that its runs show, and the known ones that name it though its runs missed them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Protocol

from attn_conformance.cases.selector import Selector
from attn_conformance.reports.causes import Cause, title_of
from attn_conformance.reports.choosing.needs import OPTIONS, FaultNote, Needs, Rank, asked_by
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.marks import LOOKS, Mark, mark_of
from attn_conformance.reports.records import BROKEN, BackendInfo, Known, Verdict
from attn_conformance.reports.releases import with_library
from attn_conformance.reports.rows import Row
from attn_conformance.reports.text import abridged, web_link
from attn_conformance.reports.traits import is_everyday, traits_of

_LONGEST_TITLE = 300  # characters


class Deviation(Protocol):
    """An entry of an expectations file, which this package does not read itself."""

    @property
    def known(self) -> Known: ...
    @property
    def clauses(self) -> Sequence[str]: ...
    @property
    def cases(self) -> Sequence[Selector]: ...
    def covers(self, verdict: Verdict) -> bool: ...


DeviationsOf = Callable[[BackendInfo], Sequence[Deviation]]


@dataclass
class RowFault:
    title: str
    mark: Mark
    known: Known | None
    library: str
    # Each way in which it can show: what the reader must need of the results, and what the call must have.
    ways: set[tuple[Needs, Selector]] = field(default_factory=set)
    clauses: set[Clause] = field(default_factory=set)
    failures: list[Verdict] = field(default_factory=list)
    card: tuple[str, str] | None = None

    @property
    def is_unusual(self) -> bool:
        if self.known and self.known.sent is not None:
            return not self.known.sent
        return bool(self.failures) and not any(is_everyday(verdict.case) for verdict in self.failures)

    @property
    def lies_in_backward(self) -> bool:
        """If it spoils only gradients, then its crashes and overruns are of that pass too."""
        spoilt = [clause for clause in self.clauses - {Clause.ISOLATION} if clause.declared.of_results]
        return bool(spoilt) and all("backward" in asked_by(clause) for clause in spoilt)

    @property
    def rank(self) -> Rank:
        return Rank.SAFE if self.is_unusual else self.rank_where_met

    @property
    def rank_where_met(self) -> Rank:
        leaves_results_right = self.clauses == {Clause.BOUNDS}
        return Rank.CAVEAT if self.mark == Mark.CONVENTION or leaves_results_right else Rank.FAULTY

    def note(self, seen: str, *, is_unusual: bool) -> FaultNote:
        """`seen` says where it showed, if it did."""
        known = self.known
        sentences = [f"{LOOKS[self.mark].label.capitalize()}.", seen, known.trigger if known else ""]
        if known and known.fixed:
            sentences.append(f"Fixed in {with_library(known.fixed, self.library)}.")
        link = web_link(known.link) if known else None
        return FaultNote(self.mark, self.card, " ".join(filter(None, sentences)), link, is_unusual)


def faults_of_row(rows: Sequence[Row], deviations: Sequence[Deviation], cards: Mapping[int, str]) -> list[RowFault]:
    """`rows` are of one backend and release. `cards` has the id of each cause's card, by the `id` of the cause."""
    library = rows[0].info.library
    faults: dict[object, RowFault] = {}
    for entry in deviations:
        known = entry.known
        fault = faults.setdefault(known.identity, RowFault(_brief(known.headline), Mark(known.kind), known, library))
        clauses = [*map(Clause, entry.clauses)]
        fault.clauses.update(clauses)
        # Beside other clauses, `isolation` only says that the results which they judge change from call to call.
        telling = [clause for clause in clauses if clause != Clause.ISOLATION] or clauses
        fault.ways.update(product(map(asked_by, telling), entry.cases or [Selector.parse("")]))
    for fault in faults.values():
        if fault.lies_in_backward:
            fault.ways = {(asked | {"backward"}, selector) for asked, selector in fault.ways}

    by_words = {entry.known: entry for entry in deviations}
    for row in rows:
        for cause in row.causes:
            first = cause.smallest
            if first.outcome not in BROKEN:  # an error is the suite's own
                continue
            card = cards[id(cause)]
            entry_of_it = (first.known and by_words.get(first.known)) or _entry_of(first, deviations)
            own = RowFault(_brief(title_of(first)), mark_of(first), first.known, library)
            fault = faults[entry_of_it.known.identity] if entry_of_it else faults.setdefault(card, own)
            fault.failures += [verdict for part in cause.parts for verdict in part.verdicts]
            fault.card = fault.card or (row.key, card)
            if not entry_of_it:
                _add_ways(fault, cause)
    return sorted(faults.values(), key=lambda fault: (-fault.rank, list(Mark).index(fault.mark), fault.title))


def _entry_of(failure: Verdict, deviations: Iterable[Deviation]) -> Deviation | None:
    """Results that an earlier suite labelled have its words for a fault, so the entry is found by what it covers."""
    return next((entry for entry in deviations if failure.known and entry.covers(failure)), None)


def _add_ways(fault: RowFault, cause: Cause) -> None:
    """Only an option that all its cases have can rule it out. The corpus tries few dtypes and dims on each edge."""
    for part in cause.parts:
        shared = frozenset(OPTIONS).intersection(*map(traits_of, part.cases))
        fault.clauses.update(part.clauses)
        fault.ways.update((asked_by(clause), Selector(shared, frozenset())) for clause in part.clauses)


def _brief(title: str) -> str:
    return abridged(title, _LONGEST_TITLE)
