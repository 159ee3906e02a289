"""Reading one stack of transformer layers: a language model, or a vision tower."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from attn_conformance.cases.case import Case
from attn_conformance.cases.models import omissions, rules
from attn_conformance.cases.models.architectures import ARCHITECTURES, Architecture
from attn_conformance.cases.models.config import Config
from attn_conformance.cases.models.lengths import MAX_LENGTH
from attn_conformance.cases.models.model import Layer, Model, on_one_rank
from attn_conformance.cases.user_input import InputError

MAX_LAYERS = 1024
_NAMES = {rules.FULL: "full", rules.SLIDING: "sliding", rules.CHUNKED: "chunked"}
_ALSO_FULL = ("attention", "indexed_attention", "deepseek_sparse_attention")  # `_forms` gives the last two their lists
DROPOUT_KEYS = ("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop")


def read_stack(config: Config, model_type: str, dtype: str, tp: int) -> Model:
    if model_type not in ARCHITECTURES:
        raise omissions.unread_type(config, model_type)
    architecture = ARCHITECTURES[model_type]
    config = replace(config, defaults={"is_causal": True, **architecture.defaults}, spellings=architecture.spellings)
    omissions.refuse_inexpressible(config)
    types = _layer_types(config, architecture)
    counts = Counter(_layer(config, architecture, i, kind, dtype) for i, kind in enumerate(types) if kind in _NAMES)
    if not counts:
        raise InputError(f"no layer has attention that a case can express; they are {sorted(set(types))!s:.200}")

    layers = finished(counts, lambda layer: _forms(config, layer), tp)
    left_out = Counter(kind for kind in types if kind not in _NAMES)
    notes = [f"{count} of the {len(types)} layers, which are {kind[:80]!r}" for kind, count in left_out.items()]
    return Model(model_type, layers, _context(config, layers), (*notes, *omissions.left_out(config, types)))


def finished(counts: Counter[Layer], forms: Callable[[Layer], list[Layer]], tp: int) -> tuple[Layer, ...]:
    """Each kind of layer under a name of its own, in all its forms, and on one rank."""
    layers: list[Layer] = []
    seen: Counter[str] = Counter()
    for layer, count in counts.items():
        seen[layer.name] += 1
        name = layer.name if seen[layer.name] == 1 else f"{layer.name}-{seen[layer.name]}"
        layers += forms(replace(layer, name=name, count=count))
    for layer in layers:
        _check_limits(layer)
    return tuple(on_one_rank(layer, tp) for layer in layers)


def _layer_types(config: Config, architecture: Architecture) -> list[str]:
    depth = config.size("num_hidden_layers")
    if depth > MAX_LAYERS:
        raise InputError(f"{depth:,} layers are past the limit of {MAX_LAYERS:,}")
    listed = config.words("layer_types") if "layer_types" in config.defaults else []
    if listed and len(listed) != depth:
        raise InputError(f"{config.path}layer_types has {len(listed)} entries for {depth} layers")
    types = listed or [architecture.schedule(config, index) for index in range(depth)]
    return [rules.FULL if kind in _ALSO_FULL else kind for kind in types]


def _layer(config: Config, architecture: Architecture, index: int, kind: str, dtype: str) -> Layer:
    def size_if_read(key: str) -> int | None:
        return config.size_or_none(key) if key in config.defaults else None

    heads = config.size("num_attention_heads")
    d = size_if_read("head_dim") or config.size("hidden_size") // heads
    if not d:
        raise InputError(f"its {heads} heads are more than its hidden size of {config.size('hidden_size')}")
    kv_heads = size_if_read("num_key_value_heads") or heads
    layer = Layer(name=_NAMES[kind], count=1, heads=heads, kv_heads=kv_heads, d=d, dv=d, dtype=dtype)
    layer = replace(layer, **architecture.rule(config, index))
    layer = replace(layer, dropout=next(filter(None, map(config.number, DROPOUT_KEYS)), None))
    causal = layer.causal and config.flag("is_causal")
    usual_scale = layer.scale is None or math.isclose(layer.scale, layer.d**-0.5)
    layer = replace(layer, causal=causal, decodes=causal, scale=None if usual_scale else layer.scale)
    if kind == rules.FULL:
        return layer
    if kind == rules.SLIDING and not layer.causal and architecture.both_ways_window and config.flag("is_causal"):
        side = architecture.both_ways_window(config) // 2
        return replace(layer, window=(side, side))
    if not causal:
        raise InputError(f"it has {layer.name} layers that are not causal, and which keys they see is unclear")
    if kind == rules.CHUNKED:
        return replace(layer, chunk=config.size("attention_chunk_size"))
    size = rules.window_size(config)
    if size is None:
        raise InputError(f"layer {index} is a sliding layer, but {config.path}sliding_window is null or switched off")
    return replace(layer, window=(size - 1, None))


def _forms(config: Config, layer: Layer) -> list[Layer]:
    if "kv_lora_rank" not in config.defaults or not layer.decodes:
        return [layer]
    topk = config.size("index_topk") if "index_topk" in config.defaults else None
    return absorbed_forms(layer, config.size("kv_lora_rank"), config.size("qk_rope_head_dim"), topk)


def absorbed_forms(layer: Layer, rank: int, rotated: int, topk: int | None) -> list[Layer]:
    """Engines decode MLA on the compressed cache itself, with the projections absorbed into Q and the output."""
    d = rank + rotated
    scale = layer.scale or layer.d**-0.5
    absorbed = replace(layer, name="latent", kv_heads=1, d=d, dv=rank, scale=scale, latent=True, prefills=False)
    return [replace(layer, decodes=False), replace(absorbed, topk=topk)]


def _check_limits(layer: Layer) -> None:
    try:
        Case.parse(f"q=1,kv={layer.length or 1},{layer.terms}")
    except InputError as error:
        raise InputError(f"no case can stand for its {layer.name} layers: {error}") from None


def _context(config: Config, layers: tuple[Layer, ...]) -> int:
    if config.defaults["max_position_embeddings"] is None:  # A vision encoder. Qwen's take images of any size.
        return max(layer.length or MAX_LENGTH for layer in layers)
    positions = config.size("max_position_embeddings")
    if "pad_token_id" in config.defaults:  # RoBERTa counts positions from just past its padding token.
        return max(positions - config.index("pad_token_id") - 1, 1)
    kind, rope = rules.rope_scaling(config)
    if kind == "yarn":  # Qwen's model cards have users add YaRN and leave max_position_embeddings as it is.
        original = rope.size_or_none("original_max_position_embeddings") or positions
        return max(positions, int(original * rope.number("factor")))
    return positions
