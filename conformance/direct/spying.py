"""Sees the calls of a function from outside, however the caller came by it, and changes nothing about them."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from attn_conformance.cases.user_input import InputError
from attn_conformance.direct import flex_calls
from attn_conformance.direct.flex_calls import FlexCall

# Is given a call's arguments by name, and what it returned.
Observer = Callable[[dict[str, Any] | FlexCall, Any], None]

SDPA = torch.nn.functional.scaled_dot_product_attention
_SDPA_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_SDPA_OP = torch.ops.aten.scaled_dot_product_attention
_MULTI_HEAD = torch.nn.functional.multi_head_attention_forward


class SdpaSpy(TorchFunctionMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    # Dynamo would compile this for one `func` and use it for another, such as `.shape` for `.device`.
    @torch.compiler.disable  # type: ignore[untyped-decorator, misc, unused-ignore]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _MULTI_HEAD and all(kind is torch.Tensor for kind in types):
            # A mode is off inside the functions that it is handed, and this one calls SDPA.
            with self:
                return _without_dispatch(func)(*args, **kwargs)
        if flex_calls.is_flex(func) and (call := flex_calls.call_under_way()):
            returned = flex_calls.run(func, args, call)
            self._observer(call, returned)
            return returned
        returned = func(*args, **kwargs)
        if func is SDPA or func is _SDPA_OP or func is _SDPA_OP.default:
            by_position = dict(zip(_SDPA_PARAMETERS, args, strict=False))
            self._observer(by_position | kwargs, returned)
        return returned


def eagerly() -> AbstractContextManager[Any]:
    """A compiled graph makes its calls out of sight, so compiled code must run eagerly to be watched."""
    if not hasattr(torch.compiler, "set_stance"):  # before torch 2.6
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


@contextmanager
def sdpa_spy(observer: Observer) -> Iterator[None]:
    with eagerly(), SdpaSpy(observer):
        yield


def _without_dispatch(function: Any) -> Any:
    """A copy that runs its own body, where the function would hand itself to the mode again."""
    scope = function.__globals__ | {"has_torch_function": lambda tensors: False}
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)


def body_of(function: Any) -> Any:
    """The Python function that runs when this is called."""
    while True:
        if hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable"):
            # Its body would run eagerly, and that says nothing of the compiled code.
            raise InputError("watch cannot see into a compiled function; wrap it in a plain one that takes q, k and v")
        function = inspect.unwrap(function)
        if isinstance(function, FunctionType):
            return function
        if isinstance(function, partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif isinstance(function, torch.nn.Module):
            function = function.forward
        else:
            raise InputError(f"watch takes a Python function, not {function!r}; wrap it in one that takes q, k and v")


@contextmanager
def function_spy(body: FunctionType, observer: Observer) -> Iterator[None]:
    """A profile hook finds the function by its code, so it needs no name to be patched."""
    if sys.getprofile() is not None:
        raise InputError("watch(function) needs Python's profile hook, which a profiler or another watch is using")
    entered: list[dict[str, Any]] = []
    names = inspect.signature(body).parameters
    observe = torch.compiler.disable(observer)  # the judge must not be compiled along with a model

    # The function's callers run eagerly, so that no call is hidden. What the function itself has compiled stays so.
    outside = ExitStack()

    def hook(frame: FrameType, event: str, returned: Any) -> None:
        if frame.f_code is not body.__code__:
            return
        if event == "call":
            outside.close()
            entered.append({name: frame.f_locals[name] for name in names})
        elif event == "return" and entered:
            observe(entered.pop(), returned)
            if not entered:
                outside.enter_context(eagerly())

    with outside:
        outside.enter_context(eagerly())
        sys.setprofile(hook)
        try:
            yield
        finally:
            sys.setprofile(None)
