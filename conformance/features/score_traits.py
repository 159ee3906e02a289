"""Looks inside a `score_mod`: which operations it makes, and how far a kernel's rounding can move its value."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from attn_conformance.cases.mods import OnDevice

_SUMS = {"add", "radd", "iadd", "sub", "rsub", "isub", "subtract"}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16"}
_PRODUCTS = {"mul", "rmul", "imul", "multiply", "neg", "negative", "dot"}
_QUOTIENTS = {"div", "truediv", "itruediv", "true_divide"}
# These take finite numbers to numbers above -inf, and have a derivative with no jump.
_TAME = {*_SUMS, *_CASTS, *_PRODUCTS, "tanh", "sigmoid", "exp", "exp2", "gelu", "silu", "softplus", "square", "where"}
_NEVER_INFINITE = {*_TAME, "getitem", "abs", "clamp", "relu", "minimum", "maximum", "sum", "sin", "cos", "sqrt"}


def _name(func: Any) -> str:
    return getattr(func, "__name__", "").partition(".")[0].strip("_")


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


@dataclass
class Traits:
    """A function has no branches, so one call shows these for every query and key."""

    only_adds: bool = True  # its value is the score plus something that does not depend on the score
    is_smooth: bool = True
    may_hide: bool = False  # it may give -inf
    compares: bool = False  # it compares the score with something
    learned: list[Tensor] = field(default_factory=list)  # the tensors that it has captured, and that require grad


class Tracing(OnDevice):
    """Finds a function's traits. The function must be called through `of`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.traits = Traits()
        # By id. They are held, so that no id is used twice.
        self._made: dict[int, Any] = {}
        self._of_score: dict[int, Any] = {}

    def of(self, mod: Any) -> Any:
        def traced(score: Tensor, *indices: Tensor) -> Any:
            self._made |= {id(x): x for x in (score, *indices)}
            self._of_score[id(score)] = score
            value = mod(score, *indices)
            if id(value) not in self._of_score:  # such as by a custom operation, whose inside is not seen
                self.traits.only_adds = False
                self.traits.is_smooth = False
            return value

        return traced

    def operand(self, x: Tensor) -> Tensor:
        if id(x) not in self._made and not torch._C._functorch.is_functorch_wrapped_tensor(x):
            self._note_captured(x)
        return super().operand(x)

    def _note_captured(self, x: Tensor) -> None:
        self._made[id(x)] = x
        if x.requires_grad:
            self.traits.learned.append(x)
        if x.is_floating_point() and x.numel() and not x.detach().sum(dtype=torch.float64).isfinite():
            self.traits.may_hide = True

    def apply(self, func: Any, args: Any, kwargs: Any) -> Any:
        value = super().apply(func, args, kwargs)
        if not isinstance(value, Tensor):
            return value
        self._made[id(value)] = value
        name = _name(func)
        operands = tree_leaves((args, kwargs))
        by_a_number = name in _QUOTIENTS and isinstance(args[-1], int | float) and not kwargs
        is_unbounded = _is_float(value) and name not in _NEVER_INFINITE and not by_a_number
        if is_unbounded or any(isinstance(x, float) and abs(x) > 3e38 for x in operands):
            self.traits.may_hide = True
        from_score = [x for x in operands if id(x) in self._of_score]
        if from_score:
            self._of_score[id(value)] = value
            self.traits.compares |= value.dtype == torch.bool
            self.traits.is_smooth &= name in _TAME or by_a_number
            keeps_sign = "add" in name or (name != "rsub" and from_score[0] is args[0])
            self.traits.only_adds &= name in _SUMS and len(from_score) == 1 and keeps_sign and not kwargs
        return value


class Rounding(OnDevice):
    """Computes as a kernel may: in float32 whatever was captured, with each sum and each tanh off by all that it can.

    `of_sums` is a share of the terms' sizes, so it shows what cancellation loses. `of_tanh` is a share of the value.
    """

    def __init__(self, device: torch.device, *, of_sums: float, of_tanh: float) -> None:
        super().__init__(device)
        self.of_sums = of_sums
        self.of_tanh = of_tanh

    def apply(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = _name(func)
        if name != "getitem":  # a table is widened once it has been indexed
            args = [x.float() if _is_float(x) and x.itemsize == 2 else x for x in args]
        sizes = [
            abs(x).detach() if isinstance(x, Tensor) else abs(x) for x in args[:2] if name in _SUMS and _is_number(x)
        ]
        value = super().apply(func, args, kwargs)
        if not _is_float(value):
            return value
        if name in _CASTS and value.itemsize == 2:  # a compiler drops such a cast
            return args[0].float()
        if sizes:
            return value + self.of_sums * sum(sizes)
        if name == "tanh":
            # Kernels take the derivative from the value that they got.
            inexact = value.detach() * (1 - self.of_tanh)
            return inexact + (args[0] - args[0].detach()) * (1 - inexact**2) if torch.is_grad_enabled() else inexact
        return value


def _is_number(x: object) -> bool:
    return _is_float(x) or isinstance(x, int | float)


class Swapping(OnDevice):
    """Puts other tensors, by the id of each, in place of some that a function has captured."""

    def __init__(self, device: torch.device, others: Mapping[int, Tensor]) -> None:
        super().__init__(device)
        self.others = others

    def operand(self, x: Tensor) -> Tensor:
        return super().operand(self.others.get(id(x), x))
