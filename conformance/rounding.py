"""What each kind of rounding can lose. docs/budget.md has the table."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

UNIT_ROUNDOFF = {torch.float64: 2.0**-53, torch.float32: 2.0**-24, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}
_APPROXIMATE_TANH = 2.0**-11  # the GPU's tanh instruction
FP8_ROUNDOFF = 2.0**-4  # of e4m3
_FP8_FLUSH = 2.0**-10  # half of its least subnormal number


def g(terms: int) -> float:
    """The relative error of a float32 sum."""
    return (4 + math.sqrt(terms)) * 2.0**-23


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    u: float  # unit roundoff of P, dS and the results
    us: float  # of the scores, where they are narrower than float32
    eta: float  # what underflow can lose
    tanh: float
    operands: float = 0.0  # what each term of a product loses before it is summed
    lined_up: bool = False  # the terms of a sum may be equal, so that each addition rounds the same way
    flush: float = 0.0  # what underflow can take from a weight in fp8, as a share of its row's largest
    out_floor: float = 0.0  # what it can take from an output in fp8
    narrow_q: bool = False  # all the keys of a row may meet the same rounded Q
    stored: float = 0.0  # what rounding takes from a scale of a stored format, and again from a code times that scale
    largest_code: float = 0.0  # of a stored format, where a weight times a scale can underflow before it meets a code
    int8: bool = False  # Q and K are rounded to 8 bits by blocks, and P and V may be rounded to fp8

    @classmethod
    def of(cls, dtype: torch.dtype, precision: str) -> "Arithmetic":
        if precision == "int8":  # Q may be scaled, K smoothed and their scales held in 16 bits
            plain = cls.of(dtype, "fp32")
            us = max(plain.u, UNIT_ROUNDOFF[torch.float16])
            return replace(plain, u=us, us=us, tanh=_APPROXIMATE_TANH, flush=_FP8_FLUSH, int8=True)
        u = UNIT_ROUNDOFF[dtype]
        # 2^-60 stands in for 2^-126, whose square would vanish in float32.
        eta = 2.0**-25 if dtype == torch.float16 else 2.0**-60
        if dtype != torch.float32:
            narrow = precision == "scores16"
            return cls(u=u, us=u if narrow else 0.0, eta=eta, tanh=_APPROXIMATE_TANH, narrow_q=narrow)
        if precision == "tf32":  # both operands of each product are truncated to 10 bits
            return cls(u=2.0**-10, us=2.0**-9, eta=eta, tanh=_APPROXIMATE_TANH, operands=2.0**-9, narrow_q=True)
        return cls(u=u, us=0.0, eta=eta, tanh=g(0))

    def without_int8(self) -> "Arithmetic":
        return replace(self, int8=False, flush=0.0)


class Terms:
    """The constants of an arithmetic, raised to a power.

    With power 1 the terms of a budget add as they are, which bounds each element. With power 2 they add in quadrature,
    which gives the standard deviation to expect of independent errors.
    """

    def __init__(self, arithmetic: Arithmetic, *, power: int, length: int) -> None:
        self.power = power
        self.length = length  # max(Sq, Sk)
        self._lined_up = arithmetic.lined_up
        self.u = arithmetic.u**power
        self.us = arithmetic.us**power
        self.eta = arithmetic.eta**power
        self.tanh = arithmetic.tanh**power
        self.operands = arithmetic.operands**power
        self.flush = arithmetic.flush**power
        self.out_floor = arithmetic.out_floor**power
        self.stored = self.spread(arithmetic.stored)
        self.largest_code = arithmetic.largest_code**power

    def spread(self, most: float) -> float:
        """For an error that lies anywhere within a bound: that bound, or the variance."""
        return most if self.power == 1 else most**2 / 3

    def size(self, x: Tensor) -> Tensor:
        return x.float().abs() if self.power == 1 else x.float().square()

    def g(self, terms: int) -> float:
        error = g(terms)
        if self._lined_up:
            error = max(error, terms * 2.0**-25)
        return error**self.power
