"""Which keys a transformers layer was asked to attend to, whatever its attention function was handed.

A model asks for a mask in the same terms under every implementation, and each implementation makes its own of that:
a tensor, a `BlockMask`, only the padding, or nothing. So the right answer is taken from the request.
"""

import sys
import traceback
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.cases.models import interface
from attn_conformance.cases.user_input import InputError


class Visibility(NamedTuple):
    keys: Tensor  # broadcasts to [B, H, Sq, Sk]
    bias: Tensor | None = None


@dataclass(eq=False)
class Request:
    """One call of a mask function."""

    asked: dict[str, Any]
    made: Any
    crosses: bool  # whether the keys are another sequence's than the queries

    @classmethod
    def under_way(cls, asked: dict[str, Any], made: Any) -> "Request":
        """From within the call. It copies the tensors, since a static cache goes on to advance `q_offset` in place."""
        copied = {name: x.clone() if isinstance(x, Tensor) else x for name, x in asked.items()}
        return cls(copied, made, crosses=_is_for_cross_attention())

    @property
    def is_causal(self) -> bool:
        return "allow_is_bidirectional_skip" not in self.asked

    @property
    def kind(self) -> tuple[Any, ...]:
        asked = self.asked
        return id(asked.get("config")), self.is_causal, asked.get("local_size"), asked["q_length"], asked["kv_length"]

    @cached_property
    def visible(self) -> Tensor:
        """A query that is itself padding sees nothing: no one reads its output, and implementations differ on it."""
        from transformers.masking_utils import sdpa_mask

        asked = self.asked
        keys = sdpa_mask(**asked | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        padding = asked.get("attention_mask")
        if padding is None or self.crosses or not (self.is_causal or asked["q_length"] == asked["kv_length"]):
            return keys
        positions = torch.arange(asked["q_length"], device=padding.device) + asked.get("q_offset", 0)
        return keys & padding[:, positions.clamp(max=padding.shape[1] - 1)][:, None, :, None].to(keys)


def _is_for_cross_attention() -> bool:
    """Only the function that calls a mask function is told."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "transformers.masking_utils":
            return frame.f_locals.get("encoder_hidden_states") is not None
    return False


class Requests:
    """Those of the current forward pass, and those that `generate` made ahead of it."""

    def __init__(self) -> None:
        self.ahead: list[Request] = []
        self.within: list[Request] = []

    def clear(self) -> None:
        self.ahead.clear()
        self.within.clear()

    def behind(self, call: dict[str, Any]) -> Tensor | None:
        """What the request behind the call's mask lets it see. None if the model made that mask itself."""
        mask = call["attention_mask"]
        lengths = call["query"].shape[2], call["key"].shape[2]
        fitting = [each for each in (*self.ahead, *self.within) if each.made is mask and each.kind[-2:] == lengths]
        if mask is None or len(mask.shape) < 4:  # several requests can have given this
            fitting = [each for each in fitting if _is_for(each, call)]
        if len({each.kind for each in fitting}) > 1:
            raise InputError("the model asked for several masks, and it cannot be told which is this layer's")
        if not fitting:
            return None
        # What `generate` made ahead stands in for the padding from then on, so it may have lost that.
        earlier = [each for each in self.ahead if each.kind == fitting[-1].kind]
        return fitting[-1].visible & earlier[-1].visible if earlier else fitting[-1].visible


def _is_for(request: Request, call: dict[str, Any]) -> bool:
    module = call["module"]
    config = request.asked.get("config")
    if getattr(module, "config", config) is not config:
        return False
    if request.is_causal != (interface.is_causal(call) and getattr(config, "is_causal", True)):
        return False
    is_local = _is_local(call, config)
    return is_local is None or is_local == bool(request.asked.get("local_size"))


def _is_local(call: dict[str, Any], config: Any) -> bool | None:
    """Whether the layer has a window or chunks. None where the model has only one kind of layer."""
    types = getattr(config, "layer_types", None)
    index = getattr(call["module"], "layer_idx", None)
    if types and index is not None and index < len(types):
        return any(word in types[index] for word in ("sliding", "chunked", "local"))
    return True if call.get("sliding_window") else None


def visibility(call: dict[str, Any], requests: Requests) -> Visibility:
    if call.get("indices") is not None:
        return Visibility(_listed(call["indices"], call))
    asked = requests.behind(call)
    keys, bias = _as_handed(call) if asked is None else Visibility(asked)
    return Visibility(keys & _same_document(call), bias)


def _listed(indices: Tensor, call: dict[str, Any]) -> Tensor:
    """In sparse attention each query lists its keys, with -1 for none, and the model makes any mask from the lists."""
    keys = call["key"].shape[2]
    if indices.shape[:-1] != (len(call["query"]), call["query"].shape[2]):
        raise InputError(f"its indices have the shape {tuple(indices.shape)}, which is not [B, Sq, K]")
    listed = torch.zeros(*indices.shape[:2], keys + 1, dtype=torch.bool, device=indices.device)
    listed = listed.scatter_(2, indices.long().where(indices >= 0, keys), True)[:, None, :, :keys]
    mask = call["attention_mask"]
    return listed & _as_handed(call).keys if mask is not None and len(mask.shape) == 4 else listed


def _as_handed(call: dict[str, Any]) -> Visibility:
    """For a mask that the model or its caller made."""
    mask = call["attention_mask"]
    q = call["query"]
    queries = q.shape[2]
    keys = call["key"].shape[2]
    if mask is None or len(mask.shape) == 2:
        return Visibility(_from_arguments(call, mask))
    if not isinstance(mask, Tensor):
        from torch.nn.attention.flex_attention import create_mask

        return Visibility(create_mask(mask.mask_mod, len(q), q.shape[1], queries, keys, q.device))
    mask = mask[..., :keys]
    if not mask.is_floating_point():
        return Visibility(mask.bool())
    hidden = mask <= torch.finfo(mask.dtype).min / 2  # transformers hides a key with the dtype's least value
    bias = mask.masked_fill(hidden, 0)
    return Visibility(~hidden, bias if bias.any() else None)


def _from_arguments(call: dict[str, Any], padding: Tensor | None) -> Tensor:
    device = call["query"].device
    queries = call["query"].shape[2]
    keys = call["key"].shape[2]
    causal = interface.is_causal(call)
    if (causal and queries not in (1, keys)) or (padding is not None and padding.shape[1] != keys):
        raise InputError("the model asked for no mask, so it cannot be told where the queries lie among the keys")
    ahead = torch.arange(keys, device=device) - torch.arange(keys - queries, keys, device=device)[:, None]
    visible = (ahead <= 0) if causal else torch.ones_like(ahead, dtype=torch.bool)
    if isinstance(window := call.get("sliding_window"), int):
        visible &= ahead.abs() < window
    if padding is None:
        return visible[None, None]
    real = padding.bool()[:, None, None]
    return visible & real & real.mT if queries == keys else visible & real


def _same_document(call: dict[str, Any]) -> Tensor:
    """Sequences that are packed into one row, as flash attention is told of them."""
    q = call["query"]
    starts: list[Any] = [call.get("cu_seq_lens_q"), call.get("cu_seq_lens_k")]
    positions = call.get("position_ids")
    if call["attention_mask"] is None and starts[0] is not None and starts[1] is not None:
        documents = []
        for bounds, tensor in zip(starts, (q, call["key"]), strict=True):
            tokens = torch.arange(len(tensor) * tensor.shape[2], device=q.device)
            documents.append(torch.bucketize(tokens, bounds.to(tokens), right=True).view(len(tensor), 1, -1, 1))
        return documents[0] == documents[1].mT
    implementation = getattr(getattr(call["module"], "config", None), "_attn_implementation", None) or ""
    packed = call["attention_mask"] is None and "flash" in implementation and q.shape[2] == call["key"].shape[2]
    if packed and isinstance(positions, Tensor) and positions.shape == (1, q.shape[2]) and len(q) == 1:
        document = (positions[0] == positions.min()).cumsum(0)
        return document[:, None] == document
    return torch.ones((), dtype=torch.bool, device=q.device)
