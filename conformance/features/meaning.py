"""`Meaning`: what one keyword does to attention, to its error budget and to a repro script, and how it goes wrong."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from attn_conformance.blocks import Block
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.rounding import Arithmetic, Terms

Shape = tuple[int, int, int, int]  # B, Hq, Sq, Sk
Inputs = tuple[Tensor, Tensor, Tensor]  # q, k and v, each float64 [B, H, S, D]


class Asked(Protocol):
    """Sequences of one shape, with their share of each option."""

    options: Mapping[str, Any]
    queries: int
    keys: int


class Hypothesis(NamedTuple):
    """Another problem that a kernel may have solved in place of the one asked."""

    id: str
    sentence: str
    options: Mapping[str, Any] = {}  # in place of those given; a function makes one from what is `Asked`
    hidden_logit: float | None = None  # what hidden keys get in place of -inf
    kv_head: Callable[[Tensor], Tensor] | None = None  # the KV head that each query head reads
    counted: bool = True  # probes count its keys; if not, they give them other weights, or do not show it
    unless: str = ""  # the id of a plainer hypothesis, which is preferred where both fit
    problem: Problem | None = None  # with other values in K or V


class OtherLse(NamedTuple):
    """What a kernel with the right output may have returned as its LSE."""

    id: str
    sentence: str
    options: Mapping[str, Any] = {}
    offset: Callable[[Mapping[str, Any], Tensor], Tensor] | None = None  # of the options and each query's position


class Meaning:
    """Holds the value of a feature's first keyword. Each method is one way to matter, and by default does nothing."""

    hides = False  # `keeps` says which keys stay visible
    is_sparse = False  # it often hides whole runs of keys from a block, which are then worth leaving out
    widens = False  # `opens` says which keys are visible though they lie out of reach
    may_be_glanced_at = False  # in a large problem, a few rows tell how far it can put the logits off
    script_functions: tuple[Callable[..., Any], ...] = ()  # those that its lines in a script call

    def __init__(self, value: Any, options: Mapping[str, Any] = {}) -> None:
        self.value = value
        self.options = options

    def validate(self, shape: Shape) -> None:
        """Raises an InputError if a user gave a value that means nothing."""

    def validate_heads(self, d: int, kv_heads: int) -> None:
        """The same, for a value that must fit the head dim or the KV heads."""

    # The oracle

    def inputs(self, inputs: Inputs, position: Tensor, queries: int) -> Inputs:
        """What is attended with, from what is given. `position` is that of each row of q, and `queries` is Sq."""
        return inputs

    def reach(self, position: Any) -> tuple[Any, Any]:
        """The first and last key that a position may see, or None. It gets an int or a tensor, and must not fall."""
        return None, None

    def keeps(self, block: Block) -> Tensor:
        raise NotImplementedError

    def opens(self, block: Block) -> Tensor:
        raise NotImplementedError

    def planes(self) -> tuple[int, ...]:
        """The first two sizes of what `keeps` gives."""
        return tuple(self.value.shape[:2])

    def logits(self, block: Block, logits: Tensor) -> Tensor:
        return logits

    def lse(self, lse: Tensor) -> Tensor:
        """The LSE that normalises a row, given that of its keys."""
        return lse

    def gain(self, block: Block) -> Tensor | None:
        """A factor on each probability, after the softmax."""
        return None

    def backward(self, block: Block, dlogits: Tensor) -> Tensor:
        """The gradient before `logits`, given that after it."""
        return dlogits

    def add_gradient(self, total: Tensor, block: Block, dlogits: Tensor) -> None:
        """Adds the value's own gradient, through `logits`."""

    def add_row_gradient(self, total: Tensor, lse: Tensor, dlse: Tensor) -> None:
        """Adds the value's own gradient, through `lse`."""

    def captured(self) -> list[Tensor]:
        """The tensors within the value that require grad."""
        return []

    def captured_gradients(self, block: Block, dlogits: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    # The budget

    def arithmetic(self, arithmetic: Arithmetic, problem: Problem) -> Arithmetic:
        """With the roundings that the feature adds."""
        return arithmetic

    def dot_error(self, terms: Terms, block: Block, error: Tensor) -> Tensor:
        """What becomes of the error of the scaled dot product."""
        return error

    def logit_error(self, terms: Terms, block: Block) -> Tensor | None:
        """A further error of each logit."""
        return None

    def note_glance(self, block: Block, *, dot_error: float, logit_error: float) -> None:
        """Is told, in place of `dot_error` and `logit_error`, what holds for the whole block."""

    def lse_error(self, terms: Terms, block: Block, lse: Tensor) -> Tensor | None:
        return None

    def gradient_error(self, terms: Terms, block: Block) -> Tensor | None:
        """A further relative error of dS."""
        return None

    def gradient_gain(self, terms: Terms, block: Block) -> Tensor | None:
        """What `backward` multiplies an error of dS by, if that can be more than 1."""
        return None

    def gradient_underflow(self) -> float:
        """How many times smaller than scale x dS a kernel may hold that gradient."""
        return 1.0

    def add_gradient_error(self, terms: Terms, total: Tensor, block: Block, of_logits: Tensor, of_lse: Tensor) -> None:
        """Adds the error of the value's own gradient, given those of the gradients of the logits and the LSE."""

    # Diagnoses

    def hypotheses(self, problem: Problem) -> Iterable[Hypothesis]:
        return ()

    def other_lses(self) -> Iterable[OtherLse]:
        return ()

    # Repro scripts. `s` is [heads, rows, keys]; `position` and `key` broadcast to it, and so does `mine(mask)`.

    def script_inputs(self) -> Iterable[str]:
        """Statements that change `qs`, which is [rows, heads, D], and `ks` and `vs`, which are [keys, D]."""
        return ()

    def script_logits(self) -> str:
        """An expression for the new `s`."""
        return ""

    def script_hidden(self) -> str:
        """An expression that is true where a key is hidden."""
        return ""

    def script_closed(self) -> str:
        """An expression that is false where `opens` is true."""
        return ""

    def script_softmax(self) -> str:
        """An expression for what the softmax is taken over, which starts with `s`."""
        return ""

    def script_weights(self) -> str:
        """An expression for the new `p`, which holds the keys' probabilities."""
        return ""


def check_tensor(name: str, x: object, shape: tuple[int, ...], *, broadcasts: bool = True) -> None:
    if not isinstance(x, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(x).__name__}")
    if not broadcasts and x.shape != shape:
        raise InputError(f"{name} must be [Hq] = {shape}, not {tuple(x.shape)}")
    from_the_last = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in from_the_last):
        raise InputError(f"{name} {tuple(x.shape)} does not broadcast to [B, Hq, Sq, Sk] = {shape}")
