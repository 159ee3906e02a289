"""`dropout`: the kept set follows torch's generator, has the right rate, and does not repeat itself.

The other clauses then hold the results to the oracle with that set.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from attn_conformance.backends.caller import Caller
from attn_conformance.cases import variations
from attn_conformance.cases.problem import Problem, Results
from attn_conformance.clauses.rule import Choice, Replay, Rule, Step
from attn_conformance.measure import sharpness
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.dropout_masks import (
    alike,
    as_planes,
    key_weights,
    rate_is_wrong,
    repetition,
    wrong_overall,
    wrong_rate,
)
from attn_conformance.measure.findings import Diagnosis, Lead
from attn_conformance.measure.misses import Measure, Miss
from attn_conformance.measure.sharpness import Sharpness
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Element

_SENTENCES = {
    "dropout-unseeded": "the same seed of torch's generator gives another kept set",
    "dropout-ignored": "dropout is ignored",
    "dropout-rate": "probabilities are dropped at another rate than dropout_p",
    "dropout-frozen": "the next call drops the same probabilities, so torch's generator is not advanced",
    "dropout-repeats": "the kept set repeats itself within a call",
    "nan": "with dropout the output is NaN, even with equal logits",
}
FAULTS = tuple(_SENTENCES)
_UNKNOWN_SET = "there is no telling which probabilities the kernel dropped; see its `dropout` clause first"


def _probe(caller: Caller, start: int, stop: int, seeded: bool = True) -> Tensor:
    probed = caller.problem.changed(variations.probe(caller.problem, start, stop, but_for="dropout_p"))
    return caller.attend(probed, seeded=seeded).results()["out"]


def _recover(caller: Caller) -> Results:
    """The whole set; and its first keys again under the same seed, and then with the generator left to run on."""
    keys = max(caller.problem.kv_lens)
    columns = caller.problem.v.shape[2]
    found = {"kept": key_weights(partial(_probe, caller), keys, columns)}
    for name, seeded in (("again", True), ("next", False)):
        found[name] = key_weights(partial(_probe, caller, seeded=seeded), min(keys, columns), columns)
    return caller.kept(found)


def _is_seeded(found: Results) -> bool:
    return torch.equal(found["again"], found["kept"][..., : found["again"].shape[2]])


def awaits_kept_set(problem: Problem) -> bool:
    drops = problem.options.get("dropout_p") and max(problem.kv_lens)
    return bool(drops) and problem.options.get("dropout_mask") is None


def with_kept_set(problem: Problem, answer: Answer) -> Problem | None:
    """The problem that the kernel solved, or None if there is no telling which that was."""
    found = answer.further.get(STEP.name)
    if not found or not _is_seeded(found):
        return None
    kept = as_planes(found["kept"].to(problem.q.device), problem.q_lens) != 0
    return replace(problem, options={**problem.options, "dropout_mask": kept})


def _visible(comparison: Comparison, keys: int) -> Tensor:
    """[T, H, keys]."""
    grids = []
    for visibility in comparison.expected.visibilities:
        grid = visibility.grid(slice(0, len(visibility.rows)), slice(0, visibility.keys))
        grids.append(torch.nn.functional.pad(grid, (0, keys - visibility.keys)))
    return comparison.section.pack("out", grids)


def _measure(comparison: Comparison) -> Measure:
    found = comparison.further(STEP.name)
    p = comparison.problem.options["dropout_p"]
    q_lens = tuple(len(batch.rows) for batch in comparison.section.batches for _ in batch.sequences)
    readable = found["kept"] < 2
    asked = _visible(comparison, found["kept"].shape[2])
    visible = as_planes(asked & readable, q_lens)
    kept = as_planes(found["kept"], q_lens) != 0
    following = as_planes(found["next"], q_lens) != 0
    first_keys = (..., slice(following.shape[3]))
    if not _is_seeded(found):
        return _broken("dropout-unseeded", "two calls under one seed drop other probabilities")
    if (asked & ~readable).any():
        return _broken("nan", "with Q = 0 and V one-hot, the output is NaN in rows that have keys")
    if message := wrong_overall(kept, visible, p):
        return _broken("dropout-rate" if (visible & ~kept).any() else "dropout-ignored", message)
    if alike(kept[first_keys], following, visible[first_keys], p).any():
        return _broken("dropout-frozen", "two calls in a row drop the same probabilities")
    if message := repetition(kept, visible, p):
        return _broken("dropout-repeats", message)
    # Draws that repeat are not independent, and would fail these too.
    if message := wrong_rate(kept, visible, p):
        return _broken("dropout-rate", message)
    if message := wrong_rate(following, visible[first_keys], p):
        return _broken("dropout-rate", f"on the next call, {message}")
    return Measure(sharpness={"the kept set": _sharpness(int(visible.sum()), p)})


def _sharpness(count: int, p: float) -> Sharpness:
    """Of the rate over all. An error of 1 is a kernel that drops nothing."""
    blind = Sharpness(math.inf, judged=False)
    return sharpness.by_trial(blind, lambda share: rate_is_wrong(round(count * p * (1 - share)), count, p))


def _broken(fault: str, message: str) -> Measure:
    element = Element("the kept set", "random", "not so")
    lead = Lead(STEP.name, which=(FAULTS.index(fault),))
    return Measure(Miss(name=fault, element=element, message=message, lead=lead))


STEP = Step(
    "kept",
    _recover,
    when=lambda caller: awaits_kept_set(caller.problem),
    during="with Q = 0 and V one-hot",
    always=True,
    replay=lambda case, problem, which: Replay(kept_set=FAULTS[which[0]] if which else FAULTS[0]),
)

RULE = Rule(
    applies=lambda expected: expected.problem.options.get("dropout_p") and expected.any_live,
    measure=_measure,
    diagnose=lambda symptoms, miss: Diagnosis(miss.name, _SENTENCES[miss.name]),
    steps=(STEP,),
    observed=lambda answer: STEP.name in answer.further,
    follows=(Clause.MASK,),
    takes_its_causes_name=True,
    choice=Choice(is_open=awaits_kept_set, made=with_kept_set, unknown=_UNKNOWN_SET),
    if_blunt="{} has too few probabilities to tell dropout from none; try more queries or keys",
    whatever_the_choice=True,
)
