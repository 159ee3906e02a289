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
    nearest = min(max(rate, p - _RATE_STEP), p + _RATE_STEP)  # of the rates that are right
    surprise = 0.0
    for times, chance in ((dropped, nearest), (count - dropped, 1 - nearest)):
        if times:
            surprise += times * math.log(times / count / chance)
    return surprise > _SURPRISE


def wrong_rate(kept: Tensor, visible: Tensor, p: float) -> str:
    dropped = int((visible & ~kept).sum())
    count = int(visible.sum())
    if rate_is_wrong(dropped, count, p):
        return f"{dropped:,} of {count:,} probabilities are dropped, at p = {p:g}"
    return ""


def alike(first: Tensor, second: Tensor, both: Tensor, p: float, overlapping: bool = False) -> Tensor:
    """For each sequence and head, whether two kept sets agree wherever `both` is set, on more than chance explains.

    Two pieces of one set that overlap agree more readily: it is enough that nothing in them was dropped.
    """
    likelier = 0.5 + min(abs(p - 0.5) + _RATE_STEP, 0.499)  # of being kept and being dropped
    agreeing = likelier if overlapping else likelier**2 + (1 - likelier) ** 2
    log_chance = both.sum((2, 3)) * math.log(agreeing)
    differ = ((first != second) & both).flatten(2).any(2)
    return ~differ & (log_chance < -_SURPRISE)


def repetition(kept: Tensor, visible: Tensor, p: float) -> str:
    """Looks for a kept set that is a copy of itself, moved along one axis by a power of two."""
    for axis, noun in enumerate(("sequences", "heads", "queries", "keys")):
        for power in range((kept.shape[axis] - 1).bit_length()):
            step = 1 << power
            size = kept.shape[axis] - step
            both = visible.narrow(axis, 0, size) & visible.narrow(axis, step, size)
            if alike(kept.narrow(axis, 0, size), kept.narrow(axis, step, size), both, p, overlapping=axis > 1).any():
                return f"{noun} that are {step} apart drop the same probabilities"
    return ""
