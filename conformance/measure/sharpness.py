"""What a pass is worth: the smallest error that the rules would have caught in one result.

That error is a factor of 1 + `catches` on the whole result, or for an LSE, on the sum of weights whose log it is.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

SMALL_ERROR = 0.05  # a pass that would not have caught this says so
# A result this far below its limit is 0 for every purpose: a right kernel's own rounding dwarfs it.
_NEGLIGIBLE = 1e-3
# Finding a row's limit can take a pass over its keys, which is not worth it for an error that is this small already.
_SMALL_ENOUGH = 0.02
_TRIED = (0.05, 0.1, 0.2, 0.5, 1.0)


class Sharpness(NamedTuple):
    catches: float
    judged: bool  # an answer of zeros would have failed

    @classmethod
    def of(cls, catches: float) -> "Sharpness":
        return cls(catches, judged=catches < 1)

    def or_else(self, other: "Sharpness") -> "Sharpness":
        """An error is caught if either of two rules, or of two sections, catches it."""
        return Sharpness(min(self.catches, other.catches), self.judged or other.judged)


def of_elements(*, size: Tensor, limit: Tensor) -> Sharpness:
    """`size` is |right|, with 0 where an element is not judged."""
    return Sharpness.of(float((limit / size).nan_to_num_(nan=math.inf, posinf=math.inf).min()))


def of_lse(*, right: Tensor, limit: Tensor) -> Sharpness:
    """Of the rows that are judged. An LSE is a log, so zeros can be far off where doubled weights would pass."""
    catches = float(limit.min().double().expm1())
    return Sharpness(catches, judged=catches < 1 or bool((right.abs() > limit).any()))


def is_negligible(*, size: Tensor, limit: Tensor) -> bool:
    return bool((size <= _NEGLIGIBLE * limit).all())


def by_trial(found: Sharpness, fails: Callable[[float], bool]) -> Sharpness:
    """Adds a rule that can only be tried, on one error after another."""
    for share in _TRIED:
        if share < found.catches and fails(share):
            return Sharpness(share, judged=True)
    return found


def needs_a_closer_look(found: Sharpness) -> bool:
    return found.catches > _SMALL_ENOUGH
