"""`mask`: the keys attended to are the keys asked for. With Q = 0 and V one-hot, the output counts them."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from attn_conformance.backends import formats
from attn_conformance.backends.caller import Caller
from attn_conformance.cases import Case, variations
from attn_conformance.cases.problem import Problem, Results
from attn_conformance.clauses.rule import Replay, Rule, Step
from attn_conformance.measure import pictures, probes, sharpness, sizes
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.diagnosis import Symptoms, only
from attn_conformance.measure.error_places import edge
from attn_conformance.measure.expected import Expected, arithmetic_of
from attn_conformance.measure.findings import Diagnosis, Lead
from attn_conformance.measure.misses import Measure, Miss
from attn_conformance.measure.sections import Section
from attn_conformance.measure.sharpness import Sharpness
from attn_conformance.reports.records import Picture

_MAX_RECOVERY_CALLS = 64
_MAX_RECOVERY_ROWS = 2048


def _probe(caller: Caller, keys: tuple[int, int]) -> Results:
    results = caller.attend(caller.problem.changed(variations.probe(caller.problem, *keys))).results()
    return results | {"out": formats.as_if_exact(results["out"], caller.backend.kv_format, caller.case)}


def _call(caller: Caller) -> Results:
    results: Results = {}
    for keys in variations.probe_slices(caller.problem):
        results |= caller.kept(probes.named(keys, _probe(caller, keys)))
    return results


def _measure(comparison: Comparison) -> Measure:
    return _measure_weights(comparison) if probes.are_weighted(comparison.problem) else _measure_counts(comparison)


def _measure_weights(comparison: Comparison) -> Measure:
    """Only whether a key has any weight counts here. How much is for `output` to judge."""
    expected = comparison.expected
    faintest = probes.faintest(comparison.arithmetic)
    wrong = {}
    rights = {}
    shows_a_weight = False
    for keys, got in probes.outputs(comparison).items():
        rights[keys], has_weights = probes.right_weights(expected, keys)
        shows_a_weight |= bool(has_weights.any())
        leaks = (expected.probe_counts(keys) == 0) & (got != 0)
        lost = (rights[keys] > faintest) & ~(got > 0)
        bad = (leaks | lost) & has_weights & ~expected.empty
        if bad.any():
            wrong[keys] = (got, bad)
    if not wrong:
        return Measure(doubt="" if shows_a_weight else "with Q = 0, the score_mod gives no key a weight")
    keys, (got, bad) = next(iter(wrong.items()))
    limit = (got - rights[keys]).abs().nan_to_num_(0, 0, 0) / 2
    miss = comparison.miss("out", bad, got, "show other keys than those asked for", right=rights[keys], limit=limit)
    assert miss
    columns = [start + bad.flatten(0, 1).any(0).nonzero()[:, 0] for (start, _), (_, bad) in wrong.items()]
    where = f"of the keys probed, the wrong lie within {int(columns[0][0])}-{int(columns[-1][-1])}"
    miss = replace(miss, message=f"with Q = 0 and V one-hot, {miss.message}", keys=where)
    return Measure(miss.leading(step=probes.STEP, which=keys))


def _measure_counts(comparison: Comparison) -> Measure:
    arithmetic = comparison.arithmetic
    seen = comparison.expected.keys_seen
    catches = math.inf
    shows_one_key = True
    for keys, got in probes.outputs(comparison).items():
        counts = comparison.expected.probe_counts(keys)
        bad = probes.miscounted(arithmetic, got=got, counts=counts, keys_seen=seen)
        if bad.any():
            return Measure(_miss(comparison, keys, got=got, bad=bad))
        tolerance = probes.tolerance(arithmetic, counts, seen)
        catches = min(catches, sharpness.of_elements(size=counts, limit=tolerance).catches)
        if arithmetic.out_floor:  # an fp8 output cannot hold the weight of one key among many
            shows_one_key &= bool((tolerance < 1).all())
    if catches == math.inf and shows_one_key:  # no query sees a key that was probed, so zero is right
        return Measure()
    return Measure(sharpness={"out": Sharpness(catches, judged=shows_one_key and catches < 1)})


def _miss(comparison: Comparison, keys: tuple[int, int], *, got: Tensor, bad: Tensor) -> Miss:
    seen = comparison.expected.keys_seen
    counts = comparison.expected.probe_counts(keys)
    right = counts / seen.clamp(min=1)
    limit = probes.tolerance(comparison.arithmetic, counts, seen) / seen.clamp(min=1)
    miss = comparison.miss("out", bad, got, "count other keys than those asked for", right=right, limit=limit)
    assert miss
    message = f"with Q = 0 and V one-hot, {miss.message}"
    miss = replace(miss, message=message, keys=_wrong_keys(comparison), error=_size(comparison))
    return miss.leading(step=probes.STEP, which=keys)


def _size(comparison: Comparison) -> float:
    """The probes of a row, side by side, are its weights. So they count as one row."""
    seen = comparison.expected.keys_seen
    errors = []
    rights = []
    wrong = torch.zeros_like(seen, dtype=torch.bool)
    for keys, got in probes.outputs(comparison).items():
        counts = comparison.expected.probe_counts(keys)
        right = counts / seen.clamp(min=1)
        errors.append(sizes.norms(sizes.distance(got, right)))
        rights.append(sizes.norms(right))
        wrong |= probes.miscounted(comparison.arithmetic, got=got, counts=counts, keys_seen=seen).any(2, keepdim=True)
    return sizes.of_norms(
        errors=sizes.norms(torch.cat(errors, 2)), sizes=sizes.norms(torch.cat(rights, 2)), rows=wrong, width=1
    )


def _wrong_keys(comparison: Comparison) -> str:
    """The probes that count a key too few or too many. One wrong key also moves every other count a little."""
    outputs = probes.outputs(comparison)
    wrong = []
    for (start, stop), got in outputs.items():
        counts = comparison.expected.probe_counts((start, stop))
        marked = (got > 0) != (counts > 0)
        if not (marked & ~comparison.expected.empty).any():
            continue
        if stop - start <= got.shape[2]:  # each key has a column of its own
            columns = marked.flatten(0, 1).any(0).nonzero()[:, 0]
            wrong += [start + int(columns[0]), start + int(columns[-1])]
        else:
            wrong += [start, stop - 1]
    if not wrong:
        return ""
    probed = sum(stop - start for start, stop in outputs)
    which = "the wrong keys" if probed == max(comparison.problem.kv_lens) else f"of {probed:,} keys probed, the wrong"
    return f"{which} lie within {wrong[0]}-{wrong[-1]}{edge(wrong[0], comparison.problem.page)}"


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    if symptoms.nan_is_of_a_dropped_tile:
        return only(symptoms.fits.dropped_tile)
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
        if picture.shows_a_fault:
            break
    return picture


def _recovered(caller: Caller, lead: Lead, left: int, right: int) -> Picture:
    """Reads the attended keys off probes that give each key a column of its own, for the queries near the lead's."""
    problem = caller.problem
    (sequence,) = lead.sequences
    first = sum(problem.q_lens[:sequence])
    width = problem.v.shape[2]
    top = (lead.index[0] - first) // _MAX_RECOVERY_ROWS * _MAX_RECOVERY_ROWS
    bottom = min(top + _MAX_RECOVERY_ROWS, problem.q_lens[sequence])
    head = lead.index[1]
    slices = [(start, min(start + width, right)) for start in range(left, right, width)]
    rows = slice(first + top, first + bottom)
    weights = [_probe(caller, keys)["out"][rows, head].to(problem.q.device, copy=True) for keys in slices]
    too_faint = None
    if probes.are_weighted(problem):
        expected = Expected(Section(replace(problem, sample=None), lead.sequences, lead.kv_heads))
        own_head = head - expected.section.heads().start
        rights = [probes.right_weights(expected, keys)[0][top:bottom, own_head] for keys in slices]
        too_faint = torch.cat(rights, 1) <= probes.faintest(arithmetic_of(problem, caller.backend.precision))
    return pictures.recovered_mask(problem, lead, torch.cat(weights, 1), top=top, left=left, too_faint=too_faint)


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
    if_blunt="{} has too few bits to show the weight of one key among so many; try fewer keys",
    whatever_the_choice=True,
)
