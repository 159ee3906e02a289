"""Reading a model that the table lacks: transformers builds it on the meta device, and its attention is recorded.

A meta tensor has a shape and no values, so this takes no memory, and loads no weights.
"""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from attn_conformance.cases.models import interface
from attn_conformance.cases.models.lengths import MAX_LENGTH
from attn_conformance.cases.models.model import Layer, Model
from attn_conformance.cases.models.stack import DROPOUT_KEYS, MAX_LAYERS, absorbed_forms, finished
from attn_conformance.cases.user_input import InputError

_TOKENS = 13  # which no model has as its number of heads
_aten = torch.ops.aten


class Untraceable(Exception):
    """Says why the model's type cannot be read."""


class _Inexpressible(Exception):
    """Its text completes "layers that ..."."""


class _Valueless(TorchDispatchMode):
    """Answers a model that asks for a meta tensor's values, as it does to route tokens to experts, with zeros."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, Tensor) and first.is_meta:
            if func is _aten._local_scalar_dense.default:
                return torch.zeros((), dtype=first.dtype, device="cpu").item()
            if func is _aten.nonzero.default:
                return first.new_empty(0, first.ndim, dtype=torch.int64)
            if func is _aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                return torch.zeros(first.shape, dtype=kwargs.get("dtype") or first.dtype, device="cpu")
        return func(*args, **kwargs)


class _Recorder:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.layers: list[Layer] = []
        self.left_out = Counter[str]()
        self._masks: list[tuple[Tensor, dict[str, Any]]] = []

    def mask(self, _: Any, /, **asked: Any) -> Tensor:
        made = torch.empty(asked["batch_size"], 1, asked["q_length"], asked["kv_length"], dtype=asked["dtype"])
        self._masks.append((made, asked))
        return made

    def attention(self, attention: interface.AttentionCall) -> Any:
        call = attention.arguments
        try:
            if unknown := attention.not_understood():
                raise _Inexpressible(f"take {' and '.join(sorted(unknown))}")
            self.layers.append(self._layer(call))
        except _Inexpressible as reason:
            self.left_out[str(reason)] += 1
        return attention.make()

    def _layer(self, call: dict[str, Any]) -> Layer:
        if call.get("position_bias") is not None:
            raise _Inexpressible("have relative position biases")
        if any(call[name].ndim != 4 or call[name].shape[2] != _TOKENS for name in ("query", "key")):
            raise _Inexpressible("have other queries or keys than one for each token")
        _, heads, _, d = call["query"].shape
        scale = call.get("scaling")
        if isinstance(scale, Tensor):
            raise _Inexpressible("learn their scale")
        config = getattr(call["module"], "config", None)
        layer = Layer(
            name="full",
            count=1,
            heads=heads,
            kv_heads=call["key"].shape[1],
            d=d,
            dv=call["value"].shape[3],
            dtype=self.dtype,
            scale=None if scale is None or math.isclose(scale, d**-0.5) else float(scale),
            softcap=call.get("softcap") or None,
            sinks=interface.sinks_of(call) is not None,
            dropout=next(filter(None, (getattr(config, key, None) for key in DROPOUT_KEYS)), None),
        )
        layer = replace(layer, **self._visibility(call))
        return replace(layer, decodes=layer.causal)

    def _visibility(self, call: dict[str, Any]) -> dict[str, Any]:
        mask = call["attention_mask"]
        if call.get("indices") is not None:  # `absorbed_forms` gives the lists to the form that decodes
            if not vars(call["module"].config).get("kv_lora_rank"):
                raise _Inexpressible("list their keys without MLA")
            return {}
        if mask is None:
            return {"causal": interface.is_causal(call)}
        asked = next((asked for made, asked in self._masks if made is mask or made is mask._base), None)
        if asked is None:
            raise _Inexpressible("make a mask or a bias of their own")
        size = asked.get("local_size")
        if size and size == getattr(asked["config"], "attention_chunk_size", None):
            return {"name": "chunked", "chunk": size}
        return _band(asked["mask_function"], size or 0)


def _band(sees: Any, size: int) -> dict[str, Any]:
    """Asks a mask function which keys one query sees, far from either end of a long sequence."""
    reach = max(2 * size, 2**16)
    zero = torch.zeros((), dtype=torch.int64, device="cpu")
    try:
        seen = sees(zero, zero, zero + reach, torch.arange(2 * reach + 1, device="cpu")).expand(2 * reach + 1)
    except (RuntimeError, IndexError):
        seen = None
    if seen is None or seen.is_meta:
        raise _Inexpressible("have a mask that depends on the tokens")
    offsets = seen.nonzero().flatten() - reach
    if not seen[reach] or len(offsets) != offsets[-1] - offsets[0] + 1:
        raise _Inexpressible("have a mask that is not one band")
    left, right = (None if side == reach else side for side in (-int(offsets[0]), int(offsets[-1])))
    if left is None and right in (0, None):
        return {"causal": right == 0}
    return {"name": "sliding", "causal": right == 0, "window": (left, right or None)}


@contextmanager
def _quietly() -> Iterator[None]:
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)


def _language_model(values: Mapping[str, Any]) -> Any:
    """Only transformers' own code is run, whatever the config names in `auto_map`."""
    import transformers

    whole = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(
        {
            key: value
            for key, value in values.items()
            if key not in ("auto_map", "quantization_config") and key[:1] != "_"
        }
    )
    text = whole if getattr(whole, "is_encoder_decoder", False) else whole.get_text_config(decoder=True)
    if (getattr(text, "num_hidden_layers", 0) or 0) > MAX_LAYERS:
        raise InputError(f"{text.num_hidden_layers:,} layers are past the limit of {MAX_LAYERS:,}")
    for config in (text, whole):
        for auto in (transformers.AutoModelForCausalLM, transformers.AutoModel):
            if type(config) in auto._model_mapping:
                return auto.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    raise Untraceable("transformers has no language model for it")


def _record(model: Any, recorder: _Recorder) -> None:
    tokens = torch.zeros(1, _TOKENS, dtype=torch.int64)
    with interface.intercepted(attention=recorder.attention, mask=recorder.mask):
        model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)


def knows(model_type: str) -> bool:
    import transformers

    return model_type in transformers.CONFIG_MAPPING


def trace(values: Mapping[str, Any], dtype: str, tp: int) -> Model:
    if reason := interface.why_too_old():
        raise Untraceable(f"it must be traced; {reason}")
    recorder = _Recorder(dtype)
    try:
        with _quietly(), torch.no_grad(), torch.device("meta"), _Valueless():
            model = _language_model(values)
            _record(model, recorder)
    except (InputError, Untraceable):
        raise
    except Exception as error:
        said = " ".join(str(error).split())[:300]
        raise Untraceable(f"transformers could not run it on the meta device: {type(error).__name__}: {said}") from None

    config = model.config.get_text_config(decoder=True)
    latent = {key: vars(config).get(key) for key in ("kv_lora_rank", "qk_rope_head_dim", "index_topk")}
    notes = [f"{count} attention layers that {reason}" for reason, count in recorder.left_out.items()]
    if not recorder.layers:
        if notes:
            raise Untraceable(f"no case can express its {notes[0]}")
        raise Untraceable("none of its layers calls transformers' attention interface")
    depth = getattr(config, "num_hidden_layers", 0) or 0
    if (others := depth - len(recorder.layers) - recorder.left_out.total()) > 0:
        notes.append(f"{others} of the {depth} layers, which call no attention function")
    if "encoder_layers" in vars(config) or getattr(config, "add_cross_attention", False):
        notes.append("the encoder and cross-attention")

    def forms(layer: Layer) -> list[Layer]:
        rank, rotated, topk = latent.values()
        if not rank or not layer.decodes or layer.name != "full":
            return [layer]
        return absorbed_forms(layer, rank, rotated or 0, topk)

    if latent["index_topk"]:
        notes.append("sparse prefill; the cases list keys in decode and for draft tokens, and prefill sees every key")
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions"))
    context = next(filter(None, limits), MAX_LENGTH)
    return Model(values["model_type"], finished(Counter(recorder.layers), forms, tp), context, tuple(notes))
