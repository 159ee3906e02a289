"""Sees the calls of a function from outside, however the caller came by it, and changes nothing about them."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from attn_conformance.cases.user_input import InputError

# Is given a call's arguments by name, and what it returned.
Observer = Callable[[dict[str, Any], Any], None]

SDPA = torch.nn.functional.scaled_dot_product_attention
_SDPA_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_SDPA_OP = torch.ops.aten.scaled_dot_product_attention
_MULTI_HEAD = torch.nn.functional.multi_head_attention_forward


class SdpaSpy(TorchFunctionMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _MULTI_HEAD and all(kind is torch.Tensor for kind in types):
            # A mode is off inside the functions that it is handed, and this one calls SDPA.
            with self:
                return _without_dispatch(func)(*args, **kwargs)
        returned = func(*args, **kwargs)
        if func is SDPA or func is _SDPA_OP or func is _SDPA_OP.default:
            self._observer(dict(zip(_SDPA_PARAMETERS, args, strict=False)) | kwargs, returned)
        return returned


def _without_dispatch(function: Any) -> Any:
    """A copy that runs its own body, where the function would hand itself to the mode again."""
    scope = function.__globals__ | {"has_torch_function": lambda tensors: False}
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)


def body_of(function: Any) -> Any:
    """The Python function that runs when this is called."""
    while not isinstance(function := inspect.unwrap(function), FunctionType):
        if isinstance(function, partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif isinstance(function, torch.nn.Module):
            function = function.forward
        else:
            raise InputError(f"watch takes a Python function, not {function!r}; wrap it in one that takes q, k and v")
    return function


@contextmanager
def function_spy(body: FunctionType, observer: Observer) -> Iterator[None]:
    """A profile hook finds the function by its code, so it needs no name to be patched."""
    if sys.getprofile() is not None:
        raise InputError("watch(function) needs Python's profile hook, which a profiler or another watch is using")
    entered: list[dict[str, Any]] = []
    names = inspect.signature(body).parameters

    def hook(frame: FrameType, event: str, returned: Any) -> None:
        if frame.f_code is body.__code__ and event == "call":
            entered.append({name: frame.f_locals[name] for name in names})
        elif frame.f_code is body.__code__ and event == "return" and entered:
            observer(entered.pop(), returned)

    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(None)
