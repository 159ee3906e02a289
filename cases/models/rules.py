"""How each family's code departs from full causal attention.

A rule takes the config and a layer's index. A schedule gives that layer's type, and the others give `Layer` fields.
"""

import math
from collections.abc import Callable
from typing import Any

from attn_conformance.cases.models.config import Config
from attn_conformance.cases.user_input import InputError

FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
LINEAR = "linear_attention"

Fields = dict[str, Any]
Schedule = Callable[[Config, int], str]
Rule = Callable[[Config, int], Fields]


def all_full(config: Config, index: int) -> str:
    return FULL


def all_sliding(config: Config, index: int) -> str:
    return SLIDING if window_size(config) else FULL


def full_every(period: int | str, others: str = SLIDING) -> Schedule:
    """The last layer of each period is full. A string names the key that holds the period."""

    def schedule(config: Config, index: int) -> str:
        layers = config.size(period) if isinstance(period, str) else period
        return others if (index + 1) % layers else FULL

    return schedule


def qwen_schedule(config: Config, index: int) -> str:
    return SLIDING if window_size(config) and index >= config.index("max_window_layers") else FULL


def qwen2_moe_schedule(config: Config, index: int) -> str:
    return SLIDING if window_size(config) and index % 2 == 0 and index < config.index("max_window_layers") else FULL


def llama4_schedule(config: Config, index: int) -> str:
    return CHUNKED if config.size_or_none("attention_chunk_size") and _has_rope(config, index) else FULL


def smollm3_schedule(config: Config, index: int) -> str:
    return SLIDING if window_size(config) and not _has_rope(config, index) else FULL


def modernbert_schedule(config: Config, index: int) -> str:
    return SLIDING if index % config.size("global_attn_every_n_layers") else FULL


def _has_rope(config: Config, index: int) -> bool:
    listed = config.indices("no_rope_layers")  # Despite the name, 1 marks a layer that has RoPE.
    if 0 < len(listed) <= index:
        raise InputError(f"{config.path}no_rope_layers has {len(listed)} entries, fewer than there are layers")
    return bool(listed[index] if listed else (index + 1) % config.size("no_rope_layer_interval"))


def window_size(config: Config) -> int | None:
    """How many keys a causal sliding layer sees, the query's own included."""
    if "use_sliding_window" in config.defaults and not config.flag("use_sliding_window"):
        return None
    return config.size_or_none("sliding_window")


def plain(config: Config, index: int) -> Fields:
    return {}


def gemma2(config: Config, index: int) -> Fields:
    scale = config.positive("query_pre_attn_scalar") ** -0.5
    return {"scale": scale, "softcap": config.number("attn_logit_softcapping") or None}


def gemma3(config: Config, index: int) -> Fields:
    scale = config.positive("query_pre_attn_scalar") ** -0.5
    return {"scale": scale, "causal": not config.flag("use_bidirectional_attention")}


def gpt_oss(config: Config, index: int) -> Fields:
    return {"sinks": True}


def granite(config: Config, index: int) -> Fields:
    return {"scale": config.positive("attention_multiplier")}


def falcon(config: Config, index: int) -> Fields:
    shared = config.flag("multi_query") and not config.flag("new_decoder_architecture")
    kv_heads = 1 if shared else config.size_or_none("num_kv_heads") or config.size("num_attention_heads")
    return {"kv_heads": kv_heads, "alibi": config.flag("alibi")}


def gpt2(config: Config, index: int) -> Fields:
    d = config.size("hidden_size") // config.size("num_attention_heads")
    scale = d**-0.5 if config.flag("scale_attn_weights") else 1.0
    return {"scale": scale / (index + 1) if config.flag("scale_attn_by_inverse_layer_idx") else scale}


def gpt_bigcode(config: Config, index: int) -> Fields:
    kv_heads = 1 if config.flag("multi_query") else config.size("num_attention_heads")
    return {"kv_heads": kv_heads, "scale": None if config.flag("scale_attn_weights") else 1.0}


def deepseek(config: Config, index: int) -> Fields:
    """MLA with K and V expanded for each head. YaRN's correction goes into the scale, once for Q and once for K."""
    d = config.size("qk_nope_head_dim") + config.size("qk_rope_head_dim")
    kind, rope = rope_scaling(config)
    correction = 1.0
    strength = 0.0 if kind == "default" else rope.number("mscale_all_dim")
    if strength:
        correction += 0.1 * strength * math.log(max(rope.positive("factor"), 1))
    return {"d": d, "dv": config.size("v_head_dim"), "scale": d**-0.5 * correction**2}


def rope_scaling(config: Config) -> tuple[str, Config]:
    """RoPE's type and its parameters, under their old names or their new ones."""
    rope = config.nested("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    return rope.word("rope_type") or rope.word("type") or "default", rope


def bert(config: Config, index: int) -> Fields:
    return {"causal": config.flag("is_decoder")}


def encoder(config: Config, index: int) -> Fields:
    return {"causal": False}


def patches(extra_tokens: int) -> Rule:
    """A vision encoder whose sequence is an image's patches and `extra_tokens` class tokens."""

    def rule(config: Config, index: int) -> Fields:
        height, width = config.sides("image_size")
        down, across = config.sides("patch_size")
        if height < down or width < across:
            raise InputError(f"{config.path}image_size is smaller than patch_size")
        return {"name": "vision", "causal": False, "length": (height // down) * (width // across) + extra_tokens}

    return rule


def qwen_vision(config: Config, index: int) -> Fields:
    return {"name": "vision", "causal": False}


def qwen2_5_vision(config: Config, index: int) -> Fields:
    if index in config.indices("fullatt_block_indexes"):
        return qwen_vision(config, index)
    # The other layers hand each square of the image to the kernel as a sequence of its own.
    merge = config.size("spatial_merge_size")
    side = max(config.size("window_size") // merge // config.size("patch_size"), 1) * merge
    return {"name": "vision-window", "causal": False, "length": side**2}
