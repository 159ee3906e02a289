"""`cache`: after a call that appends, the cache holds the new keys and values, and nothing else in it has changed."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_conformance.backends.call import Call
from attn_conformance.backends.caller import Caller, as_bits
from attn_conformance.cases.problem import Results
from attn_conformance.clauses.rule import Replay, Rule, Step
from attn_conformance.measure import other_calls
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.diagnosis import UNEXPLAINED, Symptoms, only
from attn_conformance.measure.findings import Diagnosis, Lead
from attn_conformance.measure.misses import Measure, Miss, first_of
from attn_conformance.reports.records import Element
from attn_conformance.rounding import Arithmetic

_STRAY = "stray"
_FILL = 7.0  # of the free slots; with 0, an unmasked store of a padded tile would not show
_ROUNDINGS = 4  # of a key that is turned in its own dtype: two products and their sum, with room


def stray_slots(before: Tensor, after: Tensor, slots: Tensor) -> Tensor:
    """The slots of a cache that changed, though no key belongs there."""
    changed = (as_bits(before.contiguous()) != as_bits(after.contiguous())).flatten(2).any(2).flatten()
    return changed.index_fill_(0, slots, False).nonzero()[:, 0]


def _read_back(caller: Caller) -> Results:
    call = caller.attend(caller.problem, fill=_FILL)
    untouched = Call(caller.backend, caller.case, caller.problem, _FILL)
    caches = zip(untouched.tensors[1:], call.tensors[1:], strict=True)
    strays = [stray_slots(before, after, call.slots()) for before, after in caches]
    return caller.kept(call.caches() | {_STRAY: torch.cat(strays).unique()}) | caller.differing(call.results())


class _Contents(NamedTuple):
    """Of the cache of keys, or that of values, for one section."""

    got: Tensor
    right: Tensor
    given: Tensor  # before any rotary embedding


def _contents(comparison: Comparison, name: str) -> _Contents:
    section = comparison.section
    tensor = name.removeprefix("cached_")
    return _Contents(
        got=section.cut(name, comparison.answer.further[STEP.name][name]),
        right=section.pack(name, (getattr(attention, tensor) for attention in comparison.expected.attentions)),
        given=section.cut(name, getattr(comparison.problem, tensor)),
    )


def _new(comparison: Comparison) -> Tensor:
    """Whether each key is one that the call appends."""
    section = comparison.section
    is_new = [torch.arange(batch.keys) >= batch.keys - batch.queries for batch in section.batches]
    return section.pack("dk", (x[None, None, :, None] for x in is_new)).to(comparison.problem.k.device)


def _stray(comparison: Comparison) -> Tensor:
    """A user's tensors do not say what the cache held before."""
    return comparison.answer.further[STEP.name].get(_STRAY, torch.empty(0))


def _miss(comparison: Comparison, name: str) -> Miss | None:
    got, right, given = _contents(comparison, name)
    limit = torch.zeros_like(right[..., :1])
    turned = name == "cached_k" and comparison.problem.options.get("rotary_cos") is not None
    if turned and right.numel():
        plain = Arithmetic.of(comparison.problem.q.dtype, "fp32")
        largest = given.abs().amax(2, keepdim=True).double()
        limit = _new(comparison) * (_ROUNDINGS * plain.u * largest + 2 * plain.eta)
    bad = ~((got - right).abs() <= limit) & (got != right) & ~right.isnan()
    return comparison.miss(name, bad, got, "of the cache are wrong after the call", right=right, limit=limit)


def _measure(comparison: Comparison) -> Measure:
    if miss := first_of(_miss(comparison, name) for name in ("cached_k", "cached_v")):
        return Measure(miss.leading(step=STEP.name))
    stray = _stray(comparison)
    if not len(stray):
        return Measure(other_calls.forward_miss(comparison, STEP.name, "went wrong with other values in free slots"))
    slot = int(stray[0])
    message = f"{len(stray):,} slots of the cache changed that hold no key of any request; the first is slot {slot}"
    element = Element(f"cache[slot={slot}]", "unchanged", "changed")
    return Measure(Miss(name=_STRAY, element=element, message=message, lead=Lead(STEP.name)))


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    comparison = symptoms.comparison
    if miss.name in ("out", "lse"):
        return Diagnosis("unowned-storage", "the result depends on slots of the cache that hold no key")
    if miss.name == _STRAY or (miss.bad & ~_new(comparison)).any():
        return Diagnosis("cache-stray-write", "the call writes to slots of the cache that are not the new keys'")
    if symptoms.fits.forward:
        return only(symptoms.fits.forward)
    got, _, given = _contents(comparison, miss.name)
    rows = miss.bad.any(2)
    if len(_stray(comparison)):
        return Diagnosis("cache-stray-write", "new keys are written to other slots of the cache than their own")
    if (got[rows] == got[rows][0, 0]).all():
        return Diagnosis("cache-not-written", "new keys or values are not written to the cache")
    if torch.equal(got[rows], given[rows]):
        return Diagnosis("cache-unrotated", "the new keys are stored without their rotary embedding")
    return UNEXPLAINED


STEP = Step(
    "cache", _read_back, when=lambda caller: caller.case.append, replay=lambda *_: Replay(cache=True, fill=_FILL)
)

RULE = Rule(
    applies=lambda expected: expected.problem.appends and expected.section.count("dk"),
    measure=_measure,
    diagnose=_diagnose,
    steps=(STEP,),
    observed=lambda answer: STEP.name in answer.further,
)
