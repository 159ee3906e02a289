"""The judge: a pure function from a problem and a kernel's answer to a finding on each clause.

It takes the problem a section at a time, on the device where the tensors are. All that it knows of a clause is in the
clause's `Rule` and its declaration.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from attn_conformance.cases.problem import Problem
from attn_conformance.clauses import RULES, STEP_NAMED, STEPS, WATCHED
from attn_conformance.clauses.completes import BACKWARD_STEP, FORWARD_STEP, MERGE_OP_STEP
from attn_conformance.clauses.rule import Choice
from attn_conformance.measure import pictures, sizes
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.diagnosis import REFILL, UNEXPLAINED, UNINITIALISED, Symptoms
from attn_conformance.measure.error_places import Spread
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.findings import Diagnosis, Finding, Findings, Lead
from attn_conformance.measure.misses import Measure, Miss
from attn_conformance.measure.sections import Section, sections, suspect_rows
from attn_conformance.measure.sharpness import SMALL_ERROR, Sharpness
from attn_conformance.reports.clauses import PROPERTIES, SPOT_CHECKS, Clause, Group
from attn_conformance.reports.records import DECLINED, Outcome, Reason

_LACKS = {"lse": Reason.NO_LSE, "dq": Reason.NO_BACKWARD, "dq_lse": Reason.DETACHED_LSE}
_COARSE = f"on these inputs the budget is too wide to show an error of {SMALL_ERROR:.0%}"
_NARROW = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def exercised(problem: Problem, spot_checks: Collection[Clause] = ()) -> list[Clause]:
    """The clauses that a problem exercises, with only the given spot checks. Its shape and its masks decide."""
    expected = Expected(Section.whole(problem))
    asked = [clause for clause in RULES if clause in spot_checks or clause not in SPOT_CHECKS]
    return [clause for clause in asked if RULES[clause].applies(expected)]


def judge(problem: Problem, answer: Answer) -> Findings:
    """A clause has no finding if it is not exercised, or if its steps did not run."""
    return judge_all(problem, [answer])[0]


@torch.no_grad()
def judge_all(
    problem: Problem,
    answers: Sequence[Answer],
    clauses: Collection[Clause] = (),
    only: Iterable[Section] | None = None,
    *,
    expect: Callable[[Section], Expected] = Expected,
) -> list[Findings]:
    """`judge` for several answers, which share the reference.

    `clauses` saves finding out which are exercised. `only` takes the place of all the problem's sections.
    `expect` may give what it kept from an earlier answer.
    """
    clauses = clauses or exercised(problem)
    parts = None if only is None else list(only)
    for rule in RULES.values():
        if rule.choice and rule.choice.is_open(problem):
            return [_judge_as_chosen(problem, answer, rule.choice, clauses=clauses, only=parts) for answer in answers]
    return _judge(problem, answers, clauses=clauses, only=parts, expect=expect)


def _judge_as_chosen(
    problem: Problem, answer: Answer, choice: Choice, *, clauses: Collection[Clause], only: list[Section] | None
) -> Findings:
    """The problem leaves something to the kernel, so each answer is to a problem of its own."""
    own = choice.made(problem, answer)
    if own is None:
        able = [clause for clause in clauses if RULES[clause].whatever_the_choice]
        (found,) = _judge(problem, [answer], clauses=able, only=only)
        unjudged = Finding(Outcome.UNJUDGED, choice.unknown, reason=Reason.UNKNOWN_CHOICE)
        doubts = {clause: unjudged for clause in clauses if clause not in able and _observed(clause, answer)}
        found = doubts | unmeasured(answer, clauses) | found
        return {clause: found[clause] for clause in clauses if clause in found}
    if only is not None:
        only = [replace(section, problem=own) for section in only]
    return _judge(own, [answer], clauses=clauses, only=only)[0]


def _judge(
    problem: Problem,
    answers: Sequence[Answer],
    *,
    clauses: Collection[Clause],
    only: list[Section] | None,
    expect: Callable[[Section], Expected] = Expected,
) -> list[Findings]:
    tallies = [_Tally(answer, clauses) for answer in answers]
    waiting = [tally for tally in tallies if tally.to_measure]
    # A reference with gradients also serves the answers that have none, so it is made first.
    waiting.sort(key=lambda tally: -tally.answer.losses)
    if waiting:
        suspects = tuple(row for tally in waiting for row in suspect_rows(problem, tally.answer.main))
        for section in sections(problem, suspects) if only is None else only:
            expected = expect(section)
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
    for name, stop in answer.stops.items():
        step = STEP_NAMED[name]
        finding = Finding(stop.outcome, stop.message, reason=stop.reason)
        declined = stop.outcome in DECLINED
        if declined and step in (FORWARD_STEP, MERGE_OP_STEP):
            return dict.fromkeys(clauses, finding)
        if declined and step is BACKWARD_STEP:
            found |= {clause: finding for clause in clauses if "dq" in RULES[clause].needs}
            continue
        if step.during and not declined:
            finding = replace(finding, message=f"{step.during}: {stop.message}")
        # Another call may pass a limit of time, memory or size that nobody promised. No limit excuses a crash.
        crashed = stop.outcome == Outcome.CRASH and stop.reason is not Reason.OUT_OF_MEMORY
        if _unclaimed(STEPS[step], answer) and not crashed:
            finding = replace(finding, outcome=Outcome.UNSUPPORTED)
        found.setdefault(STEPS[step], replace(finding, lead=Lead(name)))
    for clause in clauses:
        if clause in found or not _observed(clause, answer):
            continue
        if lack := _lack(clause, answer):
            found[clause] = Finding(Outcome.UNSUPPORTED, lack.phrase, reason=lack)
    return found


def _lack(clause: Clause, answer: Answer) -> Reason | None:
    """Why the kernel does not give what the clause is about."""
    rule = RULES[clause]
    if MERGE_OP_STEP.name in answer.further:
        return None if rule.of_merge_ops else Reason.ONLY_MERGES
    missing = [name for name in rule.needs if name not in answer.main]
    return _LACKS[missing[0]] if missing else None


def _unclaimed(clause: Clause, answer: Answer) -> bool:
    return clause in PROPERTIES and clause not in answer.claims


def _observed(clause: Clause, answer: Answer) -> bool:
    """False if the steps that a clause needs never ran, because they were not asked for or an earlier one died."""
    if MERGE_OP_STEP.name in answer.further:
        return True
    rule = RULES[clause]
    lost_gradients = "dq" in rule.needs and BACKWARD_STEP.name in answer.stops
    if not answer.main or lost_gradients:
        return False
    # The spot checks run last, so a death in one loses nothing of the others.
    earlier = {name: stop for name, stop in answer.stops.items() if STEPS[STEP_NAMED[name]] not in SPOT_CHECKS}
    return bool(rule.observed(replace(answer, stops=earlier)))


@dataclass
class _Score:
    """How one clause has fared on the sections so far."""

    measured: bool = False
    failure: Finding | None = None  # the first section to break the clause speaks for it
    only_bits: bool = False  # of that failure
    ratio: float | None = None
    error: float | None = None
    places: Spread | None = None  # of the errors in the first result that had any
    sharpness: dict[str, Sharpness] = field(default_factory=dict)  # by result: that of its sharpest section
    doubt: str = ""
    squares: list[tuple[float, float]] = field(default_factory=list)

    def add(self, measure: Measure, section: Section) -> None:
        self.measured = True
        self.ratio = sizes.worst(self.ratio, measure.ratio)
        self.doubt = self.doubt or measure.doubt
        if measure.squares:
            self.squares.append(measure.squares)
        for name, own in measure.sharpness.items():
            self.sharpness[name] = own.or_else(self.sharpness.get(name, own))
        if measure.miss:
            self.error = sizes.worst(self.error, measure.miss.error)
            self._add_places(measure.miss, section)

    def yields_to(self, miss: Miss) -> bool:
        """A wrong value is graver than other bits."""
        return self.failure is None or (self.only_bits and not miss.only_bits)

    def _add_places(self, miss: Miss, section: Section) -> None:
        if not miss.first:
            return
        self.places = self.places or Spread(miss.name, miss.keys)
        if self.places.name == miss.name:
            self.places.add(section, miss.bad)

    def finding(self, clause: Clause, problem: Problem) -> Finding | None:
        if not self.measured:
            return None
        if self.failure and self.failure.outcome == Outcome.FAIL:
            where = self.places.words(problem) if self.places else ""
            finding = replace(self.failure, where=where, error=sizes.shown(self.error))
        else:
            # `varies` says that only rounding differs, which takes as sharp a budget as a pass does.
            finding = self._unjudged(clause) or self.failure or self._passed(clause)
        if self.ratio is not None and self.ratio < math.inf:
            finding = replace(finding, ratio=float(f"{self.ratio:.3g}"))
        return replace(finding, measured=sizes.shown(sizes.rms_share(self.squares)))

    def _unjudged(self, clause: Clause) -> Finding | None:
        """Each result stands alone: a sharp one does not vouch for a blunt one."""
        if self.doubt:
            return Finding(Outcome.UNJUDGED, self.doubt, reason=Reason.BLUNT)
        if blunt := [name for name, each in self.sharpness.items() if not each.judged]:
            return Finding(Outcome.UNJUDGED, RULES[clause].if_blunt.format(" or ".join(blunt)), reason=Reason.BLUNT)
        return None

    def _passed(self, clause: Clause) -> Finding:
        if not RULES[clause].of_numbers:
            return Finding(Outcome.PASS)
        # With no entry, each result was held to an exact value.
        catches = max((each.catches for each in self.sharpness.values()), default=0.0)
        coarse = catches > SMALL_ERROR and clause.declared.group is Group.ACCURACY
        return Finding(Outcome.PASS, _COARSE if coarse else "", catches=sizes.shown_at_least(catches))


class _Tally:
    """The findings on one answer, as its sections come in."""

    def __init__(self, answer: Answer, clauses: Collection[Clause]) -> None:
        self.answer = answer
        self.clauses = clauses
        self._settled = unmeasured(answer, clauses)
        self.to_measure = [clause for clause in clauses if clause not in self._settled and _observed(clause, answer)]
        self._scores = {clause: _Score() for clause in self.to_measure}
        self._lse_dtype: str | None = None

    def add(self, comparison: Comparison) -> None:
        here = [clause for clause in self.to_measure if RULES[clause].applies(comparison.expected)]
        measures = {clause: RULES[clause].measure(comparison) for clause in here}
        # A diagnosis draws on every clause's failure, so all are measured first.
        symptoms = Symptoms(comparison, {clause: measure.miss for clause, measure in measures.items() if measure.miss})
        self._lse_dtype = _NARROW.get(comparison.lse_dtype)
        for clause, measure in measures.items():
            score = self._scores[clause]
            score.add(measure, comparison.section)
            if measure.miss and score.yields_to(measure.miss):
                score.only_bits = measure.miss.only_bits
                score.failure = _failure(clause, measure, symptoms)

    def findings(self, problem: Problem) -> Findings:
        found = dict(self._settled)
        for clause, score in self._scores.items():
            if finding := score.finding(clause, problem):
                found[clause] = self._qualified(finding, clause, problem)
        return {clause: found[clause] for clause in self.clauses if clause in found}

    def _qualified(self, finding: Finding, clause: Clause, problem: Problem) -> Finding:
        """With what a reader must know of how it was judged."""
        if "lse" in RULES[clause].needs:
            finding = replace(finding, lse_dtype=self._lse_dtype)
        if problem.sample and clause.declared.of_results:
            note = f"{Reason.SAMPLED.phrase} of about {problem.sample} queries of each sequence, and one in each 16"
            message = f"{finding.message}; {note}" if finding.message else note
            finding = replace(finding, message=message, reason=finding.reason or Reason.SAMPLED)
        return finding


def _failure(clause: Clause, measure: Measure, symptoms: Symptoms) -> Finding:
    miss = symptoms.misses[clause]
    diagnosis = _diagnose(clause, symptoms)
    lead = miss.lead
    if not lead.step:  # the fault is in the problem's own call
        lead = replace(lead, step=REFILL if diagnosis.id == UNINITIALISED.id else FORWARD_STEP.name)
    finding = Finding(Outcome.FAIL, miss.message, element=miss.element, diagnosis=diagnosis, lead=lead)
    if miss.only_bits and _unclaimed(clause, symptoms.comparison.answer):
        return replace(finding, outcome=Outcome.VARIES)
    return replace(finding, fixup=measure.fixup, picture=pictures.errors(symptoms.comparison.section, miss))


def _diagnose(clause: Clause, symptoms: Symptoms) -> Diagnosis:
    rule = RULES[clause]
    miss = symptoms.misses[clause]
    causes = [earlier for earlier in rule.follows if symptoms.failed(earlier)]
    if not causes:
        return rule.diagnose(symptoms, miss)
    root = _diagnose(causes[0], symptoms)
    own = root if rule.takes_its_causes_name else rule.diagnose(symptoms, miss)
    # A consequence takes its cause's name only if the evidence at hand agrees, or it has none of its own.
    # The hypotheses were tried on the output and the LSE, so there `unexplained` is evidence against the cause.
    has_no_evidence = own is UNEXPLAINED and miss.name not in ("out", "lse")
    if own.id == root.id or has_no_evidence:
        return root._replace(follows=root.follows or causes[0])
    return own._replace(follows=causes[0] if own is UNEXPLAINED else None)
