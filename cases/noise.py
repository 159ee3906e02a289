"""Random-looking numbers that are the same on every machine. `torch.randn` is not: it varies with the CPU."""

import math

import numpy as np
import torch

_KEPT_STREAMS, _KEPT_LENGTH = 48, 2**21
_prefixes: dict[int, torch.Tensor] = {}


def noise(stream: int, *shape: int) -> torch.Tensor:
    """Near-normal float32: the four 16-bit lanes of SplitMix64, summed. Repro scripts inline this function."""
    x = (np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(stream << 32)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy((x.view(np.uint16).reshape(-1, 4).sum(1) - 131070.0) / 37837.0).float().reshape(shape)


def kept_noise(stream: int, *shape: int) -> torch.Tensor:
    """`noise`, copied from a kept prefix of its stream: most cases share a seed."""
    count = math.prod(shape)
    if count > _KEPT_LENGTH:
        return noise(stream, *shape)
    prefix = _prefixes.pop(stream, None)
    if prefix is None or len(prefix) < count:
        prefix = noise(stream, count)
    _prefixes[stream] = prefix
    if len(_prefixes) > _KEPT_STREAMS:
        del _prefixes[next(iter(_prefixes))]
    return prefix[:count].reshape(shape).clone()
