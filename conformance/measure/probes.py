"""Reads probes: calls with Q = 0 and V one-hot, whose output counts the keys that were attended to."""

from torch import Tensor

from attn_conformance.cases import variations
from attn_conformance.measure.compare import Comparison
from attn_conformance.rounding import Arithmetic

STEP = "probes"


def outputs(comparison: Comparison) -> dict[tuple[int, int], Tensor]:
    """By the range of keys probed."""
    ranges = variations.probe_slices(comparison.problem)
    return dict(zip(ranges, comparison.further(STEP).values(), strict=False))


def tolerance(arithmetic: Arithmetic, counts: Tensor, keys_seen: Tensor) -> Tensor:
    """In keys: about a third of one."""
    rounding = (4 * arithmetic.u * counts).clamp(min=0.3)
    # In fp16 an output of 1 / keys can be subnormal.
    underflow = 2 * keys_seen * (arithmetic.eta * (1 + counts) + arithmetic.out_floor)
    return rounding + underflow


def miscounted(arithmetic: Arithmetic, *, got: Tensor, counts: Tensor, keys_seen: Tensor) -> Tensor:
    off_by = (got.double() * keys_seen - counts).abs()
    within = off_by <= tolerance(arithmetic, counts, keys_seen)  # which NaN is not
    return ~within & (keys_seen > 0)
