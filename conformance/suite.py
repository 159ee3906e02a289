"""A run under pytest: one test for each case, across all backends."""

import json
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from attn_conformance.cases import Case
from attn_conformance.cases.words import InputError
from attn_conformance.gate import summary
from attn_conformance.gate.ruling import Gate
from attn_conformance.plugin import RECORDS
from attn_conformance.reports import results
from attn_conformance.reports.records import DECLINED, Header, Verdict
from attn_conformance.runner.plan import Plan
from attn_conformance.runner.recorder import Recorder, finished_verdicts
from attn_conformance.settings import NAMES, resolve, seconds

if TYPE_CHECKING:
    from attn_conformance.runner.session import Session


class Suite:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.summary = config, ""
        self.error: str | None = None
        self._resources = ExitStack()
        self._recorder: Recorder | None = None
        self._tests, self._planned, self._cases = 0, 0, 0
        self._abandoned: dict[str, str] = {}
        self._hints: set[str] = set()
        self._hinted: set[str] = set()
        try:
            given = {name: config.getoption(f"attn_{name}") for name in NAMES}
            self.settings = resolve(given, config.invocation_params.dir)
            self.fuzz_seconds = (limit := config.getoption("attn_fuzz")) and seconds("--attn-fuzz", limit)
            self.seed = config.getoption("attn_seed") or 0
            self.plan = Plan.for_fuzzing(self.seed) if self.fuzz_seconds else Plan.of(self.settings)
            self.gate = Gate(self.settings, exact=not self.fuzz_seconds)
        except InputError as error:
            self.error = str(error)

    # In the process that runs the tests.

    @cached_property
    def session(self) -> "Session":
        from attn_conformance.runner.panel import Panel
        from attn_conformance.runner.session import Session

        panel = self._resources.enter_context(Panel(self.settings.backend, self.settings.timeout))
        panel.require()
        return Session(panel, self.gate, self.plan.clauses)

    def start(self, item: pytest.Item) -> None:
        """Before each test. What cannot run at all ends the run with one message."""
        if self.error is None and "header" not in vars(self):
            try:
                self._prepare(item)
            except InputError as error:
                self.error = str(error)
        if self.error:
            item.stash[RECORDS] = {"error": self.error}
            item.session.shouldfail = "attn-conformance cannot run"
            pytest.fail(self.error, pytrace=False)

    def _prepare(self, item: pytest.Item) -> None:
        from attn_conformance.runner.precompile import precompile

        ours = [each for each in item.session.items if each.path == item.path]
        header = self.plan.header(self.session.panel.infos, "fuzz" if self.fuzz_seconds else "run")
        if len(ours) < len(self.plan.cases):
            header = replace(header, cases=len(ours), filters={**header.filters, "pytest": [f"{len(ours)} selected"]})
        kept = finished_verdicts(Path(self.settings.out), header) if self.settings.resume else []
        self._kept: dict[str, list[Verdict]] = {}
        for verdict in kept:
            self._kept.setdefault(verdict.case, []).append(verdict)
        self.header, self._first = header, {"header": results.encode(header), "tests": len(ours)}
        if not hasattr(self.config, "workerinput"):  # xdist's workers already compile side by side
            cases = [each.callspec.params["case"] for each in ours if hasattr(each, "callspec")]
            precompile(self.session.panel, filter(None, cases), lambda *progress: None)

    def judge(self, item: pytest.Item, case: Case) -> list[Verdict]:
        if case.id in self._kept:
            self._send(item, [], 1)
            return self._kept[case.id]
        verdicts = self.session.judge(case, self.plan.cases[case])
        self._send(item, verdicts, 1)
        if len(self.session.abandoned) == len(self.session.backends):
            item.session.shouldfail = "attn-conformance gave up on every backend"
        return verdicts

    def fuzz(self, item: pytest.Item) -> list[Verdict]:
        from attn_conformance.fuzz import fuzz

        verdicts: list[Verdict] = []
        fuzzers = fuzz(self.session, verdicts.extend, lambda *progress: None, seconds=self.fuzz_seconds, seed=self.seed)
        self._send(item, verdicts, sum(fuzzer.judged for fuzzer in fuzzers))
        return [verdict for fuzzer in fuzzers for verdict in fuzzer.findings.values()]

    def _send(self, item: pytest.Item, verdicts: list[Verdict], cases: int) -> None:
        from attn_conformance.runner.hints import hints

        found = list(hints(self.session, self.session.red - self._hinted))
        self._hinted |= self.session.red
        lines = "".join(map(results.encode, verdicts))
        abandoned = dict(self.session.abandoned)
        item.stash[RECORDS] = {**self._first, "lines": lines, "cases": cases, "abandoned": abandoned, "hints": found}

    def assert_green(self, verdicts: list[Verdict]) -> None:
        session = self.session
        if red := [verdict for verdict in verdicts if session.status(verdict) in self.gate.red_statuses]:
            pytest.fail("\n\n".join(summary.describe(v, session.backends[v.backend].info) for v in red), pytrace=False)
        if known := [f"{v.backend} `{v.clause}`: {v.known.kind}: {v.known.reason}" for v in verdicts if v.known]:
            raise pytest.xfail.Exception("; ".join(known), pytrace=False)
        if not self.fuzz_seconds and all(verdict.outcome in DECLINED for verdict in verdicts):
            pytest.skip("no backend runs this case")

    # In the process that writes the results.

    def receive(self, records: dict[str, Any]) -> None:
        self.error = self.error or records.get("error")
        if self.error:
            return
        try:
            if self._recorder is None:
                header = results.decode(json.loads(records["header"]), first=True)
                assert isinstance(header, Header)
                recorder = Recorder(Path(self.settings.out), header, self.settings.resume)
                self._recorder, self._planned = self._resources.enter_context(recorder), records["tests"]
                self._usable = {backend.name for backend in header.backends if not backend.absent}
            self._recorder.add_lines(records["lines"])
        except InputError as error:
            self.error = str(error)
        self._tests, self._cases = self._tests + 1, self._cases + records["cases"]
        self._abandoned |= records["abandoned"]
        self._hints.update(records["hints"])

    def finish(self) -> int:
        """Closes everything, and returns the gate's exit status."""
        with self._resources:
            try:
                if self._recorder and not self.error:
                    from attn_conformance.gate.publish import conclude

                    if self._tests == self._planned or self._usable <= self._abandoned.keys():
                        self._recorder.finish(self._cases, self._abandoned)
                    self.summary, status = conclude(self.settings, self.gate, sorted(self._hints), details=False)
                    # pytest has its own status for a run that -x or Ctrl-C cut short.
                    return status if self._tests == self._planned or self._abandoned else 1
            except InputError as error:
                self.error = str(error)
        self.summary = self.error or ""
        return 2 if self.error else 0
