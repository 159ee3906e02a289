"""A worker's memory: what a kernel's `torch.empty` finds there, how much is held, and when it has run out."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import SimpleNamespace

import psutil
import torch

NAN_BYTE = 0xFF  # all ones is NaN in every float format
_RESERVED = 2**28
_MOST_SEGMENTS = 64  # each is looked at before every call
_OUT_OF_MEMORY = re.compile(
    "out of memory|MemoryError|can't allocate memory|bad_alloc|RESOURCE_EXHAUSTED|ALLOC_FAILED|SIGKILL"
    # What CUDA, cuBLAS and cuDNN say when there is no room for a context or a handle.
    r"|busy or unavailable|resource allocation failed|INTERNAL_ERROR.*expr=cudnnCreate\("
)
_M_PERTURB = -6
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: 0)  # only glibc has it


@contextmanager
def free_memory_holds(byte: int, device: torch.device, room: int = 0) -> Iterator[None]:
    """Left alone, free memory often holds zeros, or the last right answer. The call's results take `room` bytes."""
    if device.type == "cuda":
        if room > _RESERVED // 2:  # they would otherwise come fresh from the driver, unfilled
            torch.empty(room, dtype=torch.uint8, device=device)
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


def leave_nan_in_free_memory(device: str) -> None:
    """All ones is NaN in every float format, where a NaN of float32 would read as 0 in half of a 16-bit result."""
    if device != "cpu":
        sizes = [2**power for power in range(9, 25)] * 8
        held = [torch.full((size,), 0xFF, dtype=torch.uint8, device=device) for size in sizes]
        del held
    elif mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_PERTURB, 0x100)  # from here on, glibc fills each new block with all ones


def finish_on_device() -> None:
    """Raises what a kernel left pending. A failed launch is only reported at the next launch, so this makes one."""
    torch.ones(1, device="cuda")
    torch.cuda.synchronize()


def held_bytes() -> int:
    """On the host and the GPU together. Gives back the GPU memory that a huge case or many graphs left cached."""
    on_host = psutil.Process().memory_info().rss
    gpu = torch.cuda.memory_stats_as_nested_dict() if torch.cuda.is_initialized() else None
    if not gpu:
        return on_host
    reserved = gpu["reserved_bytes"]["all"]["current"]
    segments = gpu["segment"]["all"]["current"]
    if reserved > 2**31 or segments > _MOST_SEGMENTS:
        with suppress(RuntimeError):  # after a fault on the device
            torch.cuda.empty_cache()
        _reserve.cache_clear()
    return on_host + gpu["allocated_bytes"]["all"]["current"]


def ran_out(message: str) -> bool:
    """Whether an exception or a death says that memory ran out. The system kills with SIGKILL when it does."""
    # Inductor raises OutOfMemoryError also for tiles that exceed a block's shared memory, which no other try changes.
    return _OUT_OF_MEMORY.search(message) is not None and "out of resource" not in message


@cache
def _reserve() -> None:
    """Stocks both of the caching allocator's pools, so that outputs come from blocks that we can fill."""
    held = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (*[2**20] * 8, _RESERVED)]
    del held


def _fill_cached_blocks(byte: int) -> None:
    _reserve()
    for segment in torch.cuda.memory_snapshot():
        if any(segment.get("segment_pool_id", ())):  # it belongs to a graph
            continue
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                # No tensor owns a free block, so one is made over its address.
                interface = {"shape": (block["size"],), "typestr": "|u1", "data": (address, False), "version": 2}
                torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda").fill_(byte)
            address += block["size"]
