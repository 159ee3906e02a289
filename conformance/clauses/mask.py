"""`mask`: the keys attended to are the keys asked for. With Q = 0 and V one-hot, the output counts them."""

from dataclasses import replace

import torch
from torch import Tensor

from attn_conformance.backends.caller import Caller
from attn_conformance.cases import Case, variations
from attn_conformance.cases.problem import Problem, Results
from attn_conformance.clauses.rule import Replay, Rule, Step
from attn_conformance.measure import pictures, probes
from attn_conformance.measure.compare import Comparison, Measure, Miss
from attn_conformance.measure.diagnosis import Symptoms, only
from attn_conformance.measure.error_places import edge
from attn_conformance.measure.findings import Diagnosis, Lead
from attn_conformance.reports.records import Picture

_MAX_RECOVERY_CALLS = 64
_MAX_RECOVERY_ROWS = 2048


def _probe(caller: Caller, keys: tuple[int, int]) -> Tensor:
    return caller.attend(caller.problem.changed(variations.probe(caller.problem, *keys))).results()["out"]


def _call(caller: Caller) -> Results:
    slices = variations.probe_slices(caller.problem)
    return {str(keys): caller.kept({"out": _probe(caller, keys)})["out"] for keys in slices}


def _measure(comparison: Comparison) -> Measure:
    seen = comparison.expected.keys_seen
    sharp = True
    for keys, got in probes.outputs(comparison).items():
        counts = comparison.expected.probe_counts(keys)
        if (bad := probes.miscounted(comparison.arithmetic, got, counts, seen)).any():
            right, limit = (
                x / seen.clamp(min=1) for x in (counts, probes.tolerance(comparison.arithmetic, counts, seen))
            )
            miss = comparison.miss("out", bad, got, "count other keys than those asked for", right, limit)
            assert miss
            miss = replace(miss, message=f"with Q = 0 and V one-hot, {miss.message}", keys=_wrong_keys(comparison))
            return Measure(miss.leading(step=probes.STEP, which=keys))
        if comparison.arithmetic.out_floor:  # an fp8 output cannot hold the weight of one key among many
            sharp &= bool((probes.tolerance(comparison.arithmetic, counts, seen) < 1).all())
    return Measure(exercised=sharp)


def _wrong_keys(comparison: Comparison) -> str:
    """The probes that count a key too few or too many. One wrong key also moves every other count a little."""
    wrong = []
    for keys, got in probes.outputs(comparison).items():
        counts = comparison.expected.probe_counts(keys)
        marked = (got > 0) != (counts > 0)
        if (marked & ~comparison.expected.empty).any():
            columns = marked.flatten(0, 1).any(0).nonzero()[:, 0]
            own_columns = keys[1] - keys[0] <= got.shape[2]
            wrong += [keys[0] + int(columns[0]), keys[0] + int(columns[-1])] if own_columns else [keys[0], keys[1] - 1]
    probed = sum(stop - start for start, stop in probes.outputs(comparison))
    which = "the wrong keys" if probed == max(comparison.problem.kv_lens) else f"of {probed:,} keys probed, the wrong"
    return f"{which} lie within {wrong[0]}-{wrong[-1]}{edge(wrong[0], comparison.problem.page)}" if wrong else ""


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    if miss.element.actual == "nan":
        return Diagnosis("nan", "the output is NaN even with equal logits")
    return only(symptoms.fits.forward)


def recover(caller: Caller, lead: Lead) -> Picture:
    """Of a long sequence, the first probed range that holds a wrong key. The lead's may only have felt the others."""
    problem = caller.problem
    (sequence,) = lead.sequences
    keys = problem.kv_lens[sequence]
    if keys <= _MAX_RECOVERY_CALLS * problem.v.shape[2]:
        return _recovered(caller, lead, 0, keys)
    for start, stop in (each for each in variations.probe_slices(problem) if each[0] < keys):
        picture = _recovered(caller, lead, start, min(stop, keys))
        if set("".join(picture.rows)) - set("#."):
            break
    return picture


def _recovered(caller: Caller, lead: Lead, left: int, right: int) -> Picture:
    """Reads the attended keys off probes that give each key a column of its own, for the queries near the lead's."""
    problem = caller.problem
    (sequence,) = lead.sequences
    first = sum(problem.q_lens[:sequence])
    width = problem.v.shape[2]
    top = (lead.index[0] - first) // _MAX_RECOVERY_ROWS * _MAX_RECOVERY_ROWS
    own = slice(first + top, first + min(top + _MAX_RECOVERY_ROWS, problem.q_lens[sequence])), lead.index[1]
    ranges = ((start, min(start + width, right)) for start in range(left, right, width))
    weights = [_probe(caller, keys)[own].to(problem.q.device, copy=True) for keys in ranges]
    return pictures.recovered_mask(problem, lead, torch.cat(weights, 1), top, left)


def _replay(case: Case, problem: Problem, keys: tuple[int, ...]) -> Replay:
    start, stop = keys or variations.probe_slices(problem)[0]
    return Replay([*variations.probe(problem, start, stop)])


RULE = Rule(
    applies=lambda expected: expected.any_live,
    measure=_measure,
    diagnose=_diagnose,
    steps=(Step(probes.STEP, _call, during="with Q = 0 and V one-hot", replay=_replay),),
    observed=lambda answer: probes.STEP in answer.further,
    picture=recover,
)
