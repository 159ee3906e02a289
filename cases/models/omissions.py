"""What a config may ask for that no `Layer` can say: an error if it changes every layer, or else a note."""

from collections.abc import Iterator

from attn_conformance.cases.models.architectures import ARCHITECTURES, COMPOSITES
from attn_conformance.cases.models.config import Config
from attn_conformance.cases.user_input import InputError

# Keys that say why a model of an unread type cannot be expressed.
_TELLTALES = {
    "relative_attention_num_buckets": "relative position biases",
    "relative_attention": "relative position biases",
    "blocksparse_block_size": "sparse attention",
    "state_size": "Mamba layers",
    "ssm_state_size": "Mamba layers",
    "mamba_d_state": "Mamba layers",
}


def unread_type(config: Config, model_type: str, why: str = "docs/models.md lists those that can") -> InputError:
    features = [feature for key, feature in _TELLTALES.items() if config.values.get(key)]
    # A hybrid is read for its attention layers, so its other layers need not be the cause.
    reason = f"it has {features[0]}, which no case can express; {why}" if features else why
    return InputError(f"{config.path}model_type {model_type[:80]!r} cannot be read; {reason}")


def refuse_inexpressible(config: Config) -> None:
    positions = config.word("position_embedding_type") or ""
    if positions.startswith("relative"):
        raise InputError(f"{config.path}position_embedding_type asks for relative position biases, which no case has")
    if positions == "alibi":
        raise InputError(f"{config.path}position_embedding_type is 'alibi', which only the model's own code defines")
    for key in ("per_layer_config", "pruned_heads"):
        if config.values.get(key):
            raise InputError(f"{config.path}{key} gives layers their own sizes, which cannot be read")
    if config.values.get("index_topk") and "index_topk" not in config.defaults:
        raise InputError(f"{config.path}index_topk asks for sparse attention, which this model_type does not have")
    if config.flag("use_bidirectional_attention") and "use_bidirectional_attention" not in config.defaults:
        raise InputError(
            f"{config.path}use_bidirectional_attention is set, but transformers still builds a causal mask for this "
            'model_type; replace it with "is_causal": false if every key is visible'
        )


def left_out(config: Config, layer_types: list[str]) -> Iterator[str]:
    if config.flag("add_cross_attention"):
        yield "cross-attention"
    if "index_topk" in config.defaults:
        yield "sparse prefill; the cases list keys in decode and for draft tokens, and prefill sees every key"
    if config.flag("vision_use_head"):
        yield "the vision encoder's pooling head, which attends with one query"
    if config.values.get("dual_chunk_attention_config"):
        yield "dual chunk attention, which some engines use at long contexts"
    # Engines may honour these keys for types where transformers does not.
    if "layer_types" not in config.defaults and config.words("layer_types") not in ([], layer_types):
        yield f"{config.path}layer_types, which transformers ignores for this model_type"
    if "attn_logit_softcapping" not in config.defaults and config.number("attn_logit_softcapping"):
        yield f"{config.path}attn_logit_softcapping, which transformers ignores for this model_type"


def has_fp8_cache(config: Config) -> bool:
    """As compressed-tensors and ModelOpt write it."""
    quantization = config.nested("quantization_config")
    scheme = quantization.values.get("kv_cache_scheme")
    algorithm = quantization.values.get("kv_cache_quant_algo")
    eight_bit_floats = isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return eight_bit_floats or "FP8" in (str(scheme).upper(), str(algorithm).upper())


def left_out_of_model(config: Config, model_type: str) -> Iterator[str]:
    if model_type == "gemma3":
        yield "the tokens of one image seeing each other both ways in the text layers"
    if config.values.get("auto_map"):
        yield "the model's own code in auto_map, wherever it differs from the code in transformers"
    quantization = config.nested("quantization_config").values
    if (quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo")) and not has_fp8_cache(config):
        yield "the quantised KV cache, which is not in fp8"
    read = ["text_config"] if model_type not in ARCHITECTURES else []
    if model_type in COMPOSITES:
        read.append("vision_config")
    for key in ("text_config", "vision_config", "visual", "audio_config"):
        if config.values.get(key) and key not in read:
            yield f"the part of the model in {key}"
