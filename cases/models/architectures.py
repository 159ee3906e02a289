"""Each `model_type` that can be read: its rules, and the defaults of its config class in transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from attn_conformance.cases.models import rules
from attn_conformance.cases.models.config import Config


@dataclass(frozen=True)
class Architecture:
    defaults: Mapping[str, Any]
    """The model's code reads `head_dim`, `num_key_value_heads` and `layer_types` only if they have an entry here."""
    rule: rules.Rule = rules.plain
    schedule: rules.Schedule = rules.all_full
    spellings: Mapping[str, str] = field(default_factory=dict)
    both_ways_window: Callable[[Config], int] | None = None
    """The width of a window that is not causal, of which half lies on each side."""


class Composite(NamedTuple):
    """The types of a multimodal model's `text_config` and `vision_config`, where they name none."""

    text: str
    vision: str


def _sizes(layers: int, hidden: int, heads: int, context: int | None = None, **more: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {**sizes, "max_position_embeddings": context, **more}


def _gqa(layers: int, hidden: int, heads: int, kv_heads: int | None, context: int, **more: Any) -> dict[str, Any]:
    return _sizes(layers, hidden, heads, context, **{"num_key_value_heads": kv_heads, "head_dim": None, **more})


def _sliding(window: int | None, **more: Any) -> dict[str, Any]:
    return {"sliding_window": window, "layer_types": None, **more}


def _image(size: int, patch: int) -> dict[str, Any]:
    return {"image_size": size, "patch_size": patch}


_QWEN = _sliding(4096, use_sliding_window=False, max_window_layers=28)
_QWEN2_VL = Architecture(
    _sizes(80, 8192, 64, 32768, num_key_value_heads=8) | _QWEN | {"max_window_layers": 80}, schedule=rules.qwen_schedule
)
_QWEN_HYBRID = {"head_dim": 256, "layer_types": None, "full_attention_interval": 4}
_QWEN_LINEAR = rules.full_every("full_attention_interval", others=rules.LINEAR)
_QWEN_VISION = {"num_hidden_layers": "depth", "num_attention_heads": "num_heads"}
_QWEN3_VISION = Architecture(_sizes(27, 1152, 16), rules.qwen_vision, spellings=_QWEN_VISION)
_GEMMA = _sliding(4096, head_dim=256, query_pre_attn_scalar=256)
_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_SPARSE_MLA: dict[str, Any] = {**_MLA, "index_topk": 2048, "layer_types": None}
_NO_ROPE = {"layer_types": None, "no_rope_layer_interval": 4}
_GPT2 = _sizes(12, 768, 12, 1024, scale_attn_weights=True)
_GPT2_KEYS = {
    "num_hidden_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}
_MISTRAL = Architecture(_gqa(32, 4096, 32, 8, 131072, **_sliding(4096)), schedule=rules.all_sliding)
_LLAMA = Architecture(_gqa(32, 4096, 32, None, 2048))
_GRANITE = Architecture(_gqa(32, 4096, 32, None, 2048, attention_multiplier=1.0), rules.granite)
_ROBERTA = Architecture(_sizes(12, 768, 12, 512, pad_token_id=1), rules.bert)

ARCHITECTURES = {
    "llama": _LLAMA,
    "llama4_text": Architecture(
        _gqa(48, 5120, 40, 8, 131072, head_dim=128, attention_chunk_size=8192, **_NO_ROPE),
        schedule=rules.llama4_schedule,
    ),
    "qwen2": Architecture(_gqa(32, 4096, 32, 32, 32768, **_QWEN), schedule=rules.qwen_schedule),
    "qwen2_moe": Architecture(_gqa(24, 2048, 16, 16, 32768, **_QWEN), schedule=rules.qwen2_moe_schedule),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3": Architecture(_gqa(32, 4096, 32, 32, 32768, head_dim=128, **_QWEN), schedule=rules.qwen_schedule),
    "qwen3_moe": Architecture(
        _gqa(24, 2048, 32, 4, 32768, sliding_window=4096, use_sliding_window=False), schedule=rules.all_sliding
    ),
    "qwen3_vl_text": Architecture(_gqa(32, 4096, 32, 32, 128000, head_dim=128)),
    "qwen3_vl_moe_text": Architecture(_gqa(24, 2048, 16, 16, 128000)),
    "qwen3_next": Architecture(_gqa(48, 2048, 16, 2, 32768, **_QWEN_HYBRID), schedule=_QWEN_LINEAR),
    "qwen3_5_text": Architecture(_gqa(32, 4096, 16, 4, 32768, **_QWEN_HYBRID), schedule=_QWEN_LINEAR),
    "qwen3_5_moe_text": Architecture(_gqa(40, 2048, 16, 2, 32768, **_QWEN_HYBRID), schedule=_QWEN_LINEAR),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": Architecture(_gqa(34, 4096, 32, 8, 262144, head_dim=128), schedule=rules.all_sliding),
    "mixtral": Architecture(_gqa(32, 4096, 32, 8, 131072), schedule=rules.all_sliding),
    "gemma": Architecture(_gqa(28, 3072, 16, 16, 8192, head_dim=256)),
    "gemma2": Architecture(
        _gqa(26, 2304, 8, 4, 8192, attn_logit_softcapping=50.0, **_GEMMA), rules.gemma2, rules.full_every(2)
    ),
    "gemma3_text": Architecture(
        _gqa(26, 2304, 8, 4, 131072, sliding_window_pattern=6, use_bidirectional_attention=False, **_GEMMA),
        rules.gemma3,
        rules.full_every("sliding_window_pattern"),
        both_ways_window=lambda config: config.size("sliding_window"),
    ),
    "gpt_oss": Architecture(
        _gqa(36, 2880, 64, 8, 131072, head_dim=64, **_sliding(128)), rules.gpt_oss, rules.full_every(2)
    ),
    "deepseek_v2": Architecture(_sizes(32, 4096, 32, 2048, **_MLA), rules.deepseek),
    "deepseek_v3": Architecture(_sizes(61, 7168, 128, 4096, **_MLA), rules.deepseek),
    "deepseek_v32": Architecture(_sizes(61, 7168, 128, 163840, **_SPARSE_MLA), rules.deepseek),
    "glm_moe_dsa": Architecture(
        _sizes(78, 6144, 64, 202752, **_SPARSE_MLA | {"qk_nope_head_dim": 192, "v_head_dim": 256}), rules.deepseek
    ),
    "phi": Architecture(_gqa(24, 2048, 32, None, 2048)),
    "phi3": Architecture(_gqa(32, 3072, 32, None, 4096), schedule=rules.all_sliding),
    "phimoe": Architecture(_gqa(32, 4096, 32, 8, 131072), schedule=rules.all_sliding),
    "falcon": Architecture(
        _sizes(32, 4544, 71, 2048, multi_query=True), rules.falcon, spellings={"hidden_size": "n_embed"}
    ),
    "gpt2": Architecture(_GPT2, rules.gpt2, spellings=_GPT2_KEYS),
    "gpt_bigcode": Architecture(_GPT2 | {"multi_query": True}, rules.gpt_bigcode, spellings=_GPT2_KEYS),
    "gpt_neox": Architecture(_sizes(44, 6144, 64, 2048)),
    "starcoder2": Architecture(_gqa(30, 3072, 24, 2, 4096), schedule=rules.all_sliding),
    "olmo": _LLAMA,
    "olmo2": _LLAMA,
    "olmo3": Architecture(_gqa(32, 4096, 32, None, 2048, **_sliding(4096)), schedule=rules.full_every(4)),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "cohere": Architecture(_gqa(40, 8192, 64, None, 8192)),
    "cohere2": Architecture(
        _gqa(40, 8192, 64, None, 8192, **_sliding(4096, sliding_window_pattern=4)),
        schedule=rules.full_every("sliding_window_pattern"),
    ),
    "glm4": Architecture(_gqa(40, 4096, 32, 2, 131072, head_dim=128)),
    "glm4_moe": Architecture(_gqa(46, 4096, 96, 8, 131072)),
    "minimax_m2": Architecture(_gqa(62, 3072, 48, 8, 196608, head_dim=128)),
    "smollm3": Architecture(
        _gqa(36, 2048, 16, 4, 32768, use_sliding_window=False, **_NO_ROPE), schedule=rules.smollm3_schedule
    ),
    "bert": Architecture(_sizes(12, 768, 12, 512), rules.bert),
    "electra": Architecture(_sizes(12, 256, 4, 512), rules.bert),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": Architecture(
        _sizes(6, 768, 12, 512),
        rules.encoder,
        spellings={"num_hidden_layers": "n_layers", "hidden_size": "dim", "num_attention_heads": "n_heads"},
    ),
    "modernbert": Architecture(
        _sizes(22, 768, 12, 8192, layer_types=None, global_attn_every_n_layers=3, local_attention=128),
        rules.encoder,
        rules.modernbert_schedule,
        both_ways_window=lambda config: config.size("local_attention"),
    ),
    "vit": Architecture(_sizes(12, 768, 12) | _image(224, 16), rules.patches(1)),
    "deit": Architecture(_sizes(12, 768, 12) | _image(224, 16), rules.patches(2)),
    "dinov2": Architecture(_sizes(12, 768, 12) | _image(224, 14), rules.patches(1)),
    "clip_vision_model": Architecture(_sizes(12, 768, 12) | _image(224, 32), rules.patches(1)),
    "siglip_vision_model": Architecture(_sizes(12, 768, 12, vision_use_head=True) | _image(224, 16), rules.patches(0)),
    "llama4_vision_model": Architecture(_sizes(34, 768, 16) | _image(448, 14), rules.patches(1)),
    "qwen2_vl_vision": Architecture(
        _sizes(32, 1280, 16), rules.qwen_vision, spellings={**_QWEN_VISION, "hidden_size": "embed_dim"}
    ),
    "qwen2_5_vl_vision": Architecture(
        _sizes(32, 3584, 16, patch_size=14, spatial_merge_size=2, window_size=112)
        | {"fullatt_block_indexes": [7, 15, 23, 31]},
        rules.qwen2_5_vision,
        spellings=_QWEN_VISION,
    ),
    "qwen3_vl_vision": _QWEN3_VISION,
    "qwen3_vl_moe_vision": _QWEN3_VISION,
    "qwen3_5_vision": _QWEN3_VISION,
    "qwen3_5_moe_vision": _QWEN3_VISION,
}
ARCHITECTURES["kimi_k2"] = ARCHITECTURES["deepseek_v3"]  # Its configs name DeepSeek-V3's model class.

_QWEN_COMPOSITES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
COMPOSITES = {
    "llama4": Composite("llama4_text", "llama4_vision_model"),
    "gemma3": Composite("gemma3_text", "siglip_vision_model"),
    "mistral3": Composite("mistral", "pixtral"),
    "llava": Composite("llama", "clip_vision_model"),
    **{name: Composite(f"{name}_text", f"{name}_vision") for name in _QWEN_COMPOSITES},
}
