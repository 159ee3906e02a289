"""`Meaning`: what one keyword does to attention, to its error budget and to a repro script, and how it goes wrong."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from attn_conformance.blocks import Block
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.words import InputError
from attn_conformance.rounding import Terms

Shape = tuple[int, int, int, int]  # B, Hq, Sq, Sk


class Hypothesis(NamedTuple):
    """Another problem that a kernel may have solved in place of the one asked."""

    id: str
    sentence: str
    options: Mapping[str, Any] = {}  # in place of those given
    hidden_logit: float | None = None  # what hidden keys get in place of -inf
    kv_head: Callable[[Tensor], Tensor] | None = None  # the KV head that each query head reads


class OtherLse(NamedTuple):
    """What a kernel with the right output may have returned as its LSE."""

    id: str
    sentence: str
    options: Mapping[str, Any] = {}
    offset: Callable[[Mapping[str, Any], Tensor], Tensor] | None = None  # of the options and each query's position


class Meaning:
    """Holds the keyword's value. Each method stands for one way to matter, and by default changes nothing."""

    per_score = False  # the value broadcasts to [B, Hq, Sq, Sk], and `keeps` reads it

    def __init__(self, value: Any) -> None:
        self.value = value

    def validate(self, shape: Shape) -> None:
        """Raises an InputError if a user gave a value that means nothing."""

    # The oracle

    def reach(self, position: Any) -> tuple[Any, Any]:
        """The first and last key that a position may see, or None. It gets an int or a tensor, and must not fall."""
        return None, None

    def keeps(self, block: Block) -> Tensor:
        """Which keys stay visible, for a value that is `per_score`."""
        raise NotImplementedError

    def logits(self, block: Block, logits: Tensor) -> Tensor:
        return logits

    def lse(self, lse: Tensor) -> Tensor:
        """The LSE that normalises a row, given that of its keys."""
        return lse

    def backward(self, block: Block, dlogits: Tensor) -> Tensor:
        """The gradient before `logits`, given that after it."""
        return dlogits

    def add_gradient(self, total: Tensor, block: Block, dlogits: Tensor) -> None:
        """Adds the value's own gradient, through `logits`."""

    def add_row_gradient(self, total: Tensor, lse: Tensor, dlse: Tensor) -> None:
        """Adds the value's own gradient, through `lse`."""

    # The budget

    def dot_error(self, terms: Terms, block: Block, error: Tensor) -> Tensor:
        """What becomes of the error of the scaled dot product."""
        return error

    def logit_error(self, terms: Terms, block: Block) -> Tensor | None:
        """A further error of each logit."""
        return None

    def lse_error(self, terms: Terms, lse: Tensor) -> Tensor | None:
        return None

    def gradient_error(self, terms: Terms, block: Block) -> Tensor | None:
        """A further relative error of dS."""
        return None

    def gradient_underflow(self) -> float:
        """How many times smaller than scale x dS a kernel may hold that gradient."""
        return 1.0

    # Diagnoses

    def hypotheses(self, problem: Problem) -> Iterable[Hypothesis]:
        return ()

    def other_lses(self) -> Iterable[OtherLse]:
        return ()

    # Repro scripts. `s` is [heads, rows, keys]; `position` and `key` broadcast to it, and so does `mine(mask)`.

    def script_logits(self) -> str:
        """An expression for the new `s`."""
        return ""

    def script_hidden(self) -> str:
        """An expression that is true where a key is hidden."""
        return ""

    def script_softmax(self) -> str:
        """An expression for what the softmax is taken over, which starts with `s`."""
        return ""


def check_tensor(name: str, x: object, shape: tuple[int, ...], broadcasts: bool = True) -> None:
    if not isinstance(x, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(x).__name__}")
    if not broadcasts and x.shape != shape:
        raise InputError(f"{name} must be [Hq] = {shape}, not {tuple(x.shape)}")
    if x.ndim > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise InputError(f"{name} {tuple(x.shape)} does not broadcast to [B, Hq, Sq, Sk] = {shape}")
