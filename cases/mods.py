"""Evaluates a `mask_mod` or a `score_mod` on many queries and keys at once. Each is written for one query and one key.

Repro scripts copy these definitions, so they use only torch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Mod = Callable[..., Any]


class OnDevice(TorchFunctionMode):
    """Brings the tensors that a function has captured to one device, and lets its arguments index them under vmap.

    What the function changes in place is changed in a copy, since `score += bias` must not reach the caller's scores.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._changed: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a tensor, and what now stands for it

    def call(self, mod: Any, *arguments: Tensor) -> Tensor:
        self._changed = {}
        with self:
            value = mod(*arguments)
        return torch.as_tensor(self._latest(value)).to(self.device)

    def _latest(self, x: Any) -> Any:
        return self._changed[id(x)][1] if id(x) in self._changed else x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {name: self.argument(x) for name, x in (kwargs or {}).items()}
        given = [self.argument(x) for x in args]
        copying = out_of_place(func)
        if copying is None:
            return self.apply(func, given, keywords)
        self._changed[id(args[0])] = (args[0], self.apply(copying, given, keywords).to(given[0].dtype))
        return args[0]

    def argument(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(self.argument, x))
        return self.operand(self._latest(x)) if isinstance(x, Tensor) else within_float32(x)

    def operand(self, x: Tensor) -> Tensor:
        return x if x.device == self.device else x.to(self.device)

    def apply(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is Tensor.__getitem__:
            return gathered(*args)
        if torch.is_grad_enabled():  # autograd cannot save a tensor that was made in inference mode
            args = [x.clone() if isinstance(x, Tensor) and x.is_inference() else x for x in args]
        return func(*in_one_dtype(func, args), **kwargs)


def out_of_place(func: Any) -> Any:
    """`Tensor.add` for `add_`, and `Tensor.__or__` for `__ior__`. None for an operation that changes no tensor."""
    name = getattr(func, "__name__", "")
    other = "__" + name.removeprefix("__i") if name.startswith("__i") else name.removesuffix("_")
    method = getattr(Tensor, other, None)
    return method if other != name and callable(method) else None


def in_one_dtype(func: Any, args: Any) -> Any:
    """A few operations refuse float32 beside the float64 of a score, where a kernel has float32 for both."""
    if getattr(func, "__name__", "").strip("_") not in ("lerp", "dot", "matmul", "linear"):
        return args
    if not any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in args):
        return args
    return [x.double() if isinstance(x, Tensor) else x for x in args]


def within_float32(x: Any) -> Any:
    """`torch.finfo(score.dtype).min` must be what it is in a kernel, though the score is float64 here."""
    limit = torch.finfo(torch.float32).max
    return math.copysign(limit, x) if isinstance(x, float) and limit < abs(x) < math.inf else x


def gathered(x: Tensor, index: Any) -> Tensor:
    """`x[index]`. Python's own indexing would read a number out of each tensor in `index`, which vmap forbids."""
    parts = list(index) if isinstance(index, tuple | list) else [index]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if not tensors:
        return x[index]
    if len(tensors) == len(parts):
        return torch.ops.aten.index(x, parts)
    # What is no tensor is applied first, and leaves whole the axes that the tensors index.
    plain = [slice(None) if isinstance(part, Tensor) else part for part in parts]
    remaining: list[Tensor | None] = []
    for part in parts:
        if part is Ellipsis:
            remaining += [None] * (x.ndim - sum(each is not None for each in parts) + 1)
        elif not isinstance(part, int):
            remaining.append(part if isinstance(part, Tensor) else None)
    return torch.ops.aten.index(x[tuple(plain)], remaining)


def on_grid(mod: Any, *arguments: Tensor, mode: Any = None) -> Tensor:
    """The function's value as [B, H, queries, keys].

    `arguments` end with a list of each of b, h, q_idx and kv_idx. A score before them is one number, or has that shape.
    """
    scores = arguments[:-4]
    mode = mode or OnDevice(arguments[-1].device)

    def of_one(*own: Tensor) -> Tensor:
        return mode.call(mod, *own)

    mapped = of_one
    for axis in (3, 2, 1, 0):
        of_scores = [0 if score.ndim else None for score in scores]
        of_indices = [0 if other == axis else None for other in range(4)]
        mapped = torch.vmap(mapped, in_dims=(*of_scores, *of_indices))
    return mapped(*arguments)


def masked_by(mask_mod: Any, sequence: int, heads: slice, rows: Tensor, keys: Tensor) -> Tensor:
    """For a script's reference: [heads, rows, keys] of one sequence."""
    head = torch.arange(heads.start, heads.stop, device=keys.device)
    if not len(rows) or not len(keys):
        return torch.ones(1, 1, 1, dtype=torch.bool, device=keys.device)
    return ~on_grid(mask_mod, keys.new_tensor([sequence]), head, rows, keys)[0]


def modified_by(score_mod: Any, scores: Tensor, sequence: int, heads: slice, rows: Tensor, keys: Tensor) -> Tensor:
    """Likewise."""
    head = torch.arange(heads.start, heads.stop, device=keys.device)
    if not scores.numel():
        return scores
    return on_grid(score_mod, scores[None], keys.new_tensor([sequence]), head, rows, keys)[0].double()
