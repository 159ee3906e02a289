"""When a user's kernel fails, tries whether it is simply declared with the wrong `@kernel` options."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from attn_conformance.backends.layouts import LAYOUTS
from attn_conformance.cases import Case, aims
from attn_conformance.cases.fitting import fit
from attn_conformance.cases.moves import Lost
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.declarations import Options, alternatives, spelt
from attn_conformance.measure.findings import Findings
from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BROKEN, DIED, Outcome, Verdict
from attn_conformance.runner.describe import Description
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.resources import is_large, threads
from attn_conformance.runner.scheduler import Job
from attn_conformance.runner.session import Session
from attn_conformance.runner.supervisor import Report, Worker

# Ordinary cases with no two sizes alike. Edge cases are left out: a convention explains failures on these too.
_SHAPES = ("q=24,kv=24", "q=20,kv=70", "q=24,kv=24,causal={}", "q=5,kv=40,causal={}", "q=40,kv=30,causal={}")
_ORDINARY = (Clause.OUTPUT, Clause.LSE, Clause.MASK, Clause.COMPLETES)
# The run's own failures are tried too where they look like a wrong declaration: some kernels take no ordinary shape.
_TELLING = ("causal-alignment", "lse-base-2", "narrow-scores", "int8-rounding")
_OWN_CASES = 3
_TROUBLE = BROKEN | {Outcome.ERROR}


def hints(session: Session, names: Iterable[str], *, stopped: bool = False) -> Iterator[str]:
    """A run that `stopped` at its first failure is in a hurry, so it gets a hint only if that failure calls for one."""
    for name in sorted(names):
        backend = session.backends[name]
        if backend.info.built_in:
            continue
        if stopped and not _looks_misdeclared(session.pool, backend, session.red[name][0]):
            continue
        with session.pool.fresh(backend) as worker, threads(1):
            trial = _Trial(backend, worker, [*_ordinary_cases(backend), *_telling_cases(session, backend)])
            options = trial.better_options()
        if options:
            yield (
                f"{name} fails ordinary cases as declared, and passes them with {spelt(options)};"
                " set that in @kernel if it is what the kernel means to do"
            )


def _looks_misdeclared(pool: Pool, backend: Description, failure: Verdict) -> bool:
    """A diagnosis tells of any wrong option but the layout, which takes one more call."""
    if failure.diagnosis in _TELLING:
        return True
    other_layout = LAYOUTS[backend.layout].mistaken_for
    if not other_layout or failure.clause not in _ORDINARY or failure.outcome in (Outcome.CRASH, Outcome.TIMEOUT):
        return False
    job = Job(case_of(failure.case))
    job.clauses = (Clause.COMPLETES, Clause.OUTPUT)
    (findings,) = job.judge([job.attempt(pool.clerk(backend), backend, {"layout": other_layout})])
    output = findings.get(Clause.OUTPUT)
    if output is None:
        return False
    return output.outcome == Outcome.PASS or bool(output.diagnosis and output.diagnosis.id in _TELLING)


def _ordinary_cases(backend: Description) -> Iterator[Case]:
    domain = backend.learnt or backend.capabilities
    align = "br" if "br" in domain.features else "tl"
    for dtype in domain.dtypes:
        for shape in _SHAPES:
            with suppress(Lost):
                yield fit(Case.parse(f"{shape.format(align)},h=3,d=64,dtype={dtype}"), aims.PLAIN, domain)


def _telling_cases(session: Session, backend: Description) -> Iterator[Case]:
    """The smallest of the run's own failures that look like a wrong declaration."""
    on_gpu = backend.info.arch != "cpu"
    failures = session.red[backend.info.name]
    for diagnosis in _TELLING:
        failed = {case_of(verdict.case) for verdict in failures if verdict.diagnosis == diagnosis}
        plain = [case for case in failed if min(case.kv) > 0 and not is_large(case, on_gpu)]
        plain.sort(key=lambda case: case.size)
        yield from plain[:_OWN_CASES]


class _Trial:
    """Judges a few cases under other options than those declared."""

    def __init__(self, backend: Description, worker: Worker, cases: list[Case]) -> None:
        self.backend = backend
        self.worker = worker
        self.cases = list(dict.fromkeys(cases))
        self._answers: dict[tuple[object, ...], Answer] = {}
        self._judged: dict[tuple[object, ...], Findings] = {}

    def better_options(self) -> Options:
        """The fewest changes under which no case is wrong, and one is right that was not."""
        troubled = next((case for case in self.cases if self._outcomes(case, {}) & _TROUBLE), None)
        if troubled is None:
            return {}
        for options in self._candidates():
            # Most candidates leave the troubled case as wrong as it was, and then no other is judged.
            if not self._mends(options, [troubled, *self.cases]):
                continue
            # Its budget is wide enough to hide a small fault, so it is offered only where the errors bear it out.
            if options.get("precision") != "int8" or self._shows_int8(options):
                return options
        return {}

    def _shows_int8(self, options: Options) -> bool:
        others = {name: value for name, value in options.items() if name != "precision"}
        findings = (finding for case in self.cases for finding in self._findings(case, others).values())
        return any(finding.diagnosis and finding.diagnosis.id == "int8-rounding" for finding in findings)

    def _mends(self, options: Options, cases: list[Case]) -> bool:
        mended = False
        for case in cases:
            before = self._outcomes(case, {})
            if Outcome.TIMEOUT in before:  # each further try would take as long
                return False
            after = self._outcomes(case, options)
            if after & {Outcome.FAIL, Outcome.ERROR}:
                return False
            # A shape that the kernel cannot run either way says nothing, so only a new death counts against.
            deaths = after & DIED
            if deaths - before:
                return False
            if before & _TROUBLE and Outcome.PASS in after and not deaths:
                mended = True
        return mended

    def _candidates(self) -> Iterator[Options]:
        backend = self.backend
        alignments = backend.capabilities.features & {"br", "tl"}
        # A kernel that takes both is told which one each case wants, so there is none to get wrong.
        align = None if len(alignments) == 2 else min(alignments, default="tl")
        return alternatives(backend.layout, align, backend.lse_base, backend.info.precision)

    def _outcomes(self, case: Case, options: Options) -> set[Outcome]:
        return {finding.outcome for finding in self._findings(case, options).values()}

    def _findings(self, case: Case, options: Options) -> Findings:
        key = (case, *options.items())
        if key not in self._judged:
            self._judged[key] = self._judge(case, options)
        return self._judged[key]

    def _judge(self, case: Case, options: Options) -> Findings:
        # The precision and the base change how an answer is judged, and not the call, so those answers are reused.
        of_call = {name: value for name, value in options.items() if name in ("align", "layout")}
        job = Job(case.but(align=of_call.get("align", case.align)))
        job.clauses = tuple(clause for clause in job.clauses if clause in _ORDINARY)
        key = (case, *of_call.values())
        if key not in self._answers:
            self._answers[key] = job.attempt(self.worker, self.backend, of_call).answer
        answer = self._answers[key]
        answer = replace(
            answer,
            precision=options.get("precision", answer.precision),
            lse_base=options.get("lse_base", answer.lse_base),
        )
        (findings,) = job.judge([Report(answer)])
        return findings
