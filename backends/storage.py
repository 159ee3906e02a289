"""Where a tensor's elements lie in memory: views, pages, and what fills the storage around them.

Repro scripts inline `strided` and `scatter`, so they use only torch.
"""

import math
from itertools import count

import torch
from torch import Tensor

FAR = 2**31


def geometry(shape: tuple[int, ...], view: str, head_axis: int) -> tuple[tuple[int, ...], int]:
    """The strides and storage offset that `view` gives a tensor whose last three axes are tokens, heads and D."""
    token_axis = -5 - head_axis
    sizes, order = [max(size, 1) for size in shape], list(range(-len(shape), 0))
    step = dict.fromkeys(order, 1)  # how many slots each element of an axis takes
    if view == "permuted":
        order[-3], order[-2] = order[-2], order[-3]
    elif view == "packed":  # the middle third of a QKV buffer
        sizes[head_axis] *= 3
    elif view == "strided":
        step[token_axis] = 2
    elif view == "padded":
        sizes[-1] += 8
    elif view == "inner":
        step[-1] = 2
    elif view == "broadcast":
        sizes[head_axis] = 1
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride * step[axis]
        stride = strides[axis] * sizes[axis]
    if view == "broadcast":
        strides[head_axis] = 0
    if view == "far":  # the outermost axis that has several entries spans more than 2^31 elements
        axis = next((axis for axis in order[:-1] if shape[axis] > 1), order[0])
        strides[axis] = max(strides[axis], (FAR // max(1, shape[axis] - 1) // 1024 + 1) * 1024)
        for outer in order[: order.index(axis)]:
            strides[outer] = strides[axis] * sizes[axis]
    offset = {"packed": shape[head_axis] * strides[head_axis], "offset": 1024, "unaligned": 1}.get(view, 0)
    return tuple(strides), offset


def strided(x: Tensor, strides: tuple[int, ...], offset: int, fill: float) -> Tensor:
    """A copy of `x` with the given strides, in storage that holds `fill` before, between and after its elements."""
    span = offset + sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, strides, strict=True))
    view = x.new_full((span + 1024,), fill).as_strided(x.shape, strides, offset)
    once = tuple(slice(None if stride else 1) for stride in strides)
    view[once] = x[once]
    return view


def block_table(lengths: tuple[int, ...], page: int) -> tuple[list[list[int]], int]:
    """Shuffled pages for each sequence, and the number of pages in all. Page 0 is free, and pads the table."""
    needed = [-(-length // page) for length in lengths]
    pages = sum(needed) + 2
    step = next(n for n in count(max(1, pages * 5 // 8)) if math.gcd(n, pages) == 1)
    shuffled = (n * step % pages for n in count(1))
    return [[next(shuffled) if n < own else 0 for n in range(max(1, *needed))] for own in needed], pages


def slots(table: list[list[int]], lengths: tuple[int, ...], page: int) -> Tensor:
    """Where each packed key lies in a cache whose pages are laid end to end."""
    every = (torch.tensor(table)[:, :, None] * page + torch.arange(page)).flatten(1)
    return every[torch.arange(every.shape[1]) < torch.tensor(lengths)[:, None]]


def scatter(x: Tensor, where: Tensor, pages: int, page: int, fill: float) -> Tensor:
    """Packed keys as a [pages, page, H, D] cache."""
    return x.new_full((pages * page, *x.shape[1:]), fill).index_copy_(0, where, x).unflatten(0, (pages, page))
