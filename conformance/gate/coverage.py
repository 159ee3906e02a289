"""Whether a run proves what it seems to: the ways in which it could be green by accident."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from attn_conformance.cases.revisions import REVISION
from attn_conformance.gate import evidence, lock
from attn_conformance.gate.entry_index import Index
from attn_conformance.gate.expectations import Entry
from attn_conformance.gate.remarks import Remark, no_verdict, note, red
from attn_conformance.reports import allowances
from attn_conformance.reports.case_ids import size_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import DECLINED, DIED, BackendInfo, Outcome, Reason, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.reports.text import plural


def is_miswired(verdict: Verdict, backend: BackendInfo) -> bool:
    """An error in a user's kernel is a fault of its wiring, such as a wrong shape, and not a finding."""
    return verdict.outcome == Outcome.ERROR and not backend.built_in


def of_run(run: Run, unexpected: list[Verdict]) -> Iterator[Remark]:
    header = run.header
    backends = {backend.name: backend for backend in header.backends}
    for backend in header.backends:
        yield from (note(f"{backend.name}: {warning}") for warning in backend.warnings)

    miswired: dict[str, Verdict] = {}
    for verdict in unexpected:
        if is_miswired(verdict, backends[verdict.backend]):
            miswired.setdefault(verdict.backend, verdict)
    for name, verdict in miswired.items():
        where = "" if verdict.case in verdict.message else f" (on {verdict.case})"
        yield no_verdict(f"{name} cannot be tested: {verdict.message}{where}")

    yield from _of_sizes(run.verdicts)
    if run.closing is None:
        yield no_verdict("the run is partial; finish it with --resume")
        return
    died = {verdict.backend for verdict in unexpected if verdict.outcome in DIED}
    for name, reason in run.closing.abandoned.items():
        if name not in miswired:
            yield red(f"{name}: {reason}") if name in died else no_verdict(f"{name}: {reason}")
    if header.shard:
        index, count = header.shard
        yield note(f"this is shard {index}/{count}; `report --gate` on all of them rules on the whole")
    elif run.is_whole:
        failing = {verdict.backend for verdict in unexpected}
        yield from _unchecked(run, failing)
        yield from _unjudged_clauses(run, failing)


def _of_sizes(verdicts: list[Verdict]) -> Iterator[Remark]:
    too_large: dict[str, dict[str, str]] = defaultdict(dict)
    sampled: dict[str, set[str]] = defaultdict(set)
    for verdict in verdicts:
        if verdict.reason == Reason.TOO_LARGE:
            too_large[verdict.backend][verdict.case] = verdict.message
        elif verdict.reason == Reason.SAMPLED:
            sampled[verdict.backend].add(verdict.case)
    for name, messages in too_large.items():
        case = min(messages, key=size_of)
        yield note(f"{name} was not given {plural(len(messages), 'case')} for lack of memory; {case} {messages[case]}")
    for name, cases in sampled.items():
        yield note(f"{name} was {Reason.SAMPLED.phrase} of the queries in {plural(len(cases), 'case')}")


def _unchecked(run: Run, failing: set[str]) -> Iterator[Remark]:
    header = run.header
    judged = {verdict.backend for verdict in run.verdicts if verdict.outcome not in DECLINED}
    if not judged:
        yield no_verdict(f"nothing was checked: {_why_declined(header.backends, run.verdicts)}")
        return
    if header.model:  # a model's run has stricter rules of its own
        return
    is_whole = bool(header.profile) and not header.filters
    skipped = []
    for backend, verdicts in run.by_backend():
        must_be_judged = is_whole and not backend.built_in
        if backend.name not in judged and must_be_judged:
            yield no_verdict(f"nothing was checked on {backend.name}: {_why_declined([backend], verdicts)}")
        elif backend.name not in judged:
            skipped.append(backend.name)
        elif must_be_judged:
            yield from evidence.of_declarations(backend, verdicts, is_failing=backend.name in failing)
    if skipped:
        yield note(f"nothing in this selection was checked on {', '.join(skipped)}")


def _why_declined(backends: Sequence[BackendInfo], verdicts: list[Verdict]) -> str:
    """First why even a plain case was lost. As they stand, most cases are declined for some lesser reason."""
    reasons = [
        f"{backend.name}: {aims.why_lost}"
        for backend in backends
        for aims in backend.aims
        if aims.family == "ordinary" and not aims.asked
    ]
    commonest = Counter(f"{verdict.backend}: {verdict.message}" for verdict in verdicts).most_common(3)
    reasons += [reason for reason, _ in commonest]
    return "; ".join(list(dict.fromkeys(reasons))[:3]) or "no selected case exercises the selected clauses"


def _unjudged_clauses(run: Run, failing: set[str]) -> Iterator[Remark]:
    """The corpus has blunt cases on purpose. A clause that met no other has not been judged.

    A backend in `failing` is red whatever such a clause would have shown, so its run keeps that verdict.
    """
    for backend, verdicts in run.by_backend():
        unjudged: dict[Clause, list[Verdict]] = defaultdict(list)
        judged = set()
        for verdict in verdicts:
            if verdict.outcome == Outcome.UNJUDGED:
                unjudged[verdict.clause].append(verdict)
            elif verdict.outcome not in DECLINED:
                judged.add(verdict.clause)
        never = [clause for clause in Clause if clause in unjudged and clause not in judged]
        if not never:
            continue
        first = min(unjudged[never[0]], key=lambda verdict: size_of(verdict.case))
        clauses = ", ".join(f"`{clause}`" for clause in never)
        said = (
            f"{backend.name} was not judged on {clauses} in any case of this run; add a case with ordinary logits"
            f" and values. On {first.case}: {first.message}"
        )
        yield note(said) if backend.name in failing else no_verdict(said)


def near_misses(entries: list[Entry], backends: Sequence[BackendInfo], unexpected: list[Verdict]) -> Iterator[Remark]:
    """Entries that would cover a failure but for their backend's name. Any name is valid, so parsing cannot tell."""
    strays = Index(entry for entry in entries if not any(entry.matches_name(backend.name) for backend in backends))
    failing = defaultdict(set)
    for verdict in unexpected:
        for entry in strays.covering(verdict):
            failing[entry].add(verdict.backend)
    for entry in strays.entries:
        given = entry.backends[0]
        for meant in get_close_matches(given, sorted(failing[entry]), n=1):
            yield note(f"{entry.place}: no backend here is called {given!r}; did you mean {meant!r}?")


def of_lock(run: Run, locks: list[lock.Locked], asked: Sequence[str]) -> Iterator[Remark]:
    backends = {backend.name: backend for backend in run.header.backends}
    for name, locked in {locked.name: locked for locked in locks}.items():
        backend = backends.get(name)
        if backend and backend.absent:
            yield no_verdict(f"{name} was accepted, and now cannot run: {backend.absent}")
        elif locked.is_gone_from(run.header.backends):
            yield red(f"{name} was accepted, and {locked.library} no longer defines it")
        elif backend is None:
            said = f"{name} was accepted, and is not in this run; --backend chooses"
            yield no_verdict(said) if any(fnmatchcase(name, pattern) for pattern in asked) else note(said)
    for backend, verdicts in run.by_backend():
        if own := lock.find(locks, backend):
            yield from _of_budget(backend, own, verdicts)
            yield from evidence.of_narrowing(run.header, backend, own)
            yield from _of_locked_backend(run, backend, own, verdicts)
        else:
            yield note(f"{backend.name} is not in the lock, so nothing guards its coverage until you `accept`")


def _of_budget(backend: BackendInfo, locked: lock.Locked, verdicts: list[Verdict]) -> Iterator[Remark]:
    gained = locked.wider_budget(backend, verdicts)
    if gained and locked.revision < allowances.RECORDED_SINCE:
        yield note(f"{backend.name} has a wider budget for {gained}; its lock is too old to say whether it always had")
    elif gained:
        yield red(f"{backend.name} has a wider budget than was accepted, for {gained}; `accept` if that is meant")


def _of_locked_backend(
    run: Run, backend: BackendInfo, locked: lock.Locked, verdicts: list[Verdict]
) -> Iterator[Remark]:
    name = backend.name
    header = run.header
    cases = len({verdict.case for verdict in verdicts})
    is_whole = run.is_whole and not (header.filters or header.shard)
    if locked.arch != backend.arch:
        yield note(f"{name} was never accepted on {backend.arch}, so it is held to its outcomes on {locked.arch}")
    if locked.revision > min(header.revision, REVISION):
        yield no_verdict(f"{name} was accepted with a newer suite; upgrade attn-conformance, and run again")
    elif locked.revision < header.revision:
        said = f"{name} was accepted at revision {locked.revision} of the suite; `accept` moves it to {header.revision}"
        if any(verdict.known and verdict.error and not _has_size(locked, verdict) for verdict in verdicts):
            said += ", and records how large each accepted error is. Until then one can grow unseen"
        yield note(said)
    elif is_whole and cases < len(locked.cases) and header.profile not in locked.aims:
        yield note(f"{name} was accepted on {len(locked.cases):,} cases, and this run has {cases:,}")


def _has_size(locked: lock.Locked, verdict: Verdict) -> bool:
    held = locked.held(verdict.case).get(verdict.clause)
    return held is None or held.size.is_known
