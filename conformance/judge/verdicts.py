"""From what a kernel did on a case to a verdict on each clause."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from attn_conformance.judge.checks import NEEDS_BACKWARD, Checks, Finding
from attn_conformance.judge.compare import Measure, Miss
from attn_conformance.judge.diagnosis import Diagnoser
from attn_conformance.judge.expected import Expected
from attn_conformance.judge.observation import CLAUSE_OF_STEP, Observation, Stop, Traits
from attn_conformance.reports.records import DECLINED, Clause, Outcome, Verdict

_STEP_OF_CLAUSE = {Clause.MASK: "probes", Clause.MERGE: "parts", Clause.ISOLATION: "changed"}
_NARROW = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}
_DURING = {
    "backward": "in the backward pass",
    "lse-backward": "in the backward pass of the LSE",
    "probes": "with Q = 0 and V one-hot",
    "parts": "on one part of the split KV",
    "gaps": "with poison in unowned storage",
    "neighbours": "with poison in other requests",
    "dirty": "around a larger call",
    "graph": "under CUDA graph capture",
}


@dataclass
class Judgement:
    verdicts: dict[Clause, Verdict] = field(default_factory=dict)
    misses: dict[Clause, Miss] = field(default_factory=dict)
    measures: dict[Clause, Measure | str] = field(default_factory=dict)
    stopped: tuple[str, ...] = ()  # the steps that did not return
    checks: Checks | None = None


def judge(expected: Expected, traits: Traits, observation: Observation, family: str = "") -> Judgement:
    """Verdicts on the clauses that the case exercises and that the observation can speak for."""
    stops = _stopped_clauses(expected.clauses, observation)
    judgement = Judgement(stopped=tuple(observation.stops))

    def record(clause: Clause, outcome: Outcome, **details: object) -> None:
        if judgement.checks and clause in (Clause.LSE, Clause.MERGE):
            details["lse_dtype"] = _NARROW.get(str(judgement.checks.compare.lse_dtype))
        judgement.verdicts[clause] = Verdict(traits.name, expected.case.id, clause, outcome, family=family, **details)  # type: ignore[arg-type]

    measures = judgement.measures
    if observation.results.keys() & {"forward", "states"}:
        judgement.checks = Checks(expected, traits, observation)
        measures |= judgement.checks.run([c for c in expected.clauses if c not in stops and _observed(c, observation)])
    diagnoser = Diagnoser(judgement.checks, measures) if judgement.checks else None
    for clause in expected.clauses:
        measure = measures.get(clause)
        if clause in stops:
            record(clause, stops[clause].outcome, message=stops[clause].message)
        elif isinstance(measure, str):
            record(clause, Outcome.UNSUPPORTED, message=measure)
        elif measure is not None:
            ratio = None if measure.ratio in (None, math.inf) else float(f"{measure.ratio:.3g}")
            if measure.miss and diagnoser:
                judgement.misses[clause] = measure.miss
                diagnosis = diagnoser.diagnose(clause)
                record(
                    clause,
                    Outcome.FAIL,
                    diagnosis=diagnosis.id,
                    explanation=diagnosis.sentence,
                    ratio=ratio,
                    follows=diagnosis.follows,
                    message=measure.miss.message,
                    element=measure.miss.element,
                    fixup=measure.fixup if isinstance(measure, Finding) else None,
                )
            elif measure.exercised:
                record(clause, Outcome.PASS, ratio=ratio)
    return judgement


def _stopped_clauses(clauses: Collection[Clause], observation: Observation) -> dict[Clause, Stop]:
    stops: dict[Clause, Stop] = {}
    for step, stop in observation.stops.items():
        if stop.outcome in DECLINED and step in ("forward", "states"):
            return dict.fromkeys(clauses, stop)
        if stop.outcome in DECLINED and step == "backward":
            stops |= dict.fromkeys(NEEDS_BACKWARD, stop)
        else:
            during = f"{_DURING[step]}: " if step in _DURING and stop.outcome not in DECLINED else ""
            stops.setdefault(CLAUSE_OF_STEP[step], Stop(stop.outcome, during + stop.message))
    return stops


def _observed(clause: Clause, observation: Observation) -> bool:
    """False if the steps that a clause needs never ran, because they were not asked for or an earlier one died."""
    results, died = observation.results, {s.outcome for s in observation.stops.values()} & {"crash", "timeout"}
    if "states" in results:
        return True
    if clause in NEEDS_BACKWARD and "backward" in observation.stops:
        return False
    if clause == Clause.LSE_GRAD:
        return "lse-backward" in results or not died
    if clause == Clause.MERGE and "lse" not in results["forward"]:
        return True
    return _STEP_OF_CLAUSE.get(clause, "forward") in results and not (clause == Clause.ISOLATION and died)
