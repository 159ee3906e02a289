"""The reader against transformers: its config classes, and the attention calls of tiny random models."""

import json
from collections import Counter
from importlib import import_module

import pytest
import torch

from attn_conformance.cases.models import read_model
from attn_conformance.cases.models.architectures import ARCHITECTURES, COMPOSITES

transformers = pytest.importorskip("transformers")

TOKENS = 13
SIZES = {"num_hidden_layers": 4, "hidden_size": 48, "num_attention_heads": 6, "intermediate_size": 16}
TEXT = {**SIZES, "vocab_size": 32, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 0}
GQA = {**TEXT, "num_key_value_heads": 2, "head_dim": 16}
SLIDING = {**GQA, "sliding_window": 5}
QWEN = {**SLIDING, "use_sliding_window": True, "max_window_layers": 3}
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
MOE = {**EXPERTS, "num_experts": 2}
ROUTED = {**EXPERTS, "n_routed_experts": 2, "n_group": 1, "topk_group": 1}
LOCAL = {"num_local_experts": 2, "num_experts_per_tok": 1}
MLA = {**TEXT, **ROUTED, "num_key_value_heads": 6, "kv_lora_rank": 20, "q_lora_rank": 8, "first_k_dense_replace": 4}
MLA |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 10, "max_position_embeddings": 160}
YARN = {"factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.707, "original_max_position_embeddings": 4}
HYBRID = {**GQA, "linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 1}
HYBRID |= {"linear_num_value_heads": 1, "full_attention_interval": 2}
GPT2 = {"n_layer": 3, "n_embd": 48, "n_head": 6, "vocab_size": 32}
IMAGE = {**SIZES, "image_size": 12, "patch_size": 4}
QWEN_IMAGE = {"depth": 3, "hidden_size": 48, "num_heads": 3, "patch_size": 2, "intermediate_size": 8}
QWEN_IMAGE |= {"out_hidden_size": 8, "deepstack_visual_indexes": []}
LISTED = {"layer_types": ["full_attention", "sliding_attention", "sliding_attention", "sliding_attention"]}


def mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


TINY = [
    *((name, GQA) for name in ("llama", "gemma", "phi", "olmo", "olmo2", "cohere", "glm4", "qwen3", "smollm3")),
    *((name, SLIDING) for name in ("mistral", "ministral", "ministral3", "phi3", "starcoder2", "olmo3", "qwen2")),
    *((name, SLIDING | LOCAL) for name in ("mixtral", "phimoe", "gpt_oss")),
    *((name, SLIDING | LISTED) for name in ("mistral", "gemma2", "gemma3_text", "olmo3", "cohere2")),
    *((name, QWEN) for name in ("qwen2", "qwen3", "smollm3")),
    *((name, QWEN | MOE) for name in ("qwen2_moe", "qwen3_moe")),
    *((name, QWEN | mrope(2, 1, 1) | {"head_dim": 8}) for name in ("qwen2_vl_text", "qwen2_5_vl_text")),
    *((name, GQA | MOE | mrope(4, 2, 2)) for name in ("qwen3_vl_text", "qwen3_vl_moe_text")),
    *((name, HYBRID | MOE) for name in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")),
    *((name, TEXT) for name in ("llama", "gpt_neox", "bert", "electra", "roberta", "xlm-roberta", "camembert")),
    *((name, GQA | LOCAL | {"attention_multiplier": 0.015625}) for name in ("granite", "granitemoe")),
    *((name, MLA | {"rope_scaling": {"type": "yarn", **YARN}}) for name in ("deepseek_v2", "deepseek_v3")),
    *((name, IMAGE) for name in ("vit", "deit", "dinov2", "clip_vision_model", "siglip_vision_model")),
    *((f"{name}_vision", QWEN_IMAGE) for name in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")),
    ("qwen2_vl_vision", QWEN_IMAGE | {"embed_dim": 24}),
    ("qwen2_5_vl_vision", QWEN_IMAGE | {"window_size": 8, "fullatt_block_indexes": [1]}),
    ("llama", GQA | {"is_causal": False}),
    ("llama", SLIDING),
    ("llama4_text", GQA | LOCAL | {"attention_chunk_size": 4, "intermediate_size_mlp": 8, "no_rope_layers": []}),
    ("llama4_text", GQA | LOCAL | {"attention_chunk_size": 4, "no_rope_layers": [0, 1, 0, 1]}),
    ("llama4_text", GQA | LOCAL | {"attention_chunk_size": None}),
    (
        "llama4_vision_model",
        IMAGE | {"image_size": 16, "intermediate_size": 192, "projector_input_dim": 8, "projector_output_dim": 8},
    ),
    ("qwen2", QWEN | LISTED),
    ("mistral", GQA | {"sliding_window": None}),
    ("gemma2", SLIDING | {"query_pre_attn_scalar": 9}),
    ("gemma2", SLIDING | {"query_pre_attn_scalar": 16, "attn_logit_softcapping": None}),
    ("gemma3_text", SLIDING | {"num_hidden_layers": 7, "query_pre_attn_scalar": 9}),
    ("gemma3_text", SLIDING | {"sliding_window_pattern": 2, "use_bidirectional_attention": True}),
    ("gemma3_text", SLIDING | {"sliding_window": 6, "use_bidirectional_attention": True}),
    ("cohere2", TEXT | {"num_key_value_heads": 3, "sliding_window": 5, "sliding_window_pattern": 2}),
    ("deepseek_v3", MLA),
    *((name, MLA | {"index_head_dim": 8, "index_n_heads": 2}) for name in ("deepseek_v32", "glm_moe_dsa")),
    ("deepseek_v3", MLA | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **YARN}}),
    ("glm4_moe", GQA | ROUTED),
    ("minimax_m2", GQA | LOCAL),
    ("falcon", TEXT),
    ("falcon", TEXT | {"num_kv_heads": 2}),
    ("falcon", TEXT | {"num_kv_heads": 2, "new_decoder_architecture": True}),
    ("falcon", TEXT | {"multi_query": False, "alibi": True}),
    ("gpt2", GPT2),
    ("gpt2", GPT2 | {"scale_attn_weights": False}),
    ("gpt2", GPT2 | {"scale_attn_by_inverse_layer_idx": True}),
    ("gpt_bigcode", GPT2),
    ("gpt_bigcode", GPT2 | {"multi_query": False, "scale_attn_weights": False}),
    ("bert", TEXT | {"is_decoder": True}),
    ("distilbert", {"n_layers": 2, "dim": 48, "n_heads": 6, "hidden_dim": 8, "vocab_size": 32}),
    ("modernbert", TEXT | {"local_attention": 6, "cls_token_id": 0, "sep_token_id": 0}),
    ("vit", IMAGE | {"image_size": [8, 20], "patch_size": [4, 2]}),
]
# AutoModel does not build every part of a multimodal model by itself.
PARTS = {
    "llama4_vision_model": "llama4.Llama4VisionModel",
    "qwen2_vl_vision": "qwen2_vl.Qwen2VisionTransformerPretrainedModel",
    "qwen2_5_vl_vision": "qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel",
}


@pytest.fixture
def saved(tmp_path):
    """What the reader and transformers each make of the same file."""

    def save(values):
        (tmp_path / "config.json").write_text(json.dumps(values))
        return read_model(tmp_path), transformers.AutoConfig.from_pretrained(tmp_path)

    return save


def picture(visible):
    return "\n".join("".join(".#"[seen] for seen in row) for row in visible)


def described(layer, tokens):
    """A layer's call, with its visibility spelled out by the rules of docs/contract.md."""
    left, right = layer.window or (None, None)

    def sees(p, j):
        in_window = (left is None or p - left <= j) and (right is None or j <= p + right)
        in_chunk = layer.chunk is None or j // layer.chunk == p // layer.chunk
        return in_window and in_chunk and (j <= p or not layer.causal)

    visible = picture([[sees(p, j) for j in range(tokens)] for p in range(tokens)])
    scale = round(layer.scale or layer.d**-0.5, 12)
    return layer.heads, layer.kv_heads, layer.d, layer.dv, scale, layer.softcap, layer.sinks, layer.alibi, visible


def observed_calls(config):
    """Runs a random model, and describes the call of each attention module."""
    calls = {}

    def record(module, q, k, v, attention_mask, scaling=None, softcap=None, s_aux=None, is_causal=None, **_):
        visible, alibi = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool), False
        if (mask := attention_mask) is not None:
            visible = mask[0, 0] > -1e30
            steps = mask[0, :, -1][:, visible[-1]].diff()
            alibi = bool(steps.any())
            torch.testing.assert_close(steps, steps[:, :1].expand_as(steps))
        elif getattr(module, "is_causal", False) if is_causal is None else is_causal:
            visible = visible.tril() if getattr(config, "is_causal", True) else visible
        sizes = q.shape[1], k.shape[1], q.shape[3], v.shape[3]
        scale = round(scaling or q.shape[3] ** -0.5, 12)
        calls[module] = (*sizes, scale, softcap, s_aux is not None, alibi, picture(visible.tolist()))
        return q.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[3]), None

    transformers.AttentionInterface.register("recorded", record)
    transformers.AttentionMaskInterface.register("recorded", transformers.masking_utils.eager_mask)
    config._attn_implementation = "recorded"
    if part := PARTS.get(config.model_type):
        package, name = part.split(".")
        model = getattr(import_module(f"transformers.models.{package}.modeling_{package}"), name)(config)
    else:
        model = transformers.AutoModel.from_config(config)
    with torch.no_grad():
        model.eval()(**inputs(config))
    return Counter(calls.values())


def inputs(config):
    if config.model_type.endswith("_vision"):  # One image of 8 by 4 patches.
        pixels = torch.zeros(32, 3 * config.temporal_patch_size * config.patch_size**2)
        return {"hidden_states": pixels, "grid_thw": torch.tensor([[1, 8, 4]])}
    if size := getattr(config, "image_size", None):
        return {"pixel_values": torch.zeros(1, 3, *([size] * 2 if isinstance(size, int) else size))}
    return {"input_ids": torch.full((1, TOKENS), 2)}


@pytest.mark.parametrize(("model_type", "values"), TINY, ids=[model_type for model_type, _ in TINY])
def test_layers_match_the_calls_that_the_model_makes(saved, model_type, values):
    model, config = saved({"model_type": model_type, **values})
    tokens = 32 if model_type.endswith("_vision") else TOKENS
    read = {described(layer, layer.length or tokens): layer.count for layer in model.layers if layer.prefills}
    assert read == observed_calls(config)


def test_every_architecture_is_run():
    assert set(ARCHITECTURES) - {model_type for model_type, _ in TINY} == {"kimi_k2"}  # DeepSeek-V3 by another name.


@pytest.mark.parametrize("model_type", sorted(set(ARCHITECTURES) - {"kimi_k2"}))
def test_defaults_are_those_of_the_config_class(saved, model_type):
    bare, config = saved({"model_type": model_type})
    spelled_out, _ = saved(json.loads(config.to_json_string(use_diff=False)))
    assert bare == spelled_out


@pytest.mark.parametrize("model_type", COMPOSITES)
def test_the_parts_of_a_multimodal_config(saved, model_type):
    vision = {"num_hidden_layers": 5, "depth": 5}
    model, config = saved({"model_type": model_type, "text_config": {"num_hidden_layers": 8}, "vision_config": vision})
    assert (config.text_config.model_type, config.vision_config.model_type) == COMPOSITES[model_type]
    parts = [config.text_config, *([] if model_type == "mistral3" else [config.vision_config])]
    assert model.layers == tuple(layer for part in parts for layer in saved(part.to_dict())[0].layers)


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl"])
def test_flat_qwen_vl_configs(saved, model_type):
    model, config = saved({"model_type": model_type, **QWEN, "torch_dtype": "float16", "vision_config": QWEN_IMAGE})
    assert model.layers[:2] == saved(json.loads(config.text_config.to_json_string(use_diff=False)))[0].layers


def test_the_latent_form_gives_the_models_own_output(saved):
    model, config = saved({"model_type": "deepseek_v3", **MLA, "rope_scaling": {"type": "yarn", **YARN}})
    full, latent = model.layers
    attention = transformers.AutoModel.from_config(config).layers[0].self_attn.double()
    up = attention.kv_b_proj.weight.detach().view(full.heads, -1, config.kv_lora_rank)
    up_k, up_v = up.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
    q = torch.randn(full.heads, 1, full.d, dtype=torch.float64)
    cache = torch.randn(latent.kv_heads, TOKENS, latent.d, dtype=torch.float64)
    compressed, k_rope = cache.split([config.kv_lora_rank, config.qk_rope_head_dim], dim=-1)
    q_nope, q_rope = q.split([config.qk_nope_head_dim, config.qk_rope_head_dim], dim=-1)

    k = torch.cat([compressed @ up_k.mT, k_rope.expand(full.heads, -1, -1)], dim=-1)
    expanded = (q @ k.mT * attention.scaling).softmax(-1) @ (compressed @ up_v.mT)
    absorbed = (torch.cat([q_nope @ up_k, q_rope], dim=-1) @ cache.mT * latent.scale).softmax(-1)
    torch.testing.assert_close(absorbed @ cache[..., : latent.dv] @ up_v.mT, expanded)


def test_robertas_context_is_the_longest_input_that_runs(saved):
    model, config = saved({"model_type": "roberta", **TEXT, "max_position_embeddings": 18})
    roberta = transformers.AutoModel.from_config(config)
    assert roberta(torch.full((1, model.context), 2)).last_hidden_state.shape[1] == 16
    with pytest.raises((IndexError, RuntimeError)):
        roberta(torch.full((1, model.context + 1), 2))
