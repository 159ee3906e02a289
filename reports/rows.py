"""The rows of the matrix: each backend of each run, with all that qualifies its results."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from statistics import median
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.causes import Cause
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.joining import faults_of
from attn_conformance.reports.marks import TROUBLE, Bucket, buckets_of, mark_of
from attn_conformance.reports.phases import title
from attn_conformance.reports.records import DECLINED, BackendInfo, Header, Outcome, Reason, Verdict
from attn_conformance.reports.results import Run


class Label(NamedTuple):
    word: str
    detail: str


@dataclass(eq=False)
class Row:
    info: BackendInfo
    run: Run
    run_number: int  # from 1
    verdicts: list[Verdict]
    repeated: bool = False  # another run has the same name, version and device

    @property
    def key(self) -> str:
        """Names the row in links, which outlive a rebuild with more runs."""
        info = self.info
        parts = (info.name, info.version, info.device, self.model, self.repeated and f"run{self.run_number}")
        return "@".join(part for part in parts if part)

    @property
    def model(self) -> str:
        """The name of the model whose calls it ran, if it ran those."""
        return self.run.header.model.name if self.run.header.model else ""

    @property
    def release(self) -> tuple[object, ...]:
        """Equal for the runs of one backend's same code."""
        info = self.info
        return info.name, info.arch, info.version, info.commit, info.underneath_release

    @property
    def alone(self) -> Run:
        """Its run, without the other backends."""
        return replace(self.run, header=replace(self.run.header, backends=(self.info,)), verdicts=self.verdicts)

    @property
    def date(self) -> str:
        return self.run.header.started[:10]

    @property
    def facts(self) -> list[str]:
        return [fact for fact in (self.info.version, self.info.device, self.date, self.model) if fact]

    @cached_property
    def has_lse(self) -> bool:
        """A user's kernel is declared with a log base whether or not it turns out to return an LSE."""
        on_lse = [verdict for verdict in self.verdicts if verdict.clause == Clause.LSE]
        never = any(v.reason == Reason.NO_LSE for v in on_lse) and all(v.outcome in DECLINED for v in on_lse)
        return self.info.lse_base is not None and not never

    @cached_property
    def only_merges(self) -> bool:
        """A library's merge op is given an LSE, and computes no attention."""
        return any(v.reason == Reason.ONLY_MERGES for v in self.verdicts)

    @cached_property
    def measured_error(self) -> str:
        """The RMS error of its passes, for a kernel that rounds to int8. People choose such a kernel by it."""
        errors = {v.case: v.measured for v in self.verdicts if v.measured is not None and v.outcome == Outcome.PASS}
        if not errors:
            return ""
        said = f"median {median(errors.values()):.1%}, worst {max(errors.values()):.1%}"
        is_stored = any(case_of(case).kv_format for case in errors)
        return f"{said}, without what the stored format loses" if is_stored else said

    @cached_property
    def causes(self) -> list[Cause]:
        return faults_of(verdict for verdict in self.verdicts if mark_of(verdict) in TROUBLE)

    @cached_property
    def buckets(self) -> list[Bucket]:
        return buckets_of(self.verdicts, self.causes)

    @property
    def labels(self) -> list[Label]:
        closing = self.run.closing
        labels = [Label("private", "the entry point is not public API")] if self.info.private else []
        if closing is None:
            labels.append(Label("partial", "the run did not finish"))
        elif self.info.name in closing.abandoned:
            labels.append(Label("partial", closing.abandoned[self.info.name]))
        elif self.run.stopped_early:
            labels.append(Label("stopped", "the run ended at its first red case"))
        labels += scope(self.run.header)
        if self.repeated:
            labels.append(Label(f"run {self.run_number}", "another run has the same backend, version and device"))
        return labels


class RowGroup(NamedTuple):
    """The rows of one library on one architecture."""

    library: str
    shared: list[str]  # the facts that hold for every row, to be said once
    rows: list[Row]


def scope(header: Header) -> list[Label]:
    """How a run differs from a whole run of the standard profile."""
    labels = []
    if header.command == "fuzz":
        labels.append(Label("fuzz", "cases found by search, not the fixed corpus"))
    elif header.profile not in (None, "standard"):
        labels.append(Label(str(header.profile), f"the {header.profile} profile"))
    if header.model:
        labels.append(Label("model", f"the shapes of {title(header.model)}"))
    if header.shard:
        labels.append(Label("shard {}/{}".format(*header.shard), "one part of a run"))
    filters = {key: values for key, values in header.filters.items() if values and key not in ("seed", "model")}
    if filters:
        narrowed = "; ".join(f"{key} {_some(values)}" for key, values in sorted(filters.items()))
        labels.append(Label("filtered", f"only {narrowed}"))
    return labels


def rows_of(runs: Sequence[Run]) -> list[Row]:
    """Grouped by library and architecture, with models' runs last. A backend's runs go by release, then by time."""
    rows = [Row(b, run, n, verdicts) for n, run in enumerate(runs, 1) for b, verdicts in run.by_backend()]
    keys = Counter(row.key for row in rows)
    for row in rows:
        row.repeated = keys[row.key] > 1
    libraries = [row.info.library for row in rows]
    archs = [row.info.arch for row in rows]

    def place(row: Row) -> tuple[object, ...]:
        info = row.info
        section = row.model.lower(), libraries.index(info.library), archs.index(info.arch)
        return *section, info.private, info.name, _age(row)

    return sorted(rows, key=place)


def sections_of(rows: Sequence[Row]) -> list[RowGroup]:
    sections = []
    for (library, *_), members in groupby(rows, lambda row: (row.info.library, row.info.arch, row.model)):
        group = list(members)
        shared = [fact for fact in group[0].facts if all(fact in row.facts for row in group)]
        sections.append(RowGroup(library, shared, group))
    return sections


def absent_of(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The names of the backends that no run could use, by reason."""
    backends = [backend for run in runs for backend in run.header.backends]
    seen = {backend.name for backend in backends if backend.absent is None}
    reasons: dict[str, list[str]] = {}
    for backend in backends:
        if backend.name not in seen:
            seen.add(backend.name)
            reasons.setdefault(backend.absent or "no reason given", []).append(backend.name)
    return reasons


def predecessors(rows: Sequence[Row]) -> list[tuple[Row, Row]]:
    """Each row with the run of its backend that comes before it, on the same device if there is one."""
    pairs = []
    oldest_first = sorted(rows, key=_age)  # the rows of two kernel files lie apart, though they declare one name
    for new in rows:
        before = oldest_first[: oldest_first.index(new)]
        earlier = [old for old in reversed(before) if _can_be_compared(old, new)]
        if earlier:
            pairs.append((next((old for old in earlier if old.info.device == new.info.device), earlier[0]), new))
    return pairs


def _can_be_compared(old: Row, new: Row) -> bool:
    """Two runs of what looks like the same code are compared too, if they ran the same cases: a digest misses much."""
    before = old.run.header
    after = new.run.header
    if (old.info.name, old.info.arch) != (new.info.name, new.info.arch):
        return False
    if (before.command, old.model) != (after.command, new.model):
        return False
    return old.release != new.release or (after.command == "run" and before.selection == after.selection)


def _age(row: Row) -> tuple[object, ...]:
    return _release_order(row), row.run.header.started


def _release_order(row: Row) -> tuple[Version, ...]:
    """The digest of a user's kernel may look like a version, and orders nothing."""
    if not row.info.built_in and re.fullmatch("[0-9a-f]{8}", row.info.version or ""):
        return ()
    return _version(row.info.version), _version(row.info.underneath_release.rpartition(" ")[2])


def _version(text: str | None) -> Version:
    try:
        return Version(Version(text or "0").public)  # what follows a + names a build or a commit
    except InvalidVersion:
        return Version("0")


def _some(values: list[str]) -> str:
    named = " or ".join(values[:3])
    return f"{named} or {len(values) - 3:,} more" if len(values) > 3 else named
