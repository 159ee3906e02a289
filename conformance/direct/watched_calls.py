"""From the arguments of a watched call to the tensors and keywords of a check."""

import inspect
import math
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends import function
from attn_conformance.cases.user_input import InputError
from attn_conformance.direct.keywords import CHOICES, KEYWORDS, OTHER_NAMES, Given, from_library
from attn_conformance.direct.problems import unexpanded
from attn_conformance.direct.spying import body_of


def of_sdpa(arguments: Mapping[str, Any], out: Tensor) -> Given:
    q, k, v, mask = (arguments.get(name) for name in ("query", "key", "value", "attn_mask"))
    given = {"layout": "bhsd", "align": "tl", "causal": arguments.get("is_causal", False)}
    given |= {name: arguments.get(name) for name in ("scale", "dropout_p")}
    if type(mask).__name__ == "CausalBias":  # its module takes seconds to import
        given |= {"causal": True, "align": "br" if mask.variant.name == "LOWER_RIGHT" else "tl"}  # type: ignore[union-attr]
        mask = None
    for x in (x for x in (q, k, v, mask, out) if x is not None):
        if x.is_nested or x.is_meta or type(x) not in (Tensor, torch.nn.Parameter):
            kind = "nested tensor" if x.is_nested else "meta tensor" if x.is_meta else type(x).__name__
            raise InputError(f"it takes a {kind}")
    assert q is not None and k is not None and v is not None
    # Autocast narrows the inputs after we have seen them, and the mask with them.
    if torch.is_autocast_enabled(out.device.type):
        q, k, v = (x.to(out.dtype) for x in (q, k, v))
        mask = mask.to(out.dtype) if mask is not None and mask.is_floating_point() else mask
    out = out[(None,) * (4 - out.ndim)]
    batch = out.shape[:-3]

    def four_axes(x: Tensor, heads: int | None = None) -> Tensor:
        x = x.detach()[(None,) * (out.ndim - x.ndim)]
        return x.expand(*batch, heads or x.shape[-3], -1, -1).flatten(0, -4)

    # K and V may each have a count of heads of its own.
    k = four_axes(k)
    v = four_axes(v)
    kv_heads = math.lcm(k.shape[1], v.shape[1])
    k, v = (x if x.shape[1] == kv_heads else x.repeat_interleave(kv_heads // x.shape[1], 1) for x in (k, v))
    given |= {"q": four_axes(q, out.shape[-3]), "k": k, "v": v, "out": four_axes(out)}
    if mask is not None:
        given["mask" if mask.dtype == torch.bool else "bias"] = unexpanded(four_axes(mask) if batch[1:] else mask)
    return given


class Signature:
    """Reads the calls of a function `(q, k, v, keywords) -> out or (out, lse)`."""

    def __init__(self, watched: Any) -> None:
        self.body: FunctionType = body_of(watched)
        self._parameters = inspect.signature(self.body).parameters
        self._tensors = [name for name in self._parameters if name not in ("self", "cls", "ctx")][:3]
        kinds = {self._parameters[name].kind for name in self._tensors}
        if len(self._tensors) < 3 or kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}:
            raise InputError(f"{self.body.__name__} must take q, k and v as its first three parameters")
        declared = next((each for each in function.declared[::-1] if each.function is watched), None)
        self._declared = declared is not None
        self._options = {name: getattr(declared, name) for name in CHOICES if declared}

    def read(self, arguments: Mapping[str, Any], returned: Any) -> tuple[Given, list[str]]:
        """Also gives the arguments that were set, and whose meaning is not known."""
        out, lse, *_ = (*returned, None, None) if isinstance(returned, tuple | list) else (returned, None)
        if not isinstance(out, Tensor):
            raise InputError("it raised, or did not return out or (out, lse)")
        arguments = dict(arguments)
        given = dict(zip("qkv", map(arguments.pop, self._tensors), strict=True), out=out, lse=lse)
        for name, parameter in self._parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD:
                arguments |= arguments.pop(name)
        strange = []
        for name, value in arguments.items():
            if name in KEYWORDS or name in OTHER_NAMES:
                given |= {} if value is None else from_library(name, value)
            elif not self._declared and not self._is_idle(name, value):
                strange.append(name)
        return self._options | given, strange

    def _is_idle(self, name: str, value: Any) -> bool:
        default = self._parameters[name].default if name in self._parameters else None
        if name in ("self", "cls", "ctx", "enable_gqa", "deterministic") or name.startswith("return_"):
            return True
        return value is None or (isinstance(value, bool | int | float | str | tuple) and value in (default, ()))
