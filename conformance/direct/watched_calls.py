"""From the arguments of a watched call to the tensors and keywords of a check."""

import inspect
import math
from collections.abc import Collection, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.backends import function
from attn_conformance.cases.user_input import InputError
from attn_conformance.direct.flex_calls import is_block_mask
from attn_conformance.direct.keywords import CHOICES, INPUTS, RESULTS, Given
from attn_conformance.direct.library_names import is_idle, is_plain_default
from attn_conformance.direct.problems import unexpanded
from attn_conformance.direct.spying import body_of
from attn_conformance.direct.translation import topic_of

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def of_sdpa(arguments: Mapping[str, Any], out: Tensor) -> Given:
    q = arguments["query"]
    k = arguments["key"]
    v = arguments["value"]
    mask = arguments.get("attn_mask")
    given = {
        "layout": "bhsd",
        "align": "tl",
        "causal": arguments.get("is_causal", False),
        "scale": arguments.get("scale"),
        "dropout_p": arguments.get("dropout_p"),
    }
    if mask is not None and type(mask).__name__ == "CausalBias":  # its module takes seconds to import
        given["causal"] = True
        given["align"] = "br" if mask.variant.name == "LOWER_RIGHT" else "tl"
        mask = None
    for tensor in (q, k, v, mask, out):
        if tensor is not None:
            _require_plain(tensor)
    # Autocast narrows the inputs after we have seen them, and the mask with them.
    if torch.is_autocast_enabled(out.device.type):
        q, k, v = (tensor.to(out.dtype) for tensor in (q, k, v))
        if mask is not None and mask.is_floating_point():
            mask = mask.to(out.dtype)

    # SDPA takes any number of batch axes, and broadcasts them. The output has them all.
    out = out[(None,) * (4 - out.ndim)]

    def four_axes(tensor: Tensor, heads: int | None = None) -> Tensor:
        tensor = tensor.detach()[(None,) * (out.ndim - tensor.ndim)]
        return tensor.expand(*out.shape[:-3], heads or tensor.shape[-3], -1, -1).flatten(0, -4)

    given["q"] = four_axes(q, out.shape[-3])
    given["k"], given["v"] = _with_the_same_heads(four_axes(k), four_axes(v))
    given["out"] = four_axes(out)
    if mask is not None:
        keyword = "mask" if mask.dtype == torch.bool else "bias"
        given[keyword] = unexpanded(four_axes(mask) if out.ndim > 4 else mask)
    return given


def _require_plain(tensor: Tensor) -> None:
    if tensor.is_nested:
        raise InputError("it takes a nested tensor; pass padded tensors and a mask")
    if tensor.is_meta:
        raise InputError("it takes a meta tensor, which holds no values")
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        raise InputError(f"it takes a {type(tensor).__name__}; give its plain tensors to check_attention")


def _with_the_same_heads(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """In SDPA, K and V may each have a count of heads of its own."""
    if k.shape[1] == v.shape[1]:
        return k, v
    heads = math.lcm(k.shape[1], v.shape[1])
    return k.repeat_interleave(heads // k.shape[1], 1), v.repeat_interleave(heads // v.shape[1], 1)


class FunctionCall(NamedTuple):
    tensors: dict[str, Any]  # q, k, v, out and lse
    arguments: dict[str, Any]  # the others whose names are known, as the function names them
    not_understood: dict[str, Any]  # those that were set, and may change the answer
    block_mask: Any  # FlexAttention's, under any name; or None


class WatchedFunction:
    """Reads the calls of a function `(q, k, v, keywords) -> out or (out, lse)`."""

    def __init__(self, watched: Any, *, ignored: Collection[str]) -> None:
        self.body: FunctionType = body_of(watched)
        self._ignored = ignored
        self._parameters = inspect.signature(self.body).parameters
        self._tensor_names = [name for name in self._parameters if name not in ("self", "cls", "ctx")][:3]
        is_variadic = any(self._parameters[name].kind in _VARIADIC for name in self._tensor_names)
        if len(self._tensor_names) < 3 or is_variadic:
            raise InputError(f"{self.body.__name__} must take q, k and v as its first three parameters")
        declared = next((each for each in reversed(function.declared) if each.function is watched), None)
        self._is_declared = declared is not None
        self.options = {name: getattr(declared, name) for name in CHOICES} if declared else {}

    def read(self, arguments: Mapping[str, Any], returned: Any) -> FunctionCall:
        out, lse = _results_in(returned)
        arguments = dict(arguments)
        tensors = {ours: arguments.pop(theirs) for ours, theirs in zip("qkv", self._tensor_names, strict=True)}
        for name, parameter in self._parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD:
                arguments |= arguments.pop(name)

        block_masks = [name for name, value in arguments.items() if is_block_mask(value) and name not in self._ignored]
        is_the_only_function = len(block_masks) == 1 and arguments.get("mask_mod") is None
        block_mask = arguments.pop(block_masks[0]) if is_the_only_function else None

        call = FunctionCall(tensors | {"out": out, "lse": lse}, {}, {}, block_mask)
        for name, value in arguments.items():
            is_buffer = value is out or value is lse  # the caller gave the memory for a result
            if is_buffer or name in self._ignored:
                continue
            # A further parameter named `k` is not the K that we have: in flash-attn it holds new keys for a cache.
            if topic_of(name) and name not in (*INPUTS, *RESULTS):
                call.arguments[name] = value
            elif not (self._is_declared or self._is_default(name, value) or is_idle(name, value, arguments | tensors)):
                call.not_understood[name] = value
        return call

    def _is_default(self, name: str, value: Any) -> bool:
        is_plain = isinstance(value, bool | int | float | str | tuple)
        if not is_plain or name not in self._parameters:
            return False
        return repr(value) == repr(self._parameters[name].default) and is_plain_default(name, value)


def _results_in(returned: Any) -> tuple[Tensor, Any]:
    results = [*returned] if isinstance(returned, tuple | list) else [returned]
    if not results or not isinstance(results[0], Tensor):
        raise InputError("it raised, or did not return out or (out, lse); watch a wrapper that returns them")
    return results[0], results[1] if len(results) > 1 else None
