"""Views: strides that are not the default ones, in storage that holds something else around the elements."""

import torch
from torch import Tensor

FAR = 2**31


def geometry(shape: tuple[int, ...], view: str, head_axis: int, fp8: bool = False) -> tuple[tuple[int, ...], int]:
    """The strides and storage offset that `view` gives a tensor whose last three axes are tokens, heads and D."""
    token_axis = -2 if head_axis == -3 else -3
    sizes = [max(size, 1) for size in shape]
    order = list(range(-len(shape), 0))  # the axes as they lie in memory, outermost first
    step = dict.fromkeys(order, 1)  # how many slots each element of an axis takes
    if view.endswith("permuted"):
        order[-3:-1] = [-2, -3]
    if view.startswith("longer"):  # the start of a cache with room to grow
        sizes[token_axis] += 24
    elif view == "packed":  # the middle third of a QKV buffer
        sizes[head_axis] *= 3
    elif view == "strided":
        step[token_axis] = 2
    elif view == "padded":
        sizes[-1] += 16 if fp8 else 8  # rows stay aligned to 16 bytes
    elif view == "inner":
        step[-1] = 2
    elif view == "broadcast":
        sizes[head_axis] = 1
    strides = [0] * len(shape)
    stride = 1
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


def strided(x: Tensor, *, strides: tuple[int, ...], offset: int, fill: float) -> Tensor:
    """A copy of `x` with the given strides, in storage that holds `fill` before, between and after its elements."""
    span = offset + sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, strides, strict=True))
    room = x.new_empty(span + 1024)
    room.copy_(torch.tensor(fill, device=x.device))  # `fill_` refuses what fp8 cannot hold
    view = room.as_strided(x.shape, strides, offset)
    # A broadcast axis has one slot, which may be written only once.
    once = tuple(slice(None if stride else 1) for stride in strides)
    view[once] = x[once]
    return view.detach()


def rows_in_view(rows: Tensor, *, view: str, head_axis: int, fill: float) -> Tensor:
    """`strided` for the rows of a stored format, whose width only they can tell. Poison in bytes is all bits set."""
    strides, offset = geometry(tuple(rows.shape), view, head_axis, rows.itemsize == 1)
    if fill and not rows.is_floating_point():
        fill = -1
    return strided(rows, strides=strides, offset=offset, fill=fill)


def rows_in_halves(k: Tensor, v: Tensor, *, view: str, head_axis: int, fill: float) -> tuple[Tensor, Tensor]:
    return halves(rows_in_view(side_by_side(k, v), view=view, head_axis=head_axis, fill=fill), width=k.shape[-1])


def side_by_side(k: Tensor, v: Tensor) -> Tensor:
    return torch.cat([k, v], -1)


def halves(both: Tensor, *, width: int) -> tuple[Tensor, Tensor]:
    return both[..., :width].detach(), both[..., width:].detach()
