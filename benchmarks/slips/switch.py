"""Imported by the planted library. It gives each launch the number of the slip that is on, and screens calls.

To *screen* a call is to repeat its launches with each slip on, and to note how far each moves the results. That is far
cheaper than a test or a verdict, which only the slips that move a result then need.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton import knobs
from triton.runtime.jit import KernelInterface

from slips.board import NONE, UNREACHED, VARIABLE, Board, code_of, device_is_spoilt

_BOARD = Board(os.environ[VARIABLE])
_NUMBER_OF = {code_of(number): number for number in range(len(_BOARD.screened))}
_GAP = 2**16  # elements between two copies of a result
_MOST_ELEMENTS = 2**26  # of the copies that are held together


class _Launch(NamedTuple):
    """One launch of a call that is being screened."""

    start: Callable[..., Any]  # takes every argument by position, with the slip's last
    arguments: list[Any]

    def places_of(self, x: Tensor) -> list[int]:
        tensors = ((place, each) for place, each in enumerate(self.arguments) if isinstance(each, Tensor))
        return [place for place, each in tensors if each.data_ptr() == x.data_ptr()]


_recordings: list[list[_Launch]] = []  # of the call that is being screened, if one is


def interpreted_choice(on: int, code: int, wrong: Any, right: Any) -> Any:
    """The interpreter is slow, so there a call has reached a slip only if the slip gave some value of its own."""
    number = _NUMBER_OF[code]
    if _BOARD.screened[number] and _BOARD.change[number] == UNREACHED and np.any(_values(wrong) != _values(right)):
        _reach(number)
    return tl.where(True, wrong, right) if _values(on) == code else right


def _values(x: Any) -> Any:
    return x.handle.data if isinstance(x, tl.tensor) else x


def _reach(numbers: int | list[int]) -> None:
    is_new = _BOARD.screened[numbers] & (_BOARD.change[numbers] == UNREACHED)
    _BOARD.change[numbers] = np.where(is_new, 0, _BOARD.change[numbers])


def _launcher(kernel: Any, grid: Any) -> Callable[..., Any]:
    def launch(*arguments: Any, **keywords: Any) -> Any:
        if "SLIP" not in kernel.arg_names:
            return kernel.run(*arguments, grid=grid, warmup=False, **keywords)
        compiled = kernel.run(*arguments, grid=grid, warmup=False, SLIP=code_of(_BOARD.on), **keywords)
        if compiled:
            _reach(_held_by(compiled))
        if _recordings:
            # Starting the compiled kernel itself takes a tenth of the time.
            start = compiled[(*grid, 1, 1)[:3]] if compiled else partial(kernel.run, grid=grid, warmup=False)
            given = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
            *parameters, _ = _parameters(kernel.fn)
            _recordings[-1].append(_Launch(start, [given.get(each.name, each.default) for each in parameters]))
        else:  # a test launches the kernel itself, and nothing says what its results are
            _BOARD.spoil()
        return compiled

    return launch


KernelInterface.__getitem__ = _launcher


@cache
def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


@cache
def _held_by(compiled: Any) -> list[int]:
    """Code under an option that is off is not compiled."""
    codes = map(int, re.findall(r"constant (700\d{4}) ", compiled.asm["ttir"]))
    return [_NUMBER_OF[code] for code in codes if code in _NUMBER_OF]


def screened(entry: Callable[..., Any], *, results: Sequence[str], scratch: Sequence[str]) -> Callable[..., Any]:
    """`entry` takes Q first, and its kernels write to the arguments that `results` and `scratch` name."""
    signature = inspect.signature(entry)

    @wraps(entry)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if _recordings or not _BOARD.screened.any():
            return entry(*arguments, **keywords)
        given = signature.bind(*arguments, **keywords).arguments
        written = [_Result(given[name]) for name in results if _has_elements(given.get(name))]
        _recordings.append([])
        try:
            returned = entry(*arguments, **keywords)
        finally:
            launches = _recordings.pop()
        if launches and written:
            rounding = torch.finfo(next(iter(given.values())).dtype).eps
            _screen(launches, written, [given[name] for name in scratch if _has_elements(given.get(name))], rounding)
        return returned

    return call


def _has_elements(x: Tensor | None) -> bool:
    return x is not None and x.numel() > 0


class _Result:
    def __init__(self, x: Tensor) -> None:
        assert x.is_contiguous()
        self.right = x  # once the call is made
        self._before = x.clone()

    def copies(self, count: int) -> Tensor:
        """As it was before the call. They lie apart, so that a slip that writes past its own spoils no other."""
        size = self.right.numel()
        room = self.right.new_empty(count, size + -size % _GAP + _GAP)
        return room[:, :size].unflatten(1, self.right.shape).copy_(self._before)

    def changes(self, copies: Tensor, rounding: float) -> Tensor:
        """Of each copy, in roundings of the largest element of the row."""
        largest = self.right.float().nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
        unit = (largest * rounding).clamp(min=1e-6)
        return _finite(copies).sub_(_finite(self.right)).abs_().div_(unit).flatten(1).amax(1)


def _finite(x: Tensor) -> Tensor:
    return x.float().nan_to_num(nan=2e30, posinf=1e30, neginf=-1e30)


def _screen(launches: list[_Launch], results: list[_Result], scratch: list[Tensor], rounding: float) -> None:
    reached = np.flatnonzero(_BOARD.change != UNREACHED).tolist()
    if not reached:
        return
    numbers = [*reached, NONE]  # the last try has no slip, and shows whether one has written over an input
    at_a_time = max(1, _MOST_ELEMENTS // results[0].right.numel())
    progress = _progress(results[0].right.device)
    outputs = [
        (launch.arguments, place, index)
        for launch in launches
        for index, result in enumerate(results)
        for place in launch.places_of(result.right)
    ]
    changes = []
    with progress.blaming():
        for first in range(0, len(numbers), at_a_time):
            some = numbers[first : first + at_a_time]
            copies = [result.copies(len(some)) for result in results]
            for number, *own in zip(some, *copies, strict=True):
                for x in scratch:
                    x.fill_(torch.nan)
                progress.reach(number)
                for arguments, place, index in outputs:
                    arguments[place] = own[index]
                for start, arguments in launches:
                    start(*arguments, code_of(number))
            of_each = [result.changes(x, rounding) for result, x in zip(results, copies, strict=True)]
            changes += torch.stack(of_each).amax(0).tolist()
    *of_slips, of_none = changes
    _BOARD.change[reached] = np.maximum(_BOARD.change[reached], of_slips)
    if of_none:
        _BOARD.spoil()


class _Progress:
    """Which slip the device has got to. A fault stops its queue, so that names the slip with no waiting after each."""

    def __init__(self, device: torch.device) -> None:
        self._numbers = torch.arange(NONE, len(_BOARD.screened), device=device).unbind()
        self._latest = torch.full((), NONE, device="cpu", pin_memory=device.type == "cuda")

    def reach(self, number: int) -> None:
        self._latest.copy_(self._numbers[number - NONE], non_blocking=True)
        if knobs.runtime.interpret:  # where a fault ends the process, with no time to blame anything
            _BOARD.blame(number)

    @contextmanager
    def blaming(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if device_is_spoilt():
                _BOARD.blame(int(self._latest))
            raise


@cache
def _progress(device: torch.device) -> _Progress:
    with torch.inference_mode(False):  # it outlives a test that runs in that mode
        return _Progress(device)
