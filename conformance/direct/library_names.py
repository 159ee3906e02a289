"""What attention libraries call their arguments, and which arguments cannot change the answer.

The names are those of flash-attn, FlashInfer, vLLM, SGLang, PyTorch, transformers, xformers, cuDNN and JAX.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from attn_conformance.cases import features

_SAME_MEANING = {
    "scale": "softmax_scale sm_scale scaling attn_scale",
    "softcap": "logits_soft_cap logit_cap soft_cap logit_softcapping attn_logit_softcapping attn_logits_soft_cap",
    "sinks": "s_aux sink learnable_sink head_sink sink_token attention_sink attention_sinks attn_sink",
    "chunk": "attention_chunk attention_chunk_size",
    "dropout_p": "dropout p_dropout attention_dropout dropout_rate",
    "cu_seqlens_q": "qo_indptr query_start_loc cu_seq_lens_q cu_seq_q seqstart_q",
    "cu_seqlens_k": "cu_seqlens_kv kv_indptr cu_seq_lens_k cu_seq_k seqstart_k",
    "kv_lens": "cache_seqlens seq_lens",
    "block_table": "block_tables page_table",
    "cache_leftpad": "leftpad_k",
    "q_scale": "q_descale descale_q",
    "k_scale": "k_descale descale_k",
    "v_scale": "v_descale descale_v",
    "out_scale": "o_scale output_scale",
}
# Our keyword for each name that means just what it does.
SYNONYMS = {name: keyword for keyword, names in _SAME_MEANING.items() for name in names.split()}

# The names that take more than renaming, by what they say something of. `translation.py` reads each.
_OWN_MEANING = {
    "causal": "is_causal use_causal_mask use_causal_mask_bottom_right custom_mask_type",
    "align": "diagonal_alignment",
    "window": "window_size local_window_size window_left window_right window_size_left window_size_right"
    " sliding_window sliding_window_size sliding_window_length diagonal_band_left_bound diagonal_band_right_bound",
    "mask": "attn_mask attention_mask custom_mask",
    "bias": "attn_bias attention_bias position_bias",
    "valid_keys": "valid_keys padded_keys key_padding_mask src_key_padding_mask seq_len_kv key_value_seq_lengths",
    "valid_queries": "valid_queries query_padding_mask seq_len_q query_seq_lengths",
    "cu_seqlens": "cu_seqlens",
    "precision": "use_fp16_qk_reduction",
}
TOPICS = {name: feature.keywords[0] for feature in features.ALL for name in feature.other_names}
# A name of a feature's that is not read by itself is a synonym.
SYNONYMS |= {name: keyword for name, keyword in TOPICS.items() if keyword not in _OWN_MEANING}
TOPICS |= SYNONYMS
TOPICS |= {name: topic for topic, names in _OWN_MEANING.items() for name in names.split()}

_IDLE = re.compile(
    "|".join(
        (
            # How the work is done
            r"(num|max)_(kv_)?splits|(fixed_)?split_(k|kv|size)|disable_split_kv|pack_gqa|enable_gqa|sm_margin",
            r"(block|tile)_?([mnqk]|kv|size)(_[mnqk]|_kv)?|[mn]_block_size|num_(warps|stages|threads|ctas)",
            r"waves_per_eu|warp_specialize|use_tensor_cores|enable_pdl|scheduler_metadata|\w*workspace\w*",
            r"backend|op|impl|_?(attn_)?implementation|kernel(_name|_options)?|fa_version|ver|deterministic|stream",
            r"zero_tensors|use_padding_mask|use_cache|cache_position|slot_mapping|rng_state|philox_\w+",
            r"max_(seq_?lens?|length|query_len|kv_len|context_len)(_q|_k|_kv)?|max_[qk]",
            # What else is returned
            r"return_\w+|output_(attentions|hidden_states)|need_weights|compute_log_sumexp|generate_stats",
            r"is_inference|(is_)?training|requires_grad|(attn|attention)_(weights|probs|scores)|probs|scores|s_dmask",
            # Where the call came from
            r"self|cls|ctx|layer(_idx|_id|_index|_name|_num|_number)?",
            r"(batch|call)_(idx|id|index)|(local_|tp_)?rank|world_size|lr|learning_rate|[ar]tol",
            r"format|device|gpu|host(name)?|commit|model(_name|_id|_type)?|name|id",
            r"notes?|comment|description|source|tag|hidden_states|input_ids|tokens|labels",
            # Another answer, kept to compare with
            r"(ref|reference|expected|golden|baseline)(_(out|output|o|lse|d[qkv]))?",
            r"(out|output|o|lse|d[qkv])_(ref|reference|expected|golden|baseline|pt)",
        )
    )
)
_OF_BOOKKEEPING = {"step", "epoch", "iter", "iteration", "seed", "loss", "time", "timestamp", "date", "version", "path"}
_SIZES = re.compile(
    r"batch(_size)?|bsz|(num|n)_?(q_|qo_|kv_|attention_|key_value_)?heads(_q|_k|_kv)?|(v_)?head_(dim|size)(_\w+)?"
    r"|(seq|q|kv|k)_?len(gth)?(_q|_k)?|page_size"
)
_DEFAULT_WORDS = {"kv_layout": "nhd", "pos_encoding_mode": "none"}
# Under a name with one of these, 0 and False are choices like any other.
_ZERO_MATTERS = re.compile(
    "|".join(
        (
            "scal|norm|softmax",
            # A count of keys, or a place among them
            "window|left|right|bound|len$|radius|look_?(ahead|back)|future|offset|shift|diag|start_?(pos|idx|index)",
            # A switch that is on for plain attention
            "bi_?dir|non_?causal|no_?mask|full|dense|global|encoder|self_?att",
        )
    )
)
_OF_ATTENTION = re.compile(
    "mask|causal|window|layout|mode|type|align|bias|alibi|scal|rope|rotary|pos|cap|sink"
    "|local|slid|spars|chunk|direction|activation|sigmoid|relu"
)
# A function that leaves one of these switched on by default does not compute plain attention.
_OF_VARIANTS = re.compile(
    "causal|decoder|window|local|slid|radius|look_?back|alibi|temperature|(^|_)scal|cap($|_|p)|sink"
)


def is_off(value: Any) -> bool:
    """Whether it is one of the ways in which libraries switch a feature off."""
    if isinstance(value, Tensor):
        return value.numel() == 0 or (value.ndim == 0 and is_off(value.item()))
    if isinstance(value, tuple | list):
        return all(side is None or (isinstance(side, int) and side == -1) for side in value)
    if isinstance(value, str):
        return value.lower() in ("", "none")
    return value is None or (isinstance(value, int | float) and value in (0, -1))


def is_idle(name: str, value: Any, call: Mapping[str, Any]) -> bool:
    """Whether an argument that is none of our keywords is sure to leave the answer as it is."""
    name = name.lower()
    if value is None or _IDLE.fullmatch(name):
        return True
    if _OF_BOOKKEEPING.intersection(re.findall("[a-z]+", name)) and not _OF_ATTENTION.search(name):
        return True
    if _SIZES.fullmatch(name):
        # A length that is no axis of the tensors may say where their padding starts.
        axes = {size for tensor in "qkv" for size in getattr(call.get(tensor), "shape", ())}
        number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        return isinstance(number, int) and number in axes
    if name == "position_ids" and isinstance(value, Tensor) and value.ndim:
        # Without a mask, transformers takes positions that start again for sequences packed into one row.
        return call.get("attention_mask") is not None or bool((value.diff() >= 0).all())
    if isinstance(value, str) and name in _DEFAULT_WORDS:
        return value.lower() == _DEFAULT_WORDS[name]
    if is_off(value):
        return not _ZERO_MATTERS.search(name)
    return isinstance(value, str) and not _OF_ATTENTION.search(f"{name} {value.lower()}")


def is_plain_default(name: str, value: Any) -> bool:
    """Whether a default that the caller left alone is taken to mean plain attention, though its name is unknown."""
    return is_off(value) or not _OF_VARIANTS.search(name.lower())
