"""What a planted fault is, and the pieces that its entries are written with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.function import Kernel
from attn_conformance.cases import Case
from planted.declare import Design, declare, outlines
from planted.harness import why_not
from planted.tiled import Hooks, Sequence


@dataclass(frozen=True)
class Fault:
    name: str
    clause: str  # one that it must break
    diagnosis: str | None  # None where no id names the cause
    design: Design
    hooks: Hooks
    when: Callable[[Sequence], Any] = lambda s: True
    also: tuple[str, ...] = field(default=(), kw_only=True)  # other ids that are true of it on some cases

    @cached_property
    def kernel(self) -> Kernel:
        return declare(self.name, self.design, self.hooks, self.when)

    @cached_property
    def mended(self) -> Kernel:
        return declare(self.name, self.design)

    def may_show(self, case: Case) -> bool:
        """False where the kernel declines the case, or would run it with no hook and so be correct."""
        return not why_not(self.kernel, case) and self.applies(case)

    def applies(self, case: Case) -> bool:
        """Whether a sequence of the case meets the fault's condition, in whatever domain it is planted."""
        return any(map(self.when, outlines(self.design, case)))


def options(stage: str = "options", **changes: Any) -> Hooks:
    """The kernel runs with these options in place of those given. A callable is given the sequence."""
    return {stage: lambda _, s: {name: x(s) if callable(x) else x for name, x in changes.items()}}


def backward_options(**changes: Any) -> Hooks:
    return options("backward_options", **changes)


def put(x: Tensor, where: Any, value: Any) -> Tensor:
    x = x.clone()
    x[where] = value
    return x


def unwritten(x: Tensor, where: Any) -> Tensor:
    return put(x, where, torch.empty_like(x)[where])


def empty_rows(s: Sequence) -> Tensor:
    """[Sq, Hq], once the forward pass is done."""
    return (s.lse == -torch.inf).T


def as_contiguous(x: Tensor, s: Sequence) -> Tensor:
    """Reads [S, H, D] as though its strides were the default ones."""
    fits = x.untyped_storage().nbytes() >= (x.storage_offset() + x.numel()) * x.element_size()
    return x.as_strided(x.shape, (x.shape[1] * x.shape[2], x.shape[2], 1)) if fits else x


def rounded(dtype: torch.dtype | None = None) -> Callable[[Tensor, Sequence], Tensor]:
    return lambda x, s: x.to(dtype or s.dtype).float()
