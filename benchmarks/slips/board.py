"""A file that the benchmark shares with one process in which the planted library runs."""

from pathlib import Path

import numpy as np
import torch

VARIABLE = "PLANTED_SLIPS_BOARD"
NONE = -1
UNREACHED = -1.0
_MOST_SLIPS = 1024
_LAYOUT = np.dtype(
    [("on", "i4"), ("blamed", "i4"), ("screened", "?", _MOST_SLIPS), ("change", "f4", _MOST_SLIPS), ("spoilt", "?")]
)


def code_of(number: int) -> int:
    """Odd, so that Triton specialises on none of them, and large, so that it can be found in compiled code."""
    return 7_000_001 + 2 * number


def device_is_spoilt() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


class Board:
    def __init__(self, path: Path | str, *, create: bool = False) -> None:
        self._record = np.memmap(path, _LAYOUT, "w+" if create else "r+", shape=(1,))
        self.screened = np.asarray(self._record["screened"][0])  # the slips to try on the arguments of each call
        self.change = np.asarray(self._record["change"][0])  # the most that each has moved a result, in roundings
        self._on = np.asarray(self._record["on"])
        self._blamed = np.asarray(self._record["blamed"])
        self._spoilt = np.asarray(self._record["spoilt"])
        if create:
            self.order()

    def order(self, on: int = NONE, screened: list[int] | None = None) -> None:
        self._on[0] = on
        self._blamed[0] = NONE
        self.screened[:] = False
        self.screened[screened or []] = True
        self.change[:] = UNREACHED
        self._spoilt[0] = False

    @property
    def on(self) -> int:
        return int(self._on[0])

    @property
    def blamed(self) -> int:
        """The slip that faulted on the device, if one did."""
        return int(self._blamed[0])

    def blame(self, number: int) -> None:
        self._blamed[0] = number

    @property
    def spoilt(self) -> bool:
        """Whether the changes cannot be trusted, so that each slip that was reached must be tried by itself."""
        return bool(self._spoilt[0])

    def spoil(self) -> None:
        self._spoilt[0] = True
