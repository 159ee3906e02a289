"""How large a failure is: in words, beside another failure, and beside what was once recorded of it."""

from decimal import ROUND_CEILING, Context
from typing import NamedTuple

from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.records import UNBOUNDED, Outcome, Verdict

# Past this share nothing of the right value is left, and what is there instead can change from run to run.
WHOLLY_WRONG = 1.0
_NOTHING_LEFT = 0.99  # the error of zeros, less some rounding
_GROWTH = 3  # how many times its recorded error a failure may reach
# A ratio moves with the budget and the shape, so it gets more room.
_RATIO_GROWTH = 8
# The ratios at which a result is about wholly wrong: a budget is some multiple of the dtype's rounding error.
_WHOLLY_WRONG_RATIOS = {"bf16": 2.0**6, "fp16": 2.0**9, "fp32": 2.0**17}
_ONE_DIGIT = Context(prec=1, rounding=ROUND_CEILING)


class ErrorSize(NamedTuple):
    """What a baseline keeps of an error. It is rounded up to one digit, so that a lock seldom changes."""

    share: float | None = None  # of the right value
    ratio: float | None = None  # to the budget; results from before revision 3 have only this

    @classmethod
    def of(cls, verdict: Verdict) -> "ErrorSize":
        if verdict.outcome != Outcome.FAIL:
            return cls()
        if verdict.error is not None:
            return cls(share=_rounded_up(min(verdict.error, WHOLLY_WRONG)))
        if verdict.ratio is not None:
            return cls(ratio=_rounded_up(min(verdict.ratio, _wholly_wrong_ratio(verdict))))
        return cls()

    @property
    def is_known(self) -> bool:
        return self != ErrorSize()

    def is_outgrown_by(self, verdict: Verdict) -> bool:
        if self.share is not None and verdict.error is not None:
            if self.share <= WHOLLY_WRONG / 2 and verdict.error >= _NOTHING_LEFT:
                return True
            return self.share < WHOLLY_WRONG and verdict.error > _GROWTH * self.share
        if self.ratio is not None and verdict.ratio is not None:
            return self.ratio < _wholly_wrong_ratio(verdict) and verdict.ratio > _RATIO_GROWTH * max(self.ratio, 1)
        return False

    def __str__(self) -> str:
        if self.share is not None:
            return "wholly wrong" if self.share >= WHOLLY_WRONG else f"off by up to {percent(self.share)}"
        return "" if self.ratio is None else f"off by up to {self.ratio:,.7g} times the budget"


def _wholly_wrong_ratio(verdict: Verdict) -> float:
    return _WHOLLY_WRONG_RATIOS[case_of(verdict.case).dtype]


def _rounded_up(value: float) -> float:
    return float(_ONE_DIGIT.create_decimal(repr(value)))


def are_far_apart(first: float, second: float) -> bool:
    """Whether two errors differ by more than an order of magnitude. All wholly wrong results count as alike."""
    smaller, larger = sorted(min(error, WHOLLY_WRONG) for error in (first, second))
    return larger > 10 * smaller


def percent(share: float) -> str:
    """With two digits and no exponent, as in 0.035% or 1,200%."""
    rounded = float(f"{100 * share:.2g}")
    return f"{rounded:,.12f}".rstrip("0").rstrip(".") + "%"


def error_words(error: float) -> str:
    if error >= UNBOUNDED:
        return "not finite, or off by a millionfold"
    return f"off by {percent(error)} of the right value"
