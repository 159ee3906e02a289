"""A run under pytest: one test for each case, across all backends."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, TextIO

import pytest

from attn_conformance.cases import Case
from attn_conformance.cases.compat import chdir
from attn_conformance.cases.user_input import InputError
from attn_conformance.collection import IS_LAST, RECORDS, is_ours
from attn_conformance.gate import stale_files, summary
from attn_conformance.gate.coverage import is_miswired
from attn_conformance.gate.ruling import Gate, Ruling
from attn_conformance.reports import results
from attn_conformance.reports.files import write_atomically
from attn_conformance.reports.records import DECLINED, Closing, Compiled, Header, Verdict
from attn_conformance.reports.text import log_text, one_line
from attn_conformance.runner import forkserver
from attn_conformance.runner.plan import Plan
from attn_conformance.runner.progress import Progress
from attn_conformance.runner.recorder import Recorder, Stopwatch, earlier_attempt, now
from attn_conformance.runner.smallest import as_if_in_turn
from attn_conformance.settings import NAMES, resolve, seconds


def _why_stopped(error: Exception) -> str:
    """Either way the exit status is 2, since 1 would say that a kernel is wrong."""
    if isinstance(error, InputError):
        return str(error)
    return one_line(f"the suite itself failed, which says nothing of the kernel: {type(error).__name__}: {error}")


class Suite:
    """Under xdist the workers call `test`, and the controller calls `receive`. Otherwise one process does both."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.folder = config.invocation_params.dir
        self.verbose = config.getoption("verbose") > 0
        self.error: str | None = None
        self._resources = ExitStack()
        self._tester: _Tester | None = None
        self._writer: _Collector | None = None
        self._error_was_shown = False
        options = {name: config.getoption(f"attn_{name}") for name in NAMES}
        self.settings = stale_files.as_given(options)
        try:
            with chdir(self.folder):  # here and below: the user's own tests and fixtures may change folder
                self.settings = resolve(options, self.folder)
                limit = config.getoption("attn_fuzz")
                self.fuzz_seconds = 0.0 if limit is None else seconds("--attn-fuzz", limit)
                if self.fuzz_seconds and options["model"]:
                    raise InputError("--attn-fuzz draws its own shapes, so it takes no --attn-model")
                self.seed = config.getoption("attn_seed") or 0
                self.plan = Plan.for_fuzzing(self.seed) if self.fuzz_seconds else Plan.of(self.settings)
                self.gate = Gate(self.settings, exact=not self.fuzz_seconds)
        except InputError as error:
            self.error = str(error)

    @property
    def stops_early(self) -> bool:
        return self.settings.fail_fast or bool(self.config.getoption("maxfail"))

    @property
    def tests(self) -> dict[str, Case | None]:
        """By test id. A run without cases still has one test, which does whatever there is to do."""
        if self.error:
            return {"settings": None}
        if not self.plan.cases:
            return {"fuzz" if self.fuzz_seconds else "empty-shard": None}
        return {case.id: case for case in self.plan.cases}

    def test(self, item: pytest.Item, case: Case | None) -> None:
        with chdir(self.folder):
            try:
                if self.error is None:
                    self._tester = self._tester or _Tester(self, item, self._resources)
                    return self._tester.test(item, case)
            except pytest.exit.Exception:
                raise
            except Exception as error:  # pytest's own failures and skips are no `Exception`
                self.error = _why_stopped(error)
        # What cannot run at all fails one test, not each.
        item.stash[RECORDS] = {"error": self.error}
        if self._error_was_shown:
            pytest.skip("attn-conformance cannot run")
        self._error_was_shown = True
        pytest.fail(log_text(self.error), pytrace=False)

    def receive(self, records: dict[str, Any]) -> None:
        self.error = self.error or records.get("error")
        try:
            if self.error is None:
                with chdir(self.folder):
                    self._writer = self._writer or _Collector(self, records, self._resources)
                    self._writer.add(records)
        except Exception as error:
            self.error = _why_stopped(error)

    def discard_earlier(self, *, failed: bool = False) -> None:
        with chdir(self.folder):
            stale_files.discard(self.settings, failed=failed)

    def finish(self) -> tuple[str, int]:
        """Closes everything. Returns what to print, and the gate's exit status."""
        with self._resources, chdir(self.folder):
            try:
                if self._writer and not self.error:
                    return self._writer.finish()
            except Exception as error:
                self.error = _why_stopped(error)
        # Bad settings do not matter to a run that left our tests out.
        reached = self._error_was_shown or self._tester or self.config.pluginmanager.has_plugin("dsession")
        if not (self.error and reached):
            return "", 0
        if not (self._writer or hasattr(self.config, "workerinput")):
            self.discard_earlier(failed=True)
        return f"error: {self.error}", 2


class _Tester:
    """Runs the kernels, and hangs each test's verdicts on its report."""

    def __init__(self, suite: Suite, item: pytest.Item, resources: ExitStack) -> None:
        forkserver.start()
        from attn_conformance.runner.agenda import draw_up
        from attn_conformance.runner.compile_order import start_ahead
        from attn_conformance.runner.pool import Pool
        from attn_conformance.runner.session import Session

        self.suite = suite
        settings = suite.settings
        plan = suite.plan
        pool = resources.enter_context(Pool(settings.backend, settings.timeout, settings.sanitize))
        pool.require()
        if not hasattr(suite.config, "workerinput"):
            start_ahead(pool, plan, failures_first=suite.stops_early)
        self._agenda = draw_up(plan, pool)
        self.session = Session(pool, suite.gate, plan.clauses, plan.named, agenda=self._agenda)
        chosen: list[Any] = [each for each in item.session.items if is_ours(each.path)]
        header = plan.header(pool.infos, "fuzz" if suite.fuzz_seconds else "run", pool.teams)
        if len(chosen) < len(plan.cases):
            filters = {**header.filters, "pytest": [f"{len(chosen)} selected"]}
            header = replace(header, cases=len(chosen), filters=filters)
        # Under xdist any test's report may be the first to arrive, so each carries this.
        self._of_the_run = {"header": results.encode(header), "tests": len(chosen)}
        self._resumed = defaultdict(list)  # by case, the verdicts of the run that is being finished
        takers = self._agenda.fitted_takers() if settings.resume else {}
        # This is large, so only the first report carries it. Those of one xdist worker arrive in order.
        self._unsent = {"takers": {case: sorted(names) for case, names in takers.items()}}
        attempt = earlier_attempt(Path(settings.out), header, takers) if settings.resume else None
        self._unscripted: list[Verdict] = []
        if attempt:
            for verdict in attempt.kept:
                self._resumed[verdict.case].append(verdict)
            self._unscripted = attempt.unscripted_failures(all_scripts=settings.all_scripts)
        self._own_unscripted: list[Verdict] = []  # of the tests that this process has had
        self._hinted: set[str] = set()
        self._log = resources.enter_context(_uncaptured_stderr(suite.config))
        self._miswired: set[str] = set()
        if not hasattr(suite.config, "workerinput"):  # an xdist worker cannot know which tests it will get
            self._put_in_order(item, chosen)

    def _put_in_order(self, current: pytest.Item, chosen: list[Any]) -> None:
        """Tests are collected before any kernel is loaded, so those still to come are sorted here, in their places."""
        from attn_conformance.runner.compile_order import schedule

        def cases_of(test: Any) -> dict[Case, str]:
            planned = self._with_stand_ins([test.callspec.params["case"]])
            return {case: family for case, family in planned.items() if case.id not in self._resumed}

        cases = {test: cases_of(test) for test in chosen}
        todo = {case: family for own in cases.values() for case, family in own.items()}
        in_order = schedule(self.session.pool, self._agenda, todo, failures_first=self.suite.stops_early)
        place = {case: number for number, case in enumerate(in_order)}
        items = current.session.items
        later = [number for number in range(items.index(current) + 1, len(items)) if items[number] in cases]
        start = {test: min((place[case] for case in own), default=len(place)) for test, own in cases.items()}
        tests = sorted((items[number] for number in later), key=start.__getitem__)
        for number, test in zip(later, tests, strict=True):
            items[number] = test
        self.session.announce({case: family for test in (current, *tests) for case, family in cases[test].items()})

    def _with_stand_ins(self, cases: Iterable[Case | None]) -> dict[Case, str]:
        families = self.suite.plan.cases
        return self._agenda.with_stand_ins((case, families[case]) for case in cases if case)

    def test(self, item: pytest.Item, case: Case | None) -> None:
        """Judges the case, and those fitted from it: tests are collected before any backend is loaded."""
        if self.suite.fuzz_seconds:
            self._fuzz(item)
            return
        session = self.session
        new: list[Verdict] = []
        resumed: list[Verdict] = []
        planned = self._with_stand_ins([case])
        stopwatch = Stopwatch()
        for each, family in planned.items():
            if each.id in self._resumed:
                resumed += self._resumed[each.id]
            elif len(session.abandoned) < len(session.backends):
                with Progress(self._log) as progress:
                    progress("case", 0, 1, f"{each.id:.100}")
                    new += stopwatch.stamp(session.judge(each, family))
        verdicts = resumed + new
        self._own_unscripted += [verdict for verdict in self._unscripted if verdict in resumed]
        may_stop = self.suite.stops_early and bool(self._ruling(verdicts).red)
        if may_stop or item.stash[IS_LAST]:
            new += session.scripts(of_known=self.suite.plan.scripts_known_faults, stopped=may_stop)
        if item.stash[IS_LAST] and not may_stop:
            new += session.recall(self._own_unscripted, of_known=self.suite.plan.scripts_known_faults)
        self._send(item, new, cases=1 if case else 0, ids=[each.id for each in planned])
        self._assert_green(item, verdicts)
        if all(verdict.outcome in DECLINED for verdict in verdicts):
            pytest.skip("no backend runs this case")

    def _fuzz(self, item: pytest.Item) -> None:
        from attn_conformance.fuzz import fuzz

        verdicts: list[Verdict] = []
        stopwatch = Stopwatch()

        def record(more: list[Verdict]) -> None:
            verdicts.extend(stopwatch.stamp(more))

        with Progress(self._log) as progress:
            fuzzers = fuzz(self.session, record, progress, seconds=self.suite.fuzz_seconds, seed=self.suite.seed)
        self._send(item, verdicts + self.session.scripts(), cases=sum(fuzzer.judged for fuzzer in fuzzers))
        self._assert_green(item, [verdict for fuzzer in fuzzers for verdict in fuzzer.findings.values()])

    def _send(self, item: pytest.Item, verdicts: list[Verdict], *, cases: int, ids: Sequence[str] = ()) -> None:
        """`ids` are those of the test's case and of the cases fitted from it."""
        from attn_conformance.runner.hints import hints

        found = list(hints(self.session, self.session.red.keys() - self._hinted))
        self._hinted |= self.session.red.keys()
        compiled = self.session.pool.take_compiled()
        item.stash[RECORDS] = {
            **self._of_the_run,
            **self._unsent,
            "lines": "".join(map(results.encode, verdicts)),
            "cases": cases,
            "ids": list(ids),
            "abandoned": dict(self.session.abandoned),
            "hints": found,
            "compiled": astuple(compiled),
        }
        self._unsent = {}

    def _ruling(self, verdicts: list[Verdict]) -> Ruling:
        return self.suite.gate.sort(verdicts, self.session.pool.infos, self.suite.plan.clauses)

    def _assert_green(self, item: pytest.Item, verdicts: list[Verdict]) -> None:
        infos = {info.name: info for info in self.session.pool.infos}
        ruling = self._ruling(verdicts)
        miswired = {v.backend for v in ruling.red if is_miswired(v, infos[v.backend])}
        red = [verdict for verdict in ruling.red if verdict.backend not in miswired & self._miswired]
        self._miswired |= miswired
        if red:
            if self.suite.settings.fail_fast:
                item.session.shouldfail = "--attn-fail-fast: a case is red"
            pytest.fail(summary.blocks(red, infos.values(), ruling.history, self.suite.verbose), pytrace=False)
        if miswired:
            pytest.skip("an earlier test says why this kernel cannot be tested")
        if known := [f"{v.backend} `{v.clause}`: {v.known.kind}: {v.known.headline}" for v in verdicts if v.known]:
            raise pytest.xfail.Exception(log_text(one_line("; ".join(known))), pytrace=False)


class _Collector:
    """Gathers the tests' verdicts into the results file, and rules on it."""

    def __init__(self, suite: Suite, first: dict[str, Any], resources: ExitStack) -> None:
        header = results.decode(json.loads(first["header"]), first=True)
        assert isinstance(header, Header)
        self.suite = suite
        self._tests_left = first["tests"]
        self._cases = 0
        suite.discard_earlier()
        takers = {case: set(names) for case, names in first["takers"].items()}
        settings = suite.settings
        recorder = Recorder(Path(settings.out), header, settings.resume, takers, all_scripts=settings.all_scripts)
        self._recorder = resources.enter_context(recorder)
        self._abandoned: dict[str, str] = {}
        self._compiled = Compiled()
        self._last_case: str | None = None
        self._hints: set[str] = set()
        self._ids: dict[str, list[str]] = {}  # by the id of each test's case

    def add(self, records: dict[str, Any]) -> None:
        self._recorder.add_lines(records["lines"])
        self._tests_left -= 1
        self._cases += records["cases"]
        self._abandoned |= records["abandoned"]
        self._hints.update(records["hints"])
        if ids := records["ids"]:
            self._ids[ids[0]] = ids
            self._last_case = ids[0]
        self._compiled += Compiled(*records["compiled"])

    def finish(self) -> tuple[str, int]:
        from attn_conformance.gate.conclusion import conclude

        suite = self.suite
        path = self._recorder.path
        closing = Closing(now(), self._cases, self._abandoned, compiled=self._compiled.rounded())
        if self._tests_left and suite.stops_early:
            self._recorder.finish(replace(closing, stopped_at=self._last_case))
        elif not self._tests_left:
            self._recorder.finish(closing)
            if suite.plan.cases and suite.config.pluginmanager.has_plugin("dsession"):
                run = results.read(path)
                in_order = [each for case in suite.plan.cases for each in self._ids.get(case.id, [case.id])]
                run.verdicts = list(as_if_in_turn(run.verdicts, in_order))
                write_atomically({path: "".join(map(results.encode, run.records))})
        notes = [*sorted(self._hints), *self._recorder.notes]
        return conclude(suite.settings, suite.gate, notes, suite.verbose)


def _uncaptured_stderr(config: pytest.Config) -> TextIO:
    """pytest shows progress between tests, and nothing while one takes long."""
    capture: Any = config.pluginmanager.getplugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        return os.fdopen(os.dup(2), "w", errors="backslashreplace")
