"""`dropout`: the kept set follows torch's generator, has the right rate, and does not repeat itself.

The other clauses then hold the results to the oracle with that set.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from attn_conformance.backends.caller import Caller
from attn_conformance.cases import variations
from attn_conformance.cases.problem import Problem, Results
from attn_conformance.clauses.rule import Replay, Rule, Step, Turn
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.compare import Comparison, Measure, Miss
from attn_conformance.measure.dropout_masks import alike, as_planes, key_weights, rate_is_wrong, repetition, wrong_rate
from attn_conformance.measure.findings import Diagnosis, Lead
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Element

_SENTENCES = {
    "dropout-unseeded": "the same seed of torch's generator gives another kept set",
    "dropout-ignored": "dropout is ignored",
    "dropout-rate": "probabilities are dropped at another rate than dropout_p",
    "dropout-frozen": "the next call drops the same probabilities, so torch's generator is not advanced",
    "dropout-repeats": "the kept set repeats itself within a call",
}
FAULTS = tuple(_SENTENCES)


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
    return (
        bool(problem.options.get("dropout_p") and max(problem.kv_lens)) and problem.options.get("dropout_mask") is None
    )


def with_kept_set(problem: Problem, answer: Answer) -> Problem | None:
    """The problem that the kernel solved, or None if there is no telling which that was."""
    if not (found := answer.further.get(STEP.name)) or not _is_seeded(found):
        return None
    kept = as_planes(found["kept"].to(problem.q.device), problem.q_lens) != 0
    return replace(problem, options={**problem.options, "dropout_mask": kept})


def _visible(comparison: Comparison, keys: int) -> Tensor:
    grids = (each.grid(slice(0, len(each.rows)), slice(0, each.keys)) for each in comparison.expected.visibilities)
    return comparison.section.pack("out", (torch.nn.functional.pad(x, (0, keys - x.shape[3])) for x in grids))


def _measure(comparison: Comparison) -> Measure:
    found = comparison.further(STEP.name)
    p = comparison.problem.options["dropout_p"]
    q_lens = tuple(len(batch.rows) for batch in comparison.section.batches for _ in batch.sequences)
    visible = as_planes(_visible(comparison, found["kept"].shape[2]) & (found["kept"] < 2), q_lens)
    kept, following = (as_planes(found[name], q_lens) != 0 for name in ("kept", "next"))
    first = (..., slice(following.shape[3]))
    rate = wrong_rate(kept, visible, p)
    faults = {
        "dropout-unseeded": "" if _is_seeded(found) else "two calls under one seed drop other probabilities",
        "dropout-ignored": "" if (visible & ~kept).any() else rate,
        "dropout-rate": rate,
        "dropout-frozen": "two calls in a row drop the same probabilities"
        * bool(alike(kept[first], following, visible[first], p).any()),
        "dropout-repeats": repetition(kept, visible, p),
    }
    for fault, message in faults.items():
        if message:
            lead = Lead(STEP.name, which=(FAULTS.index(fault),))
            return Measure(Miss(fault, torch.ones(1), (), Element("the kept set", "random", "not so"), message, lead))
    return Measure(exercised=rate_is_wrong(0, int(visible.sum()), p))


STEP = Step(
    "kept",
    _recover,
    Turn.OTHER_INPUTS,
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
)
