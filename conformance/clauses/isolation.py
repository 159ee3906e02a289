"""`isolation`: inputs come back unchanged, and nothing depends on memory or calls that are not the problem's own."""

import math
from collections.abc import Callable

import torch

from attn_conformance.backends.call import Call, layout_of
from attn_conformance.backends.caller import Caller, same_bits
from attn_conformance.cases import tensors, variations
from attn_conformance.cases.fields import PLAIN
from attn_conformance.cases.problem import PER_KEY, Results
from attn_conformance.clauses import sanitizers
from attn_conformance.clauses.rule import Replay, Rule, Step, Turn
from attn_conformance.measure.compare import Comparison, Measure, Miss
from attn_conformance.measure.diagnosis import REFILL, UNINITIALISED, Symptoms, unwritten
from attn_conformance.measure.findings import Diagnosis, Finding, Lead
from attn_conformance.measure.sightings import UnderSanitizer
from attn_conformance.reports.records import Element

_REPEATS = 8
_CHANGED = "changed"
_GAPS = "gaps"
_NEIGHBOURS = "neighbours"


def _changed(caller: Caller) -> Results:
    """An empty entry for each input that the call modified."""
    before = Call(caller.backend, caller.case, caller.problem).owned()
    return {name: torch.empty(0) for name, x in caller.first.owned().items() if not same_bits(x, before[name])}


def _dirty(caller: Caller) -> Results:
    case = caller.case
    q = case.q if max(case.q) == 1 else tuple(2 * n + 3 for n in case.q)
    longer = tuple(kv + n + 3 + (0 if case.q == case.kv else 2048) for n, kv in zip(case.q, case.kv, strict=True))
    other = {"parts": None, "seed": case.seed ^ 1, "values": "offset", "logits": None, "dropout": None, "learned": None}
    larger = case.but(q=q, kv=longer, **other)
    caller.whole(tensors.build(larger, caller.problem.q.device), larger)
    return caller.whole(caller.problem)


def _repeat(caller: Caller) -> Results:
    """For each element of each result, the repeat that strays furthest from the first call."""
    furthest: Results = {}
    for _ in range(_REPEATS):
        for name, again in caller.whole(caller.problem).items():
            first = caller.main[name].float()
            so_far = furthest.get(name, caller.main[name])
            strayed = [(x - first).abs().nan_to_num(math.inf).masked_fill(x == first, 0) for x in (again, so_far)]
            furthest[name] = torch.where(strayed[0] > strayed[1], again, so_far)
    return furthest


def _graph(caller: Caller) -> Results:
    """Captures the call on other values, then replays it on the problem's."""
    backend = caller.backend
    case = caller.case
    call = Call(backend, case, tensors.build(case.but(seed=case.seed ^ 1), caller.problem.q.device))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call.attend()
    for x, wanted in zip(call.inputs().values(), Call(backend, case, caller.problem).inputs().values(), strict=True):
        x.copy_(wanted)
    graph.replay()
    return caller.kept(call.results())


def _reuse(name: str, run: Callable[[Caller], Results], during: str, calls: int = 1) -> Step:
    replay = Replay(calls=calls, loss="out")
    return Step(name, run, Turn.HOSTILE, lambda caller: caller.case.reuse == name, during, replay=lambda *_: replay)


# Each step with what it means if that step finds something. All but the first two repeat the call under a change that
# must not matter.
_DIAGNOSES = {
    Step(_CHANGED, _changed, Turn.RIGHT_AFTER, replay=lambda *_: Replay(watch_inputs=True, loss="out")): Diagnosis(
        "input-modified", "the call writes to its input {}"
    ),
    Step(
        REFILL,  # a NaN that goes away when free memory holds zeros was never written
        lambda caller: caller.whole(caller.problem, byte=0),
        Turn.RIGHT_AFTER,
        when=lambda caller: any(x.isnan().any() for x in caller.main.values()),
        always=True,
        replay=lambda *_: Replay(dirty_memory=True),
    ): UNINITIALISED,
    Step(
        _GAPS,
        lambda caller: caller.whole(caller.problem, fill=variations.poison_value(caller.case)),
        Turn.HOSTILE,
        when=lambda caller: layout_of(caller.backend, caller.case).has_gaps or caller.case.views != PLAIN,
        during="with poison in unowned storage",
        replay=lambda case, *_: Replay(fill=variations.poison_value(case), loss="out"),
    ): Diagnosis("unowned-storage", "the result depends on storage that the call does not own"),
    Step(
        _NEIGHBOURS,
        lambda caller: caller.whole(caller.problem.changed(variations.poisoned_neighbours(caller.case))),
        Turn.HOSTILE,
        when=lambda caller: caller.case.poison and caller.case.batch > 1,
        during="with poison in other requests",
        replay=lambda case, *_: Replay([*variations.poisoned_neighbours(case)], loss="out"),
    ): Diagnosis("other-request", "the result depends on the keys or values of another request"),
    _reuse("dirty", _dirty, "around a larger call"): Diagnosis("stale-state", "the result changes after a larger call"),
    _reuse("repeat", _repeat, "", 1 + _REPEATS): Diagnosis(
        "stale-state", "the result changes when the call is repeated"
    ),
    _reuse("graph", _graph, "under CUDA graph capture"): Diagnosis(
        "stale-state", "the result changes when the call is replayed from a CUDA graph"
    ),
}


def _measure(comparison: Comparison) -> Measure:
    problem = comparison.problem
    for name in comparison.answer.further[_CHANGED]:
        element = Element(name, "unchanged", "changed")
        message = f"the call changed its input {name}"
        return Measure(Miss(name, torch.ones(1), (), element, message, Lead(_CHANGED)))
    for name, bad in unwritten(comparison).items():
        miss = comparison.miss(name, bad, comparison.got[name], "hold what free memory held")
        return Measure(miss and miss.leading(step=REFILL))
    for step in (step.name for step in _DIAGNOSES if step.turn is Turn.HOSTILE):
        for name, again in comparison.further(step).items():
            bad = comparison.newly_wrong(name, again)
            if step == _NEIGHBOURS:
                odd = variations.in_odd_sequence(problem.kv_lens if name in PER_KEY else problem.q_lens, bad.device)
                bad &= ~odd[comparison.section.tokens(name)]
            if miss := comparison.miss(name, bad, again, "went wrong on a second call"):
                return Measure(miss.leading(step=step))
    return Measure()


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
    observed=lambda answer: _CHANGED in answer.further and not answer.died,
    watchers={"racecheck": _sanitized, "initcheck": _sanitized},
    scripted=_GAPS,
)
