"""Joins the causes of all rows into distinct faults, and puts those that matter most first."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from attn_conformance.reports.across_backends import identity, same_faults
from attn_conformance.reports.causes import Cause, size_of, title_of
from attn_conformance.reports.clauses import PROPERTIES, Clause
from attn_conformance.reports.marks import Mark, mark_of
from attn_conformance.reports.records import DIED, Outcome, Verdict
from attn_conformance.reports.rows import Row
from attn_conformance.reports.text import plural
from attn_conformance.reports.traits import is_everyday, telling_words, trigger_words

TIERS = (
    "Silent wrong answers on inputs that models send",
    "Crashes and other faults on inputs that models send",
    "Faults on unusual inputs only",
    "Differences of convention",
    "Errors of the suite or an adapter",
)
_NOT_ANSWERS = (Clause.COMPLETES, Clause.BOUNDS, *PROPERTIES)
_ON_EMPTY_ROWS = {Clause.EMPTY_OUTPUT, Clause.EMPTY_LSE}


class Sighting(NamedTuple):
    row: Row
    cause: Cause


@dataclass(frozen=True)
class Finding:
    """One fault, on every backend and version that has it."""

    id: str  # for links, which outlive a rebuild with more runs
    sightings: list[Sighting]

    @cached_property
    def verdicts(self) -> list[Verdict]:
        return [verdict for _, cause in self.sightings for part in cause.parts for verdict in part.verdicts]

    @cached_property
    def smallest(self) -> Verdict:
        return min((sighting.cause.smallest for sighting in self.sightings), key=lambda v: size_of(v.case))

    @property
    def mark(self) -> Mark:
        return mark_of(self.smallest)

    @property
    def title(self) -> str:
        return title_of(self.smallest)

    @cached_property
    def tier(self) -> int:
        """Its place in `TIERS`."""
        if self.mark in (Mark.CONVENTION, Mark.ERROR):
            return 3 if self.mark == Mark.CONVENTION else 4
        everyday = [verdict for verdict in self.verdicts if is_everyday(verdict.case)]
        if any(v.outcome not in DIED and v.clause not in _NOT_ANSWERS for v in everyday):
            return 0
        return 1 if everyday else 2

    @property
    def trigger(self) -> str:
        """What the failing cases have in common, and how many of the cases like them fail."""
        sure = [verdict for _, cause in self.sightings for verdict in cause.verdicts]
        failed = {verdict.case for verdict in sure}
        clauses = {v.clause for v in sure if not v.follows} or {self.smallest.clause}
        passed = {
            verdict.case
            for row, _ in self.sightings
            for bucket in row.buckets
            if bucket.clause in clauses and bucket.smallest.outcome == Outcome.PASS
            for verdict in bucket.verdicts
        } - failed
        named = telling_words(failed, passed, self.title)
        words = ["a query that sees no key"] * (clauses <= _ON_EMPTY_ROWS) + named
        alike = len(failed) + sum(trigger_words(case).issuperset(named) for case in passed)
        if not words:
            return f"No feature stands out. Seen on {len(failed):,} of {plural(alike, 'case')} judged."
        listed = " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
        return f"Seen only with {listed}: on {len(failed):,} of {plural(alike, 'such case')}."


def findings_of(rows: Sequence[Row]) -> list[Finding]:
    groups = same_faults((row.info, cause, Sighting(row, cause)) for row in rows for cause in row.causes)
    findings = [
        Finding(hashlib.sha256(ascii(identity(group[0].cause)).encode()).hexdigest()[:10], group) for group in groups
    ]
    marks = list(Mark)
    return sorted(findings, key=lambda f: (f.tier, marks.index(f.mark), -len(f.sightings), -len(f.verdicts)))
