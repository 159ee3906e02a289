"""How wrong a wrong result is: its worst row's error, as a share of the right value.

The budget decides whether a result is wrong. This says how much, in a figure that a baseline can hold.
"""

import math
from decimal import ROUND_CEILING, Context

import torch
from torch import Tensor

from attn_conformance.reports.records import UNBOUNDED

# No row counts as smaller than this share of the median one. Otherwise a slight fault would look huge in a row whose
# terms happen to cancel.
_FLOOR = 1 / 4
# A row this far below its budget is 0 but for the oracle's own rounding.
_ORACLE_NOISE = 1e-6


def norms(x: Tensor) -> Tensor:
    """Of each row, with the last axis kept."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float64)


def distance(got: Tensor, right: Tensor) -> Tensor:
    """|got - right|, which is 0 between equal infinities or where nothing is right, and infinite for NaN."""
    apart = (got.double() - right).abs_().nan_to_num_(nan=math.inf, posinf=math.inf)
    return apart.masked_fill_((got == right) | right.isnan(), 0)


def of_rows(*, got: Tensor, right: Tensor, rows: Tensor, budget: Tensor | None = None) -> float:
    """The worst of `rows`, which is [T, H, 1]."""
    sizes = norms(right.nan_to_num(0, 0, 0))
    if budget is not None:
        sizes.masked_fill_(sizes <= _ORACLE_NOISE * norms(budget), 0)
    return of_norms(errors=norms(distance(got, right)), sizes=sizes, rows=rows, width=got.shape[-1])


def of_norms(*, errors: Tensor, sizes: Tensor, rows: Tensor, width: int) -> float:
    """The same from the norms of each row's error and right value. Where all of those are 0, the unit is 1."""
    nonzero = sizes[sizes > 0]
    floor = _FLOOR * float(nonzero.median()) if len(nonzero) else math.sqrt(width)
    shares = errors / sizes.clamp(min=floor)
    return float(shares.masked_fill_(~rows, 0).max())


def of_lse(*, got: Tensor, right: Tensor, rows: Tensor) -> float | None:
    """The error in the sum of weights whose log it is. A finite sentinel in an empty row has no such size."""
    got = got[rows].double()
    right = right[rows]
    if not got.isfinite().all():
        return math.inf
    has_weight = right.isfinite()
    if not has_weight.any():
        return None
    return float((got - right)[has_weight].expm1().abs().max())


def rms_share(squares: list[tuple[float, float]]) -> float | None:
    """From each section's sums of the squared errors and of the squared right values."""
    of_right = sum(right for _, right in squares)
    return math.sqrt(sum(error for error, _ in squares) / of_right) if of_right else None


def worst(*errors: float | None) -> float | None:
    return max((error for error in errors if error is not None), default=None)


def shown(error: float | None) -> float | None:
    """As a verdict holds it."""
    return None if error is None else float(f"{min(error, UNBOUNDED):.2g}")


def shown_at_least(share: float) -> float:
    """The same, but rounded up."""
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(f"{min(share, UNBOUNDED):.6g}"))
