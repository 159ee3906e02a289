"""Runs a kernel on a case in this process, with the runner's own steps and the judge's own verdicts."""

from attn_conformance.backends.base import Backend
from attn_conformance.judge.expected import Expected
from attn_conformance.judge.observation import Observation, Traits
from attn_conformance.judge.verdicts import Judgement, judge
from attn_conformance.reports.records import BROKEN, Verdict
from attn_conformance.runner.steps import Steps, why_not

__all__ = ["failures", "run", "why_not"]


def run(kernel: Backend, expected: Expected) -> Judgement:
    """No planted fault raises, so an exception is a mistake in the kernel and is left to surface."""
    observation = Observation()
    for step, call in Steps(kernel, expected.case).plan(expected.clauses):
        observation.results[step] = call()
    return judge(expected, Traits(kernel.name, kernel.precision, kernel.lse_base), observation)


def failures(judgement: Judgement) -> list[Verdict]:
    return [verdict for verdict in judgement.verdicts.values() if verdict.outcome in BROKEN]
