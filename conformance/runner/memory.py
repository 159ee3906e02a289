"""Fills the memory that a kernel's `torch.empty` will get. It often holds zeros, or the last right answer."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import torch

NAN_BYTE = 0xFF  # all ones is NaN in every float format
_M_PERTURB = -6
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: 0)  # only glibc has it


@contextmanager
def free_memory_holds(byte: int, device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        _fill_cached_blocks(byte)
        yield
        finish_on_device()
        return
    # malloc fills each new block with the complement of the low byte; bit 8 keeps the setting from being 0, "off".
    _mallopt(_M_PERTURB, 0x100 | byte ^ 0xFF)
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)


def finish_on_device() -> None:
    """Raises what a kernel left pending. A failed launch is only reported at the next launch, so this makes one."""
    torch.ones(1, device="cuda")
    torch.cuda.synchronize()


@cache
def _reserve() -> None:
    """Stocks both of the caching allocator's pools, so that outputs come from blocks that we can fill."""
    held = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (*[2**20] * 8, 2**28)]
    del held


def _fill_cached_blocks(byte: int) -> None:
    if torch.cuda.memory_reserved() > 2**32:  # after a huge case
        torch.cuda.empty_cache()
        _reserve.cache_clear()
    _reserve()
    for segment in torch.cuda.memory_snapshot():
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                interface = {"shape": (block["size"],), "typestr": "|u1", "data": (address, False), "version": 2}
                torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda").fill_(byte)
            address += block["size"]
