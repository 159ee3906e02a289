"""Tells a repro script where to look for a failure."""

import torch

from attn_conformance.cases import tensors
from attn_conformance.judge.budget import ELEMENT_LIMIT
from attn_conformance.judge.checks import Checks, Finding
from attn_conformance.judge.compare import first_index
from attn_conformance.judge.expected import Expected
from attn_conformance.judge.observation import CLAUSE_OF_STEP, Traits
from attn_conformance.judge.problems import pack, problems
from attn_conformance.judge.verdicts import Judgement
from attn_conformance.reports.records import Clause
from attn_conformance.repro.writer import Fault


def whole_case(expected: Expected, traits: Traits, clause: Clause | None = None) -> Fault:
    """With no failure to point at, a script holds each result to the widest of its budgets."""
    reference = expected.reference(traits.precision, backward=True)
    widest = {n: ELEMENT_LIMIT * float(x.max()) if x.numel() else 0.0 for n, x in reference.budget.items()}
    if expected.case.dtype != "fp32":  # the LSE may come back in 16 bits
        widest["lse"] += 2**-7 * float(reference.right["lse"].nan_to_num(0, 0, 0).abs().sum(2).mean().nan_to_num() + 1)
    names = ("dq_lse", "dk_lse") if clause == Clause.LSE_GRAD else ("out", "lse", "dq", "dk", "dv")
    return Fault(tolerances={name: widest[name] for name in names}, step="gaps" if clause == Clause.ISOLATION else "")


def fault(expected: Expected, traits: Traits, judgement: Judgement, clause: Clause) -> Fault:
    verdict, miss, checks = judgement.verdicts[clause], judgement.misses.get(clause), judgement.checks
    title = f"`{clause}`: {verdict.explanation or verdict.outcome}"
    if miss is None or checks is None:
        return _stopped(expected, traits, judgement, clause, title)
    measure = judgement.measures[clause]
    step = measure.step if isinstance(measure, Finding) else ""
    if step == "changed":
        return Fault(title, step=step)
    if clause == Clause.MERGE and "parts" in checks.observation.results:
        return _worst_part(checks, title)
    index = first_index(miss.bad)
    if clause == Clause.MASK:
        keys = next(keys for keys, got in checks.probes().items() if checks.probe_miss(keys, got))
        return Fault(title, {"out": 0.3 / int(expected.keys_seen[index[:2]])}, index, probe=keys)
    if miss.systematic:
        sigma = checks.compare.budget(miss.name, checks.compare.reference.sigma)
        return Fault(title, {miss.name: float(sigma.square().mean().sqrt())}, rms=True)
    exact = clause in (Clause.EMPTY_OUTPUT, Clause.EMPTY_GRAD) and miss.element.expected == "0"
    tolerance = 0.0 if exact else ELEMENT_LIMIT * float(checks.compare.budget(miss.name)[index])
    if clause == Clause.OUTPUT and checks.compare.within("out", checks.got["out"])[index]:  # outside the range of V
        low, high = expected.value_range
        right = checks.right["out"][index]
        tolerance = float(high[index] - right if checks.got["out"][index] > right else right - low[index])
    return Fault(title, {miss.name: tolerance}, index, step="refill" if verdict.diagnosis == "uninitialised" else step)


def _stopped(expected: Expected, traits: Traits, judgement: Judgement, clause: Clause, title: str) -> Fault:
    """A call that did not return has no element to point at, so the script only has to make it."""
    case, tolerances = expected.case, whole_case(expected, traits).tolerances
    step = next((step for step in judgement.stopped if CLAUSE_OF_STEP[step] == clause), "")
    if step == "lse-backward":
        return Fault(title, {"dq_lse": tolerances["dq"]})
    if step == "probes":
        return Fault(title, {"out": 0.3}, probe=tensors.probe_slices(case)[0])
    if step == "parts" and case.parts:
        return Fault(title, {"out": tolerances["out"]}, part=case.parts.index(min(case.parts)))
    return Fault(title, {name: tolerances[name] for name in ("out", "dq")}, step=step)


def _worst_part(checks: Checks, title: str) -> Fault:
    """A merge fails because some part's state is wrong, so the script shows that part."""
    states, expected, candidates = checks.states(), checks.expected, []
    for number, part in enumerate(tensors.parts(expected.inputs)):
        answers = zip(*(problem.forward() for problem in problems(part, expected.device)), strict=True)
        for name, pieces in zip(("out", "lse"), answers, strict=True):
            tolerance = 2 * ELEMENT_LIMIT * checks.compare.budget(name).max()
            excess = checks.compare.error(name, states[name][number], pack(pieces)) / tolerance
            index = tuple(int(n) for n in torch.unravel_index(excess.argmax(), excess.shape))
            candidates.append((float(excess.max()), Fault(title, {name: float(tolerance)}, index, part=number)))
    return max(candidates, key=lambda candidate: candidate[0])[1]
