"""The judge: a pure function from a problem and a kernel's answer to a finding on each clause.

It takes the problem a section at a time, on the device where the tensors are.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import torch

from attn_conformance.cases.problem import Problem
from attn_conformance.clauses import RULES, STEP_NAMED, STEPS, WATCHED, dropout
from attn_conformance.clauses.completes import BACKWARD_STEP, FORWARD_STEP, MERGE_OP_STEP
from attn_conformance.measure import pictures
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.compare import SMALL_ERROR, Comparison, Measure
from attn_conformance.measure.diagnosis import REFILL, UNEXPLAINED, UNINITIALISED, Symptoms
from attn_conformance.measure.error_places import Spread
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.findings import Diagnosis, Finding, Findings, Lead
from attn_conformance.measure.sections import Section, sections, suspect_rows
from attn_conformance.reports.clauses import PROPERTIES, SPOT_CHECKS, Clause
from attn_conformance.reports.records import DECLINED, Outcome, Reason

_LACKS = {"lse": Reason.NO_LSE, "dq": Reason.NO_BACKWARD, "dq_lse": Reason.DETACHED_LSE}
_BLUNT = f"on these inputs the budget is too wide to show an error of {SMALL_ERROR:.0%}"
_FOR_ANY_SET = (Clause.COMPLETES, Clause.MASK, Clause.DROPOUT, Clause.EMPTY_OUTPUT, Clause.EMPTY_LSE, Clause.LSE)
_NARROW = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def exercised(problem: Problem, spot_checks: Collection[Clause] = ()) -> list[Clause]:
    """The clauses that a problem exercises, with only the given spot checks. Its shape and its masks decide."""
    expected = Expected(Section.whole(problem))
    asked = (clause for clause in RULES if clause in spot_checks or clause not in SPOT_CHECKS)
    return [clause for clause in asked if RULES[clause].applies(expected)]


def judge(problem: Problem, answer: Answer) -> Findings:
    """A clause has no finding if it is not exercised, its steps did not run, or its budget is too wide to tell."""
    return judge_all(problem, [answer])[0]


@torch.no_grad()
def judge_all(
    problem: Problem, answers: Sequence[Answer], clauses: Collection[Clause] = (), only: Iterable[Section] | None = None
) -> list[Findings]:
    """`judge` for several answers, which share the reference. `clauses` saves finding out which are exercised."""
    clauses = clauses or exercised(problem)
    if not dropout.awaits_kept_set(problem):
        return _judge(problem, answers, clauses, only)
    only = None if only is None else [*only]
    return [_judge_with_dropout(problem, answer, clauses, only) for answer in answers]


def _judge_with_dropout(
    problem: Problem, answer: Answer, clauses: Collection[Clause], only: Iterable[Section] | None
) -> Findings:
    """Each kernel draws a problem of its own. If that cannot be told, the clauses on values get no finding."""
    if own := dropout.with_kept_set(problem, answer):
        return _judge(own, [answer], clauses, only and [replace(section, problem=own) for section in only])[0]
    return unmeasured(answer, clauses) | _judge(problem, [answer], [c for c in clauses if c in _FOR_ANY_SET], only)[0]


def _judge(
    problem: Problem, answers: Sequence[Answer], clauses: Collection[Clause], only: Iterable[Section] | None
) -> list[Findings]:
    tallies = [_Tally(answer, clauses) for answer in answers]
    # A reference with gradients also serves the answers that have none.
    waiting = sorted((tally for tally in tallies if tally.to_measure), key=lambda tally: -tally.answer.losses)
    also = tuple(row for tally in waiting for row in suspect_rows(problem, tally.answer.main))
    for section in (sections(problem, also) if only is None else only) if waiting else ():
        expected = Expected(section)
        for tally in waiting:
            tally.add(Comparison(expected, tally.answer))
    return [with_sighting(tally.findings(problem), tally.answer) for tally in tallies]


def with_sighting(findings: Findings, answer: Answer) -> Findings:
    """Adds what a watcher saw, which may come long after the rest. It can add a fault, and cannot take one away."""
    if answer.sighting is None:
        return findings
    tool = answer.sighting.tool
    clause = WATCHED[tool]
    seen = RULES[clause].watchers[tool](answer.sighting)
    own = findings.get(clause)
    if seen is None or (own and own.outcome not in (Outcome.PASS, Outcome.UNJUDGED)):
        return findings
    return findings | {clause: seen}


def unmeasured(answer: Answer, clauses: Collection[Clause]) -> Findings:
    """The findings that need no tensor: on steps that did not return, and on results that the kernel does not give."""
    found: Findings = {}
    for name, (outcome, message, reason) in answer.stops.items():
        step = STEP_NAMED[name]
        if outcome in DECLINED and step in (FORWARD_STEP, MERGE_OP_STEP):
            return dict.fromkeys(clauses, Finding(outcome, message, reason=reason))
        if outcome in DECLINED and step is BACKWARD_STEP:
            found |= {
                clause: Finding(outcome, message, reason=reason) for clause in clauses if "dq" in RULES[clause].needs
            }
        else:
            during = f"{step.during}: " if step.during and outcome not in DECLINED else ""
            if _unclaimed(STEPS[step], answer):  # it could not be measured, and nothing was promised
                outcome = Outcome.UNSUPPORTED
            found.setdefault(STEPS[step], Finding(outcome, during + message, lead=Lead(name), reason=reason))
    for clause in (clause for clause in clauses if clause not in found and _observed(clause, answer)):
        rule = RULES[clause]
        if MERGE_OP_STEP.name in answer.further:
            lack = None if rule.of_merge_ops else Reason.ONLY_MERGES
        else:
            lack = next((_LACKS[name] for name in rule.needs if name not in answer.main), None)
        if lack:
            found[clause] = Finding(Outcome.UNSUPPORTED, lack.phrase, reason=lack)
    return found


def _unclaimed(clause: Clause, answer: Answer) -> bool:
    return clause in PROPERTIES and clause not in answer.claims


def _observed(clause: Clause, answer: Answer) -> bool:
    """False if the steps that a clause needs never ran, because they were not asked for or an earlier one died."""
    if MERGE_OP_STEP.name in answer.further:
        return True
    # The spot checks run last, so a death in one loses nothing of the others.
    earlier = {name: stop for name, stop in answer.stops.items() if STEPS[STEP_NAMED[name]] not in SPOT_CHECKS}
    rule = RULES[clause]
    answer = replace(answer, stops=earlier)
    lost_gradients = "dq" in rule.needs and BACKWARD_STEP.name in answer.stops
    return bool(answer.main and not lost_gradients and rule.observed(answer))


class _Tally:
    """The findings on one answer, as its sections come in. The first section to break a clause speaks for it."""

    def __init__(self, answer: Answer, clauses: Collection[Clause]) -> None:
        self.answer = answer
        self.clauses = clauses
        self._settled = unmeasured(answer, clauses)
        self.to_measure = [clause for clause in clauses if clause not in self._settled and _observed(clause, answer)]
        self._ratios: dict[Clause, float] = {}
        self._exercised: dict[Clause, bool] = {}  # with whether some section would show a small error
        self._spreads: dict[Clause, Spread] = {}
        self._lse_dtype: str | None = None

    def add(self, comparison: Comparison) -> None:
        here = (clause for clause in self.to_measure if RULES[clause].applies(comparison.expected))
        measures = {clause: RULES[clause].measure(comparison) for clause in here}
        symptoms = Symptoms(comparison, {clause: measure.miss for clause, measure in measures.items() if measure.miss})
        self._lse_dtype = _NARROW.get(comparison.lse_dtype)
        for clause, measure in measures.items():
            if measure.ratio is not None:
                self._ratios[clause] = max(measure.ratio, self._ratios.get(clause, 0.0))
            if measure.exercised:
                self._exercised[clause] = measure.sharp or self._exercised.get(clause, False)
            if miss := measure.miss:
                if clause not in self._settled:
                    self._settled[clause] = _failure(clause, measure, symptoms)
                if (
                    miss.first
                    and (spread := self._spreads.setdefault(clause, Spread(miss.name, miss.keys))).name == miss.name
                ):
                    spread.add(comparison.section, miss.bad)

    def findings(self, problem: Problem) -> Findings:
        found = {
            c: Finding(Outcome.PASS, "" if sharp else _BLUNT) for c, sharp in self._exercised.items()
        } | self._settled
        for clause in filter(found.__contains__, self.to_measure):
            ratio = self._ratios.get(clause, math.inf)
            lse_dtype = self._lse_dtype if "lse" in RULES[clause].needs else None
            shown = float(f"{ratio:.3g}") if ratio < math.inf else None
            where = self._spreads[clause].words(problem) if clause in self._spreads else ""
            found[clause] = replace(found[clause], ratio=shown, lse_dtype=lse_dtype, where=where)
            if (sample := problem.sample) and clause not in (Clause.COMPLETES, *PROPERTIES):
                said = filter(
                    None, (found[clause].message, f"{Reason.SAMPLED.phrase} of about {sample} queries of each sequence")
                )
                found[clause] = replace(found[clause], message="; ".join(said), reason=Reason.SAMPLED)
        return {clause: found[clause] for clause in self.clauses if clause in found}


def _failure(clause: Clause, measure: Measure, symptoms: Symptoms) -> Finding:
    miss = symptoms.misses[clause]
    diagnosis = _diagnose(clause, symptoms)
    lead = replace(
        miss.lead, step=miss.lead.step or (REFILL if diagnosis.id == UNINITIALISED.id else FORWARD_STEP.name)
    )
    if _unclaimed(clause, symptoms.comparison.answer):
        return Finding(Outcome.VARIES, miss.message, element=miss.element, diagnosis=diagnosis, lead=lead)
    picture = pictures.errors(symptoms.comparison.section, miss)
    return Finding(Outcome.FAIL, miss.message, None, miss.element, diagnosis, measure.fixup, picture, lead)


def _diagnose(clause: Clause, symptoms: Symptoms) -> Diagnosis:
    rule = RULES[clause]
    miss = symptoms.misses[clause]
    earlier = next(filter(symptoms.failed, rule.follows), None)
    if earlier is None:
        return rule.diagnose(symptoms, miss)
    root = _diagnose(earlier, symptoms)
    own = root if rule.takes_its_causes_name else rule.diagnose(symptoms, miss)
    # A consequence takes its cause's name only if the evidence at hand agrees, or it has none of its own.
    if own.id == root.id or (own is UNEXPLAINED and miss.name not in ("out", "lse")):
        return root._replace(follows=root.follows or earlier)
    return own._replace(follows=earlier if own is UNEXPLAINED else None)
