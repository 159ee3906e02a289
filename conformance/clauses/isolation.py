"""`isolation`: inputs come back unchanged, and nothing depends on memory or calls that are not the problem's own."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends import extending
from attn_conformance.backends.base import Backend, Unsupported
from attn_conformance.backends.call import Call, layout_of
from attn_conformance.backends.caller import Caller, same_bits
from attn_conformance.cases import Case, tensors, variations
from attn_conformance.cases.fields import PLAIN
from attn_conformance.cases.problem import PER_KEY, Results
from attn_conformance.clauses import sanitizers
from attn_conformance.clauses.rule import Replay, Rule, Stage, Step
from attn_conformance.measure import bitwise, other_calls
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.diagnosis import REFILL, UNINITIALISED, Symptoms, unwritten
from attn_conformance.measure.findings import Diagnosis, Finding, Lead
from attn_conformance.measure.misses import Measure, Miss, first_of
from attn_conformance.measure.sightings import UnderSanitizer
from attn_conformance.reports.records import Element

_REPEATS = 8


def _changed(caller: Caller) -> Results:
    """An empty entry for each input that the call modified."""
    before = Call(caller.backend, caller.case, caller.problem).owned()
    return {name: torch.empty(0) for name, x in caller.first.owned().items() if not same_bits(x, before[name])}


def _larger(backend: Backend, case: Case) -> Case:
    """It stays a decode or a square prefill if the case is one, so that it takes the same kernel."""
    multiple = backend.capabilities.length_multiple
    more = 3 if multiple == 1 else multiple
    q = case.q if max(case.q) == 1 else tuple(2 * n + more for n in case.q)
    more_keys = more if case.q == case.kv else more + 2048 // multiple * multiple
    kv = tuple(keys + queries + more_keys for queries, keys in zip(case.q, case.kv, strict=True))
    larger = case.but(
        q=q, kv=kv, parts=None, seed=case.seed ^ 1, values="offset", logits=None, dropout=None, learned=None
    )
    return larger.but(extension=None) if extending.why_not(backend, larger) else larger


def _dirty(caller: Caller) -> Results:
    """The call again, after a larger one that leaves other values in any workspace."""
    larger = _larger(caller.backend, caller.case)
    if reason := extending.why_not(caller.backend, larger):
        raise Unsupported(reason)
    problem = tensors.build(larger, caller.problem.q.device)
    caller.whole(extending.extended(problem, caller.backend, larger), larger)
    return caller.whole(caller.problem)


def _graph(caller: Caller) -> Results:
    """Captures the call on other values, then replays it on the problem's."""
    backend = caller.backend
    case = caller.case
    call = Call(backend, case, tensors.build(case.but(seed=case.seed ^ 1), caller.problem.q.device))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call.attend()
    wanted = Call(backend, case, caller.problem).inputs()
    for name, x in call.inputs().items():
        x.copy_(wanted[name])
    graph.replay()
    return caller.kept(call.results())


def _reuse(name: str, run: Callable[[Caller], Results], *, during: str = "", **replayed: Any) -> Step:
    """The step of the cases with `reuse=name`."""
    replay = Replay(loss="out", **replayed)
    return Step(
        name,
        run,
        stage=Stage.HOSTILE,
        when=lambda caller: caller.case.reuse == name,
        during=during,
        replay=lambda *_: replay,
    )


_CHANGED_STEP = Step(
    "changed", _changed, stage=Stage.RIGHT_AFTER, replay=lambda *_: Replay(watch_inputs=True, loss="out")
)
# A NaN that goes away when free memory holds zeros was never written.
_REFILL_STEP = Step(
    REFILL,
    lambda caller: caller.whole(caller.problem, byte=0),
    stage=Stage.RIGHT_AFTER,
    when=lambda caller: any(x.isnan().any() for x in caller.main.values()),
    always=True,
    replay=lambda *_: Replay(dirty_memory=True),
)
# The hostile steps repeat the call under a change that must not matter.
_GAPS_STEP = Step(
    "gaps",
    lambda caller: caller.whole(caller.problem, fill=variations.poison_value(caller.case)),
    stage=Stage.HOSTILE,
    when=lambda caller: layout_of(caller.backend, caller.case).has_gaps or caller.case.views != PLAIN,
    during="with poison in unowned storage",
    replay=lambda case, *_: Replay(fill=variations.poison_value(case), loss="out"),
)
_NEIGHBOURS_STEP = Step(
    "neighbours",
    lambda caller: caller.whole(caller.problem.changed(variations.poisoned_neighbours(caller.case))),
    stage=Stage.HOSTILE,
    when=lambda caller: caller.case.poison and caller.case.batch > 1,
    during="with poison in other requests",
    replay=lambda case, *_: Replay([*variations.poisoned_neighbours(case)], loss="out"),
)
_DIRTY_STEP = _reuse(
    "dirty", _dirty, during="around a larger call", earlier=lambda backend, case: (case, _larger(backend, case))
)
_REPEAT_STEP = _reuse("repeat", lambda caller: bitwise.furthest_repeats(caller, _REPEATS), calls=1 + _REPEATS)
_GRAPH_STEP = _reuse("graph", _graph, during="under CUDA graph capture")

# What it means if a step finds something.
_DIAGNOSES = {
    _CHANGED_STEP: Diagnosis("input-modified", "the call writes to its input {}"),
    _REFILL_STEP: UNINITIALISED,
    _GAPS_STEP: Diagnosis("unowned-storage", "the result depends on storage that the call does not own"),
    _NEIGHBOURS_STEP: Diagnosis("other-request", "the result depends on the keys or values of another request"),
    _DIRTY_STEP: Diagnosis("stale-state", "the result changes after a larger call"),
    _REPEAT_STEP: Diagnosis("stale-state", "the result changes when the call is repeated"),
    _GRAPH_STEP: Diagnosis("stale-state", "the result changes when the call is replayed from a CUDA graph"),
}


def _measure(comparison: Comparison) -> Measure:
    hostile = [step for step in _DIAGNOSES if step.stage is Stage.HOSTILE]
    differing = [name for step in hostile for name in comparison.answer.further.get(step.name, {})]
    return Measure(first_of(_misses(comparison, hostile)), sharpness=other_calls.sharpness(comparison, differing))


def _misses(comparison: Comparison, hostile: list[Step]) -> Iterator[Miss | None]:
    for name in comparison.answer.further[_CHANGED_STEP.name]:
        element = Element(name, "unchanged", "changed")
        message = f"the call changed its input {name}"
        yield Miss(name=name, element=element, message=message, lead=Lead(_CHANGED_STEP.name))
    for name, bad in unwritten(comparison).items():
        miss = comparison.miss(name, bad, comparison.got[name], "hold what free memory held")
        yield miss and miss.leading(step=REFILL)
    for step in hostile:
        for name, again in comparison.further(step.name).items():
            bad = other_calls.newly_wrong(comparison, name, again)
            if step is _NEIGHBOURS_STEP:
                bad &= ~_poisoned(comparison, name)
            miss = comparison.miss(name, bad, again, "went wrong on a second call")
            yield miss and miss.leading(step=step.name)


def _poisoned(comparison: Comparison, name: str) -> Tensor:
    """The tokens of the requests that hold the poison, whose own results may be anything."""
    problem = comparison.problem
    lengths = problem.kv_lens if name in PER_KEY else problem.q_lens
    return variations.in_odd_sequence(lengths, problem.q.device)[comparison.section.tokens(name)]


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    diagnosis = next(diagnosis for step, diagnosis in _DIAGNOSES.items() if step.name == miss.lead.step)
    return diagnosis._replace(sentence=diagnosis.sentence.format(miss.name))


def _sanitized(seen: UnderSanitizer) -> Finding | None:
    """A sanitizer looks for one way of many to break this clause, so its silence is no pass."""
    return sanitizers.finding(seen) if seen.faults or seen.troubles else None


RULE = Rule(
    applies=lambda expected: expected.section.count("out"),
    measure=_measure,
    diagnose=_diagnose,
    steps=tuple(_DIAGNOSES),
    observed=lambda answer: _CHANGED_STEP.name in answer.further and not answer.died,
    watchers={"racecheck": _sanitized, "initcheck": _sanitized},
    scripted=_GAPS_STEP.name,
)
