"""Whether a run proves what it seems to: the ways in which it could be green by accident."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from attn_conformance.cases import revisions
from attn_conformance.cases.selector import terms
from attn_conformance.gate import lock
from attn_conformance.gate.entry_index import Index
from attn_conformance.gate.expectations import Entry
from attn_conformance.reports import allowances
from attn_conformance.reports.causes import case_of, size_of
from attn_conformance.reports.records import DECLINED, DIED, BackendInfo, Outcome, Reason, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.reports.text import plural

# The exit status that a remark calls for, and its words.
Remark = tuple[int, str]
NOTE = 0
RED = 1
NO_VERDICT = 2


def is_miswired(verdict: Verdict, backend: BackendInfo) -> bool:
    """An error in a user's kernel is a fault of its wiring, such as a wrong shape, and not a finding."""
    return verdict.outcome == Outcome.ERROR and not backend.built_in


def of_run(run: Run, unexpected: list[Verdict]) -> Iterator[Remark]:
    header = run.header
    backends = {backend.name: backend for backend in header.backends}
    yield from ((NOTE, f"{backend.name}: {warning}") for backend in header.backends for warning in backend.warnings)
    miswired = {v.backend: v for v in reversed(unexpected) if is_miswired(v, backends[v.backend])}
    yield from ((NO_VERDICT, f"{name} cannot be tested: {v.message} (on {v.case})") for name, v in miswired.items())
    yield from _of_sizes(run.verdicts)
    if run.closing is None:
        yield NO_VERDICT, "the run is partial; finish it with --resume"
        return
    died = {verdict.backend for verdict in unexpected if verdict.outcome in DIED}
    for name, reason in run.closing.abandoned.items():
        if name not in miswired:
            yield RED if name in died else NO_VERDICT, f"{name}: {reason}"
    if header.shard:
        yield (
            NOTE,
            f"this is shard {header.shard[0]}/{header.shard[1]}; `report --gate` on all of them rules on the whole",
        )
    elif not run.partial:
        yield from _unchecked(run)


def _of_sizes(verdicts: list[Verdict]) -> Iterator[Remark]:
    too_large = defaultdict[str, dict[str, str]](dict)
    sampled = defaultdict[str, set[str]](set)
    for verdict in (verdict for verdict in verdicts if verdict.message):
        if verdict.outcome in DECLINED and verdict.message.startswith(Reason.TOO_LARGE.phrase):
            too_large[verdict.backend][verdict.case] = verdict.message
        elif Reason.SAMPLED.phrase in verdict.message:
            sampled[verdict.backend].add(verdict.case)
    for name, cases in too_large.items():
        case = min(cases, key=size_of)
        yield NOTE, f"{name} was not given {plural(len(cases), 'case')} for lack of memory; {case} {cases[case]}"
    for name, ids in sampled.items():
        yield NOTE, f"{name} was {Reason.SAMPLED.phrase} of the queries in {plural(len(ids), 'case')}"


def _unchecked(run: Run) -> Iterator[Remark]:
    header = run.header
    judged = defaultdict(set)
    for verdict in run.verdicts:
        if verdict.outcome not in DECLINED:
            judged[verdict.backend].add(verdict.case)
    if not judged:
        yield NO_VERDICT, f"nothing was checked: {_why(run.verdicts)}"
    if not judged or header.model:  # a model's run has stricter rules of its own
        return
    whole = header.profile and not header.filters
    skipped = []
    for backend in (backend for backend in header.backends if not backend.absent):
        own = whole and not backend.built_in
        if backend.name not in judged and own:
            why = _why([verdict for verdict in run.verdicts if verdict.backend == backend.name])
            yield NO_VERDICT, f"nothing was checked on {backend.name}: {why}"
        elif backend.name not in judged:
            skipped.append(backend.name)
        elif own:
            tried = set[str]().union(*(terms(case_of(case)) for case in judged[backend.name]))
            if idle := ", ".join(term for term in backend.declares if term not in tried):
                yield NOTE, f"{backend.name} declares {idle}, which no case of this run exercised; --cases adds some"
    if skipped:
        yield NOTE, f"nothing in this selection was checked on {', '.join(skipped)}"


def _why(verdicts: list[Verdict]) -> str:
    reasons = Counter(f"{verdict.backend}: {verdict.message}" for verdict in verdicts).most_common(3)
    return "; ".join(reason for reason, _ in reasons) or "no selected case exercises the selected clauses"


def near_misses(entries: list[Entry], backends: Sequence[BackendInfo], unexpected: list[Verdict]) -> Iterator[Remark]:
    """Entries that would cover a failure but for their backend's name. Any name is valid, so parsing cannot tell."""
    names = [backend.name for backend in backends]
    strays = Index(e for e in entries if not any(fnmatchcase(n.lower(), g.lower()) for n in names for g in e.backends))
    failing = defaultdict(set)
    for verdict in unexpected:
        for entry in strays.covering(verdict):
            failing[entry].add(verdict.backend)
    for entry in strays.entries:
        for meant in get_close_matches(entry.backends[0], sorted(failing[entry]), n=1):
            yield NOTE, f"{entry.place}: no backend here is called {entry.backends[0]!r}; did you mean {meant!r}?"


def of_lock(run: Run, locks: list[lock.Locked], asked: Sequence[str]) -> Iterator[Remark]:
    header = run.header
    for name, locked in {locked.name: locked for locked in locks}.items():
        backend = next((backend for backend in header.backends if backend.name == name), None)
        if backend and backend.absent:
            yield NO_VERDICT, f"{name} was accepted, and now cannot run: {backend.absent}"
        elif locked.is_gone_from(header.backends):
            yield RED, f"{name} was accepted, and {locked.library} no longer defines it"
        elif backend is None:
            wanted = any(fnmatchcase(name, pattern) for pattern in asked)
            yield NO_VERDICT if wanted else NOTE, f"{name} was accepted, and is not in this run; --backend chooses"
    for backend, verdicts in run.by_backend():
        yield from _of_backend(run, backend, lock.find(locks, backend), verdicts)


def _of_backend(
    run: Run, backend: BackendInfo, locked: lock.Locked | None, verdicts: list[Verdict]
) -> Iterator[Remark]:
    name = backend.name
    header = run.header
    cases = len({verdict.case for verdict in verdicts})
    if locked is None:
        yield NOTE, f"{name} is not in the lock, so nothing guards its coverage until you `accept`"
        return
    accepted = (v for v in verdicts if locked.outcomes(v.case).get(v.clause) not in (None, *DECLINED))
    if gained := allowances.gained(locked.allowances, backend, accepted):
        if locked.revision < allowances.RECORDED_SINCE:
            yield NOTE, f"{name} has a wider budget for {gained}; its lock is too old to say whether it always had"
        else:
            yield RED, f"{name} has a wider budget than was accepted, for {gained}; `accept` if that is meant"
    if locked.arch != backend.arch:
        yield NOTE, f"{name} was never accepted on {backend.arch}, so it is held to its outcomes on {locked.arch}"
    if locked.revision > min(header.revision, revisions.REVISION):
        yield NO_VERDICT, f"{name} was accepted with a newer suite; upgrade attn-conformance, and run again"
    elif locked.revision < header.revision:
        yield (
            NOTE,
            f"{name} was accepted at revision {locked.revision} of the suite; `accept` moves it to {header.revision}",
        )
    elif cases < len(locked.cases) and not (header.filters or header.shard or run.partial):
        yield NOTE, f"{name} was accepted on {len(locked.cases):,} cases, and this run has {cases:,}"
