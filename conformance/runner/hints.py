"""When a user's kernel fails, tries whether it is simply declared with the wrong `@kernel` options."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from attn_conformance.cases import Case
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.declarations import Options, alternatives, spelt
from attn_conformance.reports.causes import case_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BROKEN, DIED, Outcome
from attn_conformance.runner.describe import Description
from attn_conformance.runner.resources import is_large, threads
from attn_conformance.runner.scheduler import Job
from attn_conformance.runner.session import Session
from attn_conformance.runner.supervisor import Report, Worker

# Ordinary cases with no two sizes alike. Edge cases are left out: a convention explains failures on these too.
_SHAPES = ("q=24,kv=24", "q=20,kv=70", "q=24,kv=24,causal={}", "q=5,kv=40,causal={}", "q=40,kv=30,causal={}")
_ORDINARY = (Clause.OUTPUT, Clause.LSE, Clause.MASK, Clause.COMPLETES)
# The run's own failures are tried too where they look like a wrong declaration: some kernels take no ordinary shape.
_TELLING = ("causal-alignment", "lse-base-2", "narrow-scores")
_OWN_CASES = 3


def hints(session: Session, names: Iterable[str]) -> Iterator[str]:
    for name in sorted(names):
        backend = session.backends[name]
        if backend.is_function and not backend.info.built_in:
            with session.pool.fresh(backend) as worker, threads(1):
                if options := _Trial(backend, worker, _cases(session, backend)).better_options():
                    yield (
                        f"{name} fails ordinary cases as declared, and passes them with {spelt(options)};"
                        " set that in @kernel if it is what the kernel means to do"
                    )


def _cases(session: Session, backend: Description) -> list[Case]:
    can = backend.capabilities
    d = 64 if 64 in (can.head_dims or [64]) else (can.head_dims or ())[0]
    align = "br" if "br" in can.features else "tl"
    cases = [Case.parse(f"{shape.format(align)},h=3,d={d},dtype={dtype}") for dtype in can.dtypes for shape in _SHAPES]
    for diagnosis in _TELLING:
        own = {case_of(verdict.case) for verdict in session.red[backend.info.name] if verdict.diagnosis == diagnosis}
        plain = (case for case in own if not is_large(case, backend.info.arch != "cpu") and min(case.kv))
        cases += sorted(plain, key=lambda case: case.size)[:_OWN_CASES]
    return cases


class _Trial:
    def __init__(self, backend: Description, worker: Worker, cases: list[Case]) -> None:
        self.backend = backend
        self.worker = worker
        self.cases = cases
        self._answers: dict[tuple[object, ...], Answer] = {}

    def better_options(self) -> Options:
        """The fewest changes under which no case is wrong, and one is right that was not."""
        declared = []
        for case in self.cases:
            declared.append(self._outcomes(case, {}))
            if Outcome.TIMEOUT in declared[-1]:
                return {}
        for options in self._candidates() if any(found & {*BROKEN, Outcome.ERROR} for found in declared) else ():
            mended = False
            for case, before in zip(self.cases, declared, strict=True):
                found = self._outcomes(case, options)
                # A shape that the kernel cannot run either way says nothing.
                if found & {Outcome.FAIL, Outcome.ERROR} or found & DIED - before:
                    break
                mended |= Outcome.PASS in found and not found & DIED and bool(before & {*BROKEN, Outcome.ERROR})
            else:
                if mended:
                    return options
        return {}

    def _candidates(self) -> Iterator[Options]:
        backend = self.backend
        features = self.backend.capabilities.features
        align = None if {"br", "tl"} <= features else "br" if "br" in features else "tl"
        return alternatives(backend.layout, align, backend.lse_base, backend.info.precision)

    def _outcomes(self, case: Case, options: Options) -> set[Outcome]:
        # The precision and the base change how an answer is judged, and not the call.
        call = {name: value for name, value in options.items() if name in ("align", "layout")}
        job = Job(case.but(align=call.get("align", case.align)))
        if (key := (case, *call.values())) not in self._answers:
            self._answers[key] = job.attempt(self.worker, self.backend, call).answer
        answer = self._answers[key]
        answer = replace(
            answer,
            precision=options.get("precision", answer.precision),
            lse_base=options.get("lse_base", answer.lse_base),
        )
        (findings,) = job.judge([Report(answer)])
        return {findings[clause].outcome for clause in _ORDINARY if clause in findings}
