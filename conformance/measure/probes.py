"""Reads probes: calls with Q = 0 and V one-hot, whose output counts the keys that were attended to."""

from dataclasses import replace

import torch
from torch import Tensor

from attn_conformance.cases import variations
from attn_conformance.cases.encodings import nearest_e4m3
from attn_conformance.cases.problem import Problem, Results
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.misses import Miss
from attn_conformance.rounding import Arithmetic

STEP = "probes"
# Every weight is exactly 1, so only the LSE's own rounding is left. This is far more than that, and less than log 2.
_LSE_LIMIT = 0.5


def named(keys: tuple[int, int], results: Results) -> Results:
    """One probe's results, as the step gives them."""
    return {f"{name} {keys}": x for name, x in results.items()}


def _by_keys(comparison: Comparison, name: str) -> dict[tuple[int, int], Tensor]:
    given = comparison.answer.further.get(STEP, {})
    own = [comparison.cut_one(name, x) for key, x in given.items() if key.startswith(f"{name} ")]
    return dict(zip(variations.probe_slices(comparison.problem), own, strict=False))


def outputs(comparison: Comparison) -> dict[tuple[int, int], Tensor]:
    """By the range of keys probed."""
    return _by_keys(comparison, "out")


def are_weighted(problem: Problem) -> bool:
    """A score_mod gives the keys unequal weights even with Q = 0. Each key then has a column of its own."""
    return problem.options.get("score_mod") is not None


def right_weights(expected: Expected, keys: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The output of a probe, and the rows that have one: a score_mod such as a logarithm has no value at 0."""
    out, lse = expected.of(expected.problem.changed(variations.probe(expected.problem, *keys))).forward()
    return out, lse.isfinite()


def faintest(arithmetic: Arithmetic) -> float:
    """The least weight that no right kernel rounds to 0."""
    return 2.0**-20 + 4 * (arithmetic.flush + arithmetic.out_floor)


def lse_miss(comparison: Comparison) -> Miss | None:
    """A probe's LSE is the log of the number of keys attended to. If those are the wrong keys, `mask` reports it."""
    if are_weighted(comparison.problem):
        return None
    seen = comparison.expected.keys_seen
    for keys, got in _by_keys(comparison, "lse").items():
        right = seen.double().log()
        within = (got - right).abs() <= _LSE_LIMIT  # which NaN is not
        bad = ~within & (seen > 0)
        if not bad.any() or _any_miscounted(comparison):
            continue
        why = "are not the log of the number of keys"
        miss = comparison.miss("lse", bad, got, why, right=right, limit=torch.full_like(got, _LSE_LIMIT))
        assert miss
        return replace(miss, message=f"with Q = 0, {miss.message}").leading(step=STEP, which=keys)
    return None


def _any_miscounted(comparison: Comparison) -> bool:
    seen = comparison.expected.keys_seen
    for keys, got in outputs(comparison).items():
        counts = comparison.expected.probe_counts(keys)
        if miscounted(comparison.arithmetic, got=got, counts=counts, keys_seen=seen).any():
            return True
    return False


def tolerance(arithmetic: Arithmetic, counts: Tensor, keys_seen: Tensor) -> Tensor:
    """In keys: about a third of one."""
    rounding = ((4 * arithmetic.u + 2 * arithmetic.stored) * counts).clamp(min=0.3)
    # In fp16 an output of 1 / keys can be subnormal.
    underflow = 2 * keys_seen * (arithmetic.eta * (1 + counts) + arithmetic.out_floor)
    return rounding + underflow


def miscounted(arithmetic: Arithmetic, *, got: Tensor, counts: Tensor, keys_seen: Tensor) -> Tensor:
    off_by = (got.double() * keys_seen - counts).abs()
    within = off_by <= tolerance(arithmetic, counts, keys_seen)  # which NaN is not
    if arithmetic.int8 and not within.all():
        # Weights that are normalised first are all 1 / keys, and fp8 rounds that to one of two known values.
        for gain in (256, 448):
            weight = nearest_e4m3(gain / keys_seen.float()) / gain
            alike = (got / weight - counts).abs() <= tolerance(arithmetic, counts, keys_seen)
            within |= alike.all(2, keepdim=True)
    return ~within & (keys_seen > 0)
