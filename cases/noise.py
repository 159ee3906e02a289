"""Random-looking numbers that are the same on every machine and device. `torch.randn` is not."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

_KEPT_STREAMS = 48
_KEPT_LENGTH = 2**21


def _from_kept_prefixes(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Most cases are small and share a seed, so the start of each stream is drawn once and copied."""
    prefixes: dict[int, Tensor] = {}

    @wraps(draw)
    def copy(device: Any, dtype: Any, *, stream: int, shape: tuple[int, ...]) -> Tensor:
        count = math.prod(shape)
        if count > _KEPT_LENGTH or str(device) != "cpu":
            return draw(device, dtype, stream=stream, shape=shape)
        prefix = prefixes.pop(stream, None)
        if prefix is None or len(prefix) < count:
            prefix = draw(device, None, stream=stream, shape=(count,))
        prefixes[stream] = prefix
        if len(prefixes) > _KEPT_STREAMS:
            del prefixes[next(iter(prefixes))]
        return prefix[:count].view(shape).to(dtype or prefix.dtype, copy=True)

    return copy


@_from_kept_prefixes
def noise(device: Any, dtype: Any, *, stream: int, shape: tuple[int, ...]) -> Tensor:
    """Near-normal numbers, in float32 without a dtype: the four 16-bit lanes of SplitMix64, summed."""
    import torch

    numbers = torch.empty(shape, dtype=dtype or torch.float32, device=device)
    step = 2**22 if numbers.is_cuda else 2**15
    for start in range(0, numbers.numel(), step):
        piece = numbers.view(-1)[start : start + step]
        first = (stream << 32) + start
        # torch has only signed integers: the constants wrap, and a mask clears the bits that a shift fills.
        x = torch.arange(first, first + len(piece), device=device) * (0x9E3779B97F4A7C15 - 2**64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
            x = (x ^ (x >> shift & 2 ** (64 - shift) - 1)) * factor
        x = (x & 0xFFFF0000FFFF) + (x >> 16 & 0xFFFF0000FFFF)
        centred = (x & 0xFFFFFFFF) + (x >> 32) - 131070  # the mean of the sum; 37837 is its standard deviation
        piece.copy_((centred.double() * (1 / 37837)).float())
    return numbers
