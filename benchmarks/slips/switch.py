"""Imported by the planted library. It gives each launch the number of the slip that is on, and screens calls.

To *screen* a call is to make it again with each slip on, and to note how far each moves the results. That is far
cheaper than a test or a verdict, which only the slips that move a result then need.
"""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton.runtime.jit import KernelInterface

from slips.board import NONE, UNREACHED, VARIABLE, Board, code_of

_BOARD = Board(os.environ[VARIABLE])


class _Screening:
    """The state of the call that is being screened."""

    under_way = False
    trying = NONE


def _launcher(kernel: Any, grid: Any) -> Callable[..., Any]:
    def launch(*arguments: Any, **keywords: Any) -> Any:
        if "SLIP" not in kernel.arg_names:
            return kernel.run(*arguments, grid=grid, warmup=False, **keywords)
        number = _Screening.trying if _Screening.under_way else _BOARD.on
        compiled = kernel.run(*arguments, grid=grid, warmup=False, SLIP=code_of(number), **keywords)
        if number == NONE:
            reached = _BOARD.screened & _held_by(compiled)
            _BOARD.change[reached & (_BOARD.change == UNREACHED)] = 0
            if not _Screening.under_way:  # a test launches the kernel itself, and nothing says what its results are
                _BOARD.spoil()
        return compiled

    return launch


KernelInterface.__getitem__ = _launcher


@cache
def _held_by(compiled: Any) -> np.ndarray:
    """Code under an option that is off is not compiled. The interpreter compiles nothing, so it may run any slip."""
    held = np.full_like(_BOARD.screened, compiled is None)
    if compiled is not None:
        codes = set(map(int, re.findall(r"constant (700\d{4}) ", compiled.asm["ttir"])))
        held[[number for number in range(len(held)) if code_of(number) in codes]] = True
    return held


def screened(entry: Callable[..., Any], *, results: Sequence[str], scratch: Sequence[str]) -> Callable[..., Any]:
    """`entry` takes Q first, and writes to the arguments that `results` and `scratch` name."""
    signature = inspect.signature(entry)

    @wraps(entry)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if _Screening.under_way or not _BOARD.screened.any():
            return entry(*arguments, **keywords)
        given = signature.bind(*arguments, **keywords).arguments
        q = next(iter(given.values()))
        _Screening.under_way = True
        try:
            return _screen(
                lambda: entry(*arguments, **keywords),
                results=[given[name] for name in results if _has_elements(given.get(name))],
                scratch=[given[name] for name in scratch if _has_elements(given.get(name))],
                rounding=torch.finfo(q.dtype).eps,
            )
        finally:
            _Screening.under_way = False
            _Screening.trying = NONE

    return call


def _has_elements(x: Tensor | None) -> bool:
    return x is not None and x.numel() > 0


def _screen(call: Callable[[], Any], *, results: list[Tensor], scratch: list[Tensor], rounding: float) -> Any:
    before = [x.clone() for x in results]
    returned = call()
    reached = np.flatnonzero(_BOARD.change != UNREACHED).tolist()
    if not reached or not results:
        return returned
    yardsticks = [_Yardstick(x, rounding) for x in results]
    changes = []
    # The last call has no slip. It puts the right results back, and shows whether a slip has written over an input.
    for number in (*reached, NONE):
        for x, held in zip(results, before, strict=True):
            x.copy_(held)
        for x in scratch:
            x.fill_(torch.nan)
        _Screening.trying = number
        call()
        changes += [yardstick.change(x) for yardstick, x in zip(yardsticks, results, strict=True)]
    *of_slips, of_none = torch.stack(changes).view(-1, len(results)).amax(1).tolist()
    _BOARD.change[reached] = np.maximum(_BOARD.change[reached], of_slips)
    if of_none:
        _BOARD.spoil()
    return returned


class _Yardstick:
    """Measures a change in roundings of the largest element of its row."""

    def __init__(self, right: Tensor, rounding: float) -> None:
        self._right = _finite(right)
        largest = right.float().nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
        self._unit = (largest * rounding).clamp(min=1e-6)

    def change(self, x: Tensor) -> Tensor:
        return _finite(x).sub_(self._right).abs_().div_(self._unit).max()


def _finite(x: Tensor) -> Tensor:
    return x.float().nan_to_num(nan=2e30, posinf=1e30, neginf=-1e30)
