"""Standing between a transformers model and its two interfaces: the one that makes masks, and the one that attends."""

import inspect
import threading
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

from packaging.version import Version

_EARLIEST = "5.4"  # of transformers
_FIRST_PARAMETERS = ("module", "query", "key", "value", "attention_mask")
_UNDERSTOOD = {
    *(*_FIRST_PARAMETERS, "scaling", "dropout", "is_causal", "sliding_window", "softcap", "s_aux", "sinks"),
    *("position_bias", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "output_attentions", "indices"),
}
# Lists of blocks, and the paged cache of continuous batching, which only some attention functions name.
_ALWAYS_MATTER = {"block_indices", "cache", "block_table"}


@dataclass(frozen=True)
class AttentionCall:
    function: Any
    eager: Any  # the model's own function, where it names one
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def make(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def arguments(self) -> dict[str, Any]:
        return {"attention_mask": None, **dict(zip(_FIRST_PARAMETERS, self.args, strict=False)), **self.kwargs}

    def not_understood(self) -> set[str]:
        """A model hands on many keywords that are not for attention. Its own function names those that are."""
        named = inspect.signature(self.eager).parameters if self.eager else ()
        given = {name for name, value in self.kwargs.items() if value is not None}
        return given.intersection({*named, *_ALWAYS_MATTER}) - _UNDERSTOOD


def is_causal(arguments: dict[str, Any]) -> bool:
    """What transformers' own functions take it to be."""
    given = arguments.get("is_causal")
    return bool(getattr(arguments["module"], "is_causal", True) if given is None else given)


def sinks_of(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in ("s_aux", "sinks") if arguments.get(name) is not None), None)


def is_attention_layer(module: Any) -> bool:
    """By transformers' habit of naming."""
    return type(module).__name__.endswith("Attention")


def _no_mask(**_: Any) -> None:
    """What a model gives an implementation that has registered no mask function."""


class _HasEveryName(ChainMap[str, Any]):
    """A model asks for a mask only if its implementation is in this table. What is registered goes to the real one."""

    def __contains__(self, name: object) -> bool:
        return True


def why_too_old() -> str | None:
    """Earlier releases look attention functions up, and ask for masks, in other ways."""
    import transformers

    if Version(transformers.__version__) >= Version(_EARLIEST):
        return None
    return f"that needs transformers {_EARLIEST} or later, and {transformers.__version__} is installed"


@contextmanager
def intercepted(*, attention: Callable[[AttentionCall], Any], mask: Callable[..., Any]) -> Iterator[None]:
    """In this thread, `attention` and `mask` stand in for a model's functions. `mask` gets the function first."""
    from transformers.masking_utils import AttentionMaskInterface
    from transformers.modeling_utils import AttentionInterface

    threads = {threading.current_thread()}
    look_up_attention = AttentionInterface.get_interface
    look_up_mask = AttentionMaskInterface.__getitem__
    registered = AttentionMaskInterface._global_mapping

    def attend(function: Any, eager: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = AttentionCall(function, eager, args, kwargs)
        return attention(call) if threading.current_thread() in threads else call.make()

    def make_mask(function: Any, /, **asked: Any) -> Any:
        return mask(function, **asked) if threading.current_thread() in threads else function(**asked)

    def get_interface(self: Any, attn_implementation: str, default: Any) -> Any:
        return partial(attend, look_up_attention(self, attn_implementation, default), default)

    def get_mask_function(self: Any, name: str) -> Any:
        return partial(make_mask, look_up_mask(self, name) if name in registered else _no_mask)

    with (
        mock.patch.object(AttentionInterface, "get_interface", get_interface),
        mock.patch.object(AttentionMaskInterface, "__getitem__", get_mask_function),
        mock.patch.object(AttentionMaskInterface, "_global_mapping", _HasEveryName(registered)),
    ):
        try:
            yield
        finally:
            threads.clear()  # a function that was looked up meanwhile may have been kept
