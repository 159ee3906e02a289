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


def surprise(dropped: Tensor, count: Tensor, p: float) -> Tensor:
    """A fair generator is that far from `p` with a probability below exp(-surprise), by Chernoff's bound."""
    rate = dropped.double() / count.clamp(min=1)
    nearest = rate.clamp(p - _RATE_STEP, p + _RATE_STEP)  # of the rates that are right
    of_dropped = torch.xlogy(rate, rate) - torch.xlogy(rate, nearest)
    of_kept = torch.xlogy(1 - rate, 1 - rate) - torch.xlogy(1 - rate, 1 - nearest)
    return count * (of_dropped + of_kept)


def rate_is_wrong(dropped: int, count: int, p: float) -> bool:
    return bool(surprise(torch.tensor(dropped), torch.tensor(count), p) > _SURPRISE)


def wrong_overall(kept: Tensor, visible: Tensor, p: float) -> str:
    dropped = int((visible & ~kept).sum())
    count = int(visible.sum())
    if rate_is_wrong(dropped, count, p):
        return f"{dropped:,} of {count:,} probabilities are dropped, at p = {p:g}"
    return ""


def numberings(visible: Tensor) -> dict[str, Tensor]:
    """Ways to number the lines of [B, H, Sq, keys], under words that have a place for the number.

    An index that is off by one spoils a first or last key or query, or a diagonal. Those lie elsewhere in each
    sequence of a ragged batch, so they are counted from both ends.
    """
    sequence, head, query, key = (torch.arange(size, device=visible.device) for size in visible.shape)
    last_query = (visible.any(3).any(1) * query).amax(1).view(-1, 1, 1, 1)
    last_key = (visible.any(2).any(1) * key).amax(1).view(-1, 1, 1, 1)
    query = query[:, None]
    return {
        "of key {}": key,
        "of the key {} before the last": last_key - key,
        "of query {}": query,
        "of the query {} before the last": last_query - query,
        "of the key {:+} from each query's index": key - query,
        "of the key {:+} from each query's own": (key - last_key) - (query - last_query),
        "of head {}": head.view(-1, 1, 1),
        "of sequence {}": sequence.view(-1, 1, 1, 1),
    }


def count_by_line(chosen: Tensor, line: Tensor) -> Tensor:
    """`line` numbers the elements of `chosen` from 0, and broadcasts to it."""
    summed = chosen.int().sum_to_size(line.shape).flatten().long()
    return summed.new_zeros(int(line.max()) + 1).index_add_(0, line.flatten(), summed)


def wrong_rate(kept: Tensor, visible: Tensor, p: float) -> str:
    """Over all, and then along each line. The line that is furthest off is named."""
    message = wrong_overall(kept, visible, p)
    if message or not visible.any():
        return message
    worst = float(_SURPRISE)
    for words, numbers in numberings(visible).items():
        lowest = int(numbers.min())
        dropped = count_by_line(visible & ~kept, numbers - lowest)
        count = count_by_line(visible, numbers - lowest)
        found, at = surprise(dropped, count, p).max(0)
        if found > worst:
            worst = float(found)
            which = words.format(int(at) + lowest)
            message = f"{int(dropped[at]):,} of {int(count[at]):,} probabilities {which} are dropped, at p = {p:g}"
    return message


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
