"""Joins the causes of all rows into distinct faults, and puts those that matter most first."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from attn_conformance.reports.across_backends import identity, same_faults
from attn_conformance.reports.case_ids import size_of
from attn_conformance.reports.causes import Cause, title_of
from attn_conformance.reports.marks import Mark, mark_of
from attn_conformance.reports.records import DIED, Known, Outcome, Verdict
from attn_conformance.reports.releases import with_library
from attn_conformance.reports.rows import Row
from attn_conformance.reports.traits import is_everyday
from attn_conformance.reports.triggers import trigger_of

TIERS = (
    "Silent wrong answers on inputs that models send",
    "Crashes and other faults on inputs that models send",
    "Faults on inputs that models do not send",
    "Differences of convention",
    "Errors of the suite or an adapter",
)


class Sighting(NamedTuple):
    row: Row
    cause: Cause


@dataclass(frozen=True)
class SeenFault:
    """One fault, on every backend and version that has it."""

    id: str  # for links, which outlive a rebuild with more runs
    sightings: list[Sighting]

    @cached_property
    def verdicts(self) -> list[Verdict]:
        return [verdict for _, cause in self.sightings for part in cause.parts for verdict in part.verdicts]

    @cached_property
    def smallest(self) -> Verdict:
        return min((sighting.cause.smallest for sighting in self.sightings), key=lambda v: size_of(v.case))

    @cached_property
    def mark(self) -> Mark:
        """The worst. One fault can be a bug of a public function, and undocumented in a private op."""
        return min((mark_of(cause.smallest) for _, cause in self.sightings), key=list(Mark).index)

    @cached_property
    def entries(self) -> list[tuple[str, Known]]:
        """The known deviations that cover it, each with its library."""
        labelled = ((row.info.library, v.known) for row, cause in self.sightings for v in cause.verdicts if v.known)
        return [*dict.fromkeys(labelled)]

    @property
    def fixed_in(self) -> list[str]:
        return [*dict.fromkeys(with_library(known.fixed, library) for library, known in self.entries if known.fixed)]

    @property
    def is_fixed(self) -> bool:
        """Whether each library that has it has a later release that does not."""
        return bool(self.entries) and all(known.fixed for _, known in self.entries)

    @property
    def title(self) -> str:
        return title_of(self.smallest)

    @cached_property
    def tier(self) -> int:
        """Its place in `TIERS`."""
        if self.mark in (Mark.CONVENTION, Mark.ERROR):
            return 3 if self.mark == Mark.CONVENTION else 4
        known = self.smallest.known
        if known and known.sent is not None:
            everyday = self.verdicts if known.sent else []
        else:
            everyday = [verdict for verdict in self.verdicts if is_everyday(verdict.case)]
        if any(v.outcome not in DIED and v.clause.declared.of_results for v in everyday):
            return 0
        return 1 if everyday else 2

    @property
    def trigger(self) -> str:
        """Its entry's own. Failing that, what the failing cases have in common, and how many like them fail."""
        known = self.smallest.known
        if known and known.trigger:
            return known.trigger
        sure = [verdict for _, cause in self.sightings for verdict in cause.verdicts]
        failed = {verdict.case for verdict in sure}
        clauses = {clause for _, cause in self.sightings for clause in cause.first_clauses}
        passed = {
            verdict.case
            for row, _ in self.sightings
            for bucket in row.buckets
            if bucket.clause in clauses and bucket.smallest.outcome == Outcome.PASS
            for verdict in bucket.verdicts
        } - failed
        return str(trigger_of(failed, passed, self.title, clauses))


def findings_of(rows: Sequence[Row]) -> list[SeenFault]:
    findings = []
    for group in same_faults((row.info, cause, Sighting(row, cause)) for row in rows for cause in row.causes):
        digest = hashlib.sha256(ascii(identity(group[0].cause)).encode())
        findings.append(SeenFault(digest.hexdigest()[:10], group))
    return sorted(findings, key=_place)


def _place(finding: SeenFault) -> tuple[int, ...]:
    gravity = max(cause.gravity for _, cause in finding.sightings)
    mark = list(Mark).index(finding.mark)
    return finding.tier, finding.is_fixed, mark, -gravity, -len(finding.sightings), -len(finding.verdicts)
