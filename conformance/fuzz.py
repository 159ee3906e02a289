"""Searches for failures with Hypothesis, and shrinks one of each kind."""

import math
import tempfile
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis.configuration import set_hypothesis_home_dir

from attn_conformance.cases import Case, strategies
from attn_conformance.reports.case_ids import size_of
from attn_conformance.reports.records import BROKEN, DECLINED, Outcome, Verdict
from attn_conformance.runner import messages
from attn_conformance.runner.agenda import ask_to_fit
from attn_conformance.runner.describe import Description
from attn_conformance.runner.session import Session
from attn_conformance.shrink import smallest

BATCH = 60
# What shrinking one finding may spend. Counts rather than seconds, so that a seed always gives the same finding.
SHRINK_CALLS = 400
TIMEOUT_COST = 100
GPU_CRASH_COST = 25  # a new CUDA context takes seconds
SHRINK_COMPILES = 2

FailureKind = tuple[object, ...]  # as `Verdict.failure_kind` gives it


class _Tried(NamedTuple):
    """What became of one case."""

    score: float  # what the search steers toward
    failures: set[FailureKind]
    outcomes: set[Outcome]  # of those failures


class _Found(Exception):
    """The failure being shrunk is there."""


class _Enough(BaseException):
    """Stops Hypothesis at once."""


class Fuzzer:
    """The search on one backend."""

    def __init__(
        self, session: Session, backend: Description, *, seed: int, record: Callable[[list[Verdict]], None]
    ) -> None:
        self.session = session
        self.backend = backend
        self.seed = seed
        self.record = record
        self.name = backend.info.name
        limit = strategies.CPU_LIMIT if backend.info.arch == "cpu" else strategies.GPU_LIMIT
        self.domain = ask_to_fit(session.pool.workers[backend.source], [self.name])[self.name].domain
        self.strategy = strategies.cases(self.domain, few_variants=backend.compiles, limit=limit)
        self.findings: dict[FailureKind, Verdict] = {}  # the smallest case of each
        self.judged = 0
        self._batches = 0
        self.tried: dict[Case, _Tried] = {}
        self._compiled: set[Hashable] = set()

    def batch(self, enough: Callable[[], bool]) -> None:
        """Draws a batch of cases, then shrinks each new kind of failure among them."""
        self._batches += 1
        before = set(self.findings)

        def search(case: Case) -> None:
            if enough() or self.name in self.session.abandoned:
                raise _Enough
            hypothesis.target(self._judge(case).score)

        self._explore(search, shrink=False)
        for kind in [kind for kind in self.findings if kind not in before]:
            self._shrink(kind)

    def shrink_case(self, case: Case, report: Callable[[Case], None]) -> None:
        """Shrinks each kind of failure of a case that the search did not draw."""
        report(case)
        for kind in sorted(self._judge(case).failures, key=repr):
            self._shrink_by_axes(kind, report)

    def _shrink_by_axes(self, kind: FailureKind, report: Callable[[Case], None]) -> None:
        affordable = self._allowance()

        def fails(case: Case) -> bool:
            report(case)
            return affordable(case) and kind in self.tried[case].failures

        with suppress(_Enough):
            smallest(Case.parse(self.findings[kind].case), fails, self.domain)

    def _shrink(self, kind: FailureKind) -> None:
        """Replays the batch, which costs no kernel call, and this time lets Hypothesis see the failure."""
        affordable = self._allowance()

        def fail_on_kind(case: Case) -> None:
            if affordable(case):
                tried = self.tried[case]
                hypothesis.target(tried.score)
                if kind in tried.failures:
                    raise _Found

        self._explore(fail_on_kind, shrink=True)

    def _allowance(self) -> Callable[[Case], bool]:
        """For one finding: a function that has a case judged, unless that takes a compilation too many."""
        calls = 0
        most_compiled = len(self._compiled) + SHRINK_COMPILES
        costs = {Outcome.TIMEOUT: TIMEOUT_COST}
        if self.backend.info.arch != "cpu":
            costs[Outcome.CRASH] = GPU_CRASH_COST

        def affordable(case: Case) -> bool:
            nonlocal calls
            if case in self.tried:
                return True
            if calls >= SHRINK_CALLS or self.name in self.session.abandoned:
                raise _Enough
            if len(self._compiled) >= most_compiled and self._variant(case) not in self._compiled:
                return False
            outcomes = self._judge(case).outcomes
            calls += max((costs.get(outcome, 1) for outcome in outcomes), default=1)
            return True

        return affordable

    def _explore(self, test: Callable[[Case], None], *, shrink: bool) -> None:
        # Hypothesis keeps state on the function that it is given, so each exploration gets a new one.
        def run(case: Case) -> None:
            test(case)

        phases = [Phase.generate, Phase.target]
        if shrink:
            phases.append(Phase.shrink)
        settings = hypothesis.settings(
            max_examples=BATCH,
            phases=phases,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
            report_multiple_bugs=False,
            derandomize=False,
        )
        search = hypothesis.given(self.strategy)(run)
        search = settings(search)
        search = hypothesis.seed(self.seed * 2**20 + self._batches)(search)
        with suppress(_Found, _Enough):
            search()

    def _variant(self, case: Case) -> Hashable:
        """A key that the cases of one compilation share."""
        if not self.backend.compiles:
            return None
        worker = self.session.pool.workers[self.backend.source]
        return tuple(worker.ask_adapter(messages.Variants(self.name, [case])))

    def _judge(self, case: Case) -> _Tried:
        if case in self.tried:
            return self.tried[case]
        self._compiled.add(self._variant(case))
        verdicts = self.session.judge(case, "fuzz", only=self.name)
        self.record(verdicts)
        if any(verdict.outcome not in DECLINED for verdict in verdicts):
            self.judged += 1
        failures = [verdict for verdict in verdicts if verdict.outcome in (*BROKEN, Outcome.ERROR)]
        for verdict in failures:
            best = self.findings.get(verdict.failure_kind)
            if best is None or size_of(verdict.case) < size_of(best.case):
                self.findings[verdict.failure_kind] = verdict
        # Steers toward the passing check that is nearest its budget. Rounded, so that noise does not steer.
        ratios = [verdict.ratio or 0 for verdict in verdicts if verdict.outcome == Outcome.PASS]
        self.tried[case] = _Tried(
            score=round(max(ratios, default=0), 1),
            failures={verdict.failure_kind for verdict in failures},
            outcomes={verdict.outcome for verdict in failures},
        )
        return self.tried[case]


def fuzz(
    session: Session,
    record: Callable[[list[Verdict]], None],
    report: Callable[[str, int, int, str], None],
    *,
    seconds: float = math.inf,
    examples: int | None = None,
    seed: int = 0,
) -> list[Fuzzer]:
    """Takes the backends in turn, a batch at a time. Shrinking that has begun is finished past the deadline."""
    if not Path(".hypothesis").exists():
        set_hypothesis_home_dir(Path(tempfile.gettempdir()) / "attn-conformance-hypothesis")
    fuzzers = [Fuzzer(session, backend, seed=seed, record=record) for backend in session.backends.values()]
    start = time.monotonic()

    def enough(fuzzer: Fuzzer) -> bool:
        spent = time.monotonic() - start
        judged = sum(each.judged for each in fuzzers)
        kinds = sum(len(each.findings) for each in fuzzers)
        note = f"; {judged:,} cases, {kinds} kinds of failure"
        # The count stays short of its total, because shrinking may follow.
        if examples:
            total = examples * len(fuzzers)
            report("fuzzing, cases", min(judged, total - 1), total, note)
        else:
            total = math.ceil(seconds)
            report("fuzzing, seconds", min(int(spent), total - 1), total, note)
        if examples and fuzzer.judged >= examples:
            return True
        return spent >= seconds and len(fuzzer.tried) >= 3  # each backend gets a start, however short the time

    def goes_on(fuzzer: Fuzzer) -> bool:
        declines_everything = not fuzzer.judged and len(fuzzer.tried) > 10 * BATCH
        return not (enough(fuzzer) or fuzzer.name in session.abandoned or declines_everything)

    # Ctrl-C is how an open-ended search is ended, so what it has found stands.
    with suppress(KeyboardInterrupt):
        while waiting := [*filter(goes_on, fuzzers)]:
            for fuzzer in waiting:
                fuzzer.batch(partial(enough, fuzzer))
    return fuzzers


def shrink_cases(
    session: Session,
    record: Callable[[list[Verdict]], None],
    report: Callable[[str, int, int, str], None],
    cases: Sequence[Case],
) -> list[Fuzzer]:
    """In place of a search. After Ctrl-C, the smallest cases so far stand."""
    fuzzers = [Fuzzer(session, backend, seed=0, record=record) for backend in session.backends.values()]
    turns = [*product(fuzzers, cases)]
    done = 0

    def at(case: Case) -> None:
        report("shrinking", done, len(turns), f"at {case.id:.100}")

    with suppress(KeyboardInterrupt):
        for fuzzer, case in turns:
            fuzzer.shrink_case(case, at)
            done += 1
    return fuzzers
