"""The kept set: which probabilities a kernel's dropout keeps. Scripts copy these functions."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# A fair generator fails one of these tests with a probability below exp(-_SURPRISE).
_SURPRISE = 30
_RATE_STEP = 1 / 256  # flash-attn draws a byte for each probability


def key_weights(probe: Callable[[int, int], Tensor], keys: int, columns: int) -> Tensor:
    """[T, H, keys], from probes that give each key a column of V: 1 where it has weight, 0 where not, 2 for NaN."""
    outputs = (probe(start, min(start + columns, keys)) for start in range(0, keys, columns))
    return torch.cat([(out != 0).byte() + out.isnan() for out in outputs], 2)[..., :keys]


def as_planes(x: Tensor, q_lens: tuple[int, ...]) -> Tensor:
    """[T, H, keys] to [B, H, Sq, keys]."""
    return torch.nn.utils.rnn.pad_sequence(list(x.split(q_lens)), batch_first=True).transpose(1, 2)


def rate_is_wrong(dropped: int, count: int, p: float) -> bool:
    """By Chernoff's bound on the binomial distribution."""
    rate = dropped / max(1, count)
    nearest = min(max(rate, p - _RATE_STEP), p + _RATE_STEP)
    return (
        sum(n * math.log(n / count / q) for n, q in ((dropped, nearest), (count - dropped, 1 - nearest)) if n)
        > _SURPRISE
    )


def wrong_rate(kept: Tensor, visible: Tensor, p: float) -> str:
    dropped = int((visible & ~kept).sum())
    count = int(visible.sum())
    return f"{dropped:,} of {count:,} probabilities are dropped, at p = {p:g}" * rate_is_wrong(dropped, count, p)


def alike(first: Tensor, second: Tensor, both: Tensor, p: float, overlapping: bool = False) -> Tensor:
    """For each sequence and head, whether two kept sets agree wherever `both` is set, on more than chance explains.

    Two pieces of one set that overlap agree more readily: it is enough that nothing in them was dropped.
    """
    most = min(max(abs(p - 0.5) + _RATE_STEP, 0), 0.499) + 0.5
    by_chance = both.sum((2, 3)) * math.log(most if overlapping else most**2 + (1 - most) ** 2)
    return ~((first != second) & both).flatten(2).any(2) & (by_chance < -_SURPRISE)


def repetition(kept: Tensor, visible: Tensor, p: float) -> str:
    """Looks for a kept set that is a copy of itself, moved along one axis by a power of two."""
    for axis, noun in enumerate(("sequences", "heads", "queries", "keys")):
        for step in (1 << power for power in range((kept.shape[axis] - 1).bit_length())):
            size = kept.shape[axis] - step
            (a, b), (x, y) = ([each.narrow(axis, start, size) for start in (0, step)] for each in (kept, visible))
            if alike(a, b, x & y, p, overlapping=axis > 1).any():
                return f"{noun} that are {step} apart drop the same probabilities"
    return ""
