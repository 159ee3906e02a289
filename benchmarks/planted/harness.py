"""Runs a kernel on a case in this process, with the suite's own steps and judge."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from attn_conformance.backends.base import Backend, Unsupported
from attn_conformance.backends.caller import Caller
from attn_conformance.backends.limits import why_not
from attn_conformance.cases import Case, tensors
from attn_conformance.cases.problem import Problem
from attn_conformance.clauses import steps_for
from attn_conformance.judge import exercised, judge_all
from attn_conformance.measure.answer import Answer
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BROKEN, Verdict
from attn_conformance.runner.problems import problem_for

__all__ = ["answer", "failures", "run", "run_all", "why_not"]

Verdicts = dict[Clause, Verdict]


def answer(kernel: Backend, case: Case, problem: Problem, clauses: Collection[Clause] = ()) -> Answer:
    """No planted fault raises, so an exception is a mistake in the kernel and is left to surface."""
    caller = Caller(kernel, case, problem)
    for step in steps_for(caller, clauses or exercised(problem)):
        with suppress(Unsupported):  # as the other batch of a spot check can be
            caller.note(step.name, step.run(caller), step.main)
    return Answer(caller.main, caller.further, {}, kernel.precision, kernel.lse_base)


def run_all(kernels: Sequence[Backend], case: Case, spot_checks: Collection[Clause] = ()) -> list[Verdicts]:
    problem = problem_for(kernels[0], case) if case.extension else tensors.build(case)
    clauses = exercised(problem, spot_checks)
    answers = [answer(kernel, case, problem, clauses) for kernel in kernels]
    return [
        {clause: finding.verdict(kernel.name, case.id, clause) for clause, finding in findings.items()}
        for kernel, findings in zip(kernels, judge_all(problem, answers, clauses), strict=True)
    ]


def run(kernel: Backend, case: Case | str, spot_checks: Collection[Clause] = ()) -> Verdicts:
    return run_all([kernel], Case.parse(str(case)), spot_checks)[0]


def failures(verdicts: Verdicts) -> list[Verdict]:
    return [verdict for verdict in verdicts.values() if verdict.outcome in BROKEN]
