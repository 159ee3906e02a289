"""The keywords that a user's tensors come with: which exist, and what each must be."""

import math
from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from attn_conformance.backends.base import PRECISIONS
from attn_conformance.backends.function import Kernel
from attn_conformance.backends.layouts import LAYOUTS
from attn_conformance.cases import features
from attn_conformance.cases.features.learned import LEARNED
from attn_conformance.cases.user_input import InputError, one_of, unknown

# A call's tensors and keywords by name. Those that are off are left out.
Given = Mapping[str, Any]

INPUTS = ("q", "k", "v", "dout", "dlse")
RESULTS = ("out", "lse", "dq", "dk", "dv")
IN_THE_DTYPE = tuple(name for name in (*INPUTS, *RESULTS) if "lse" not in name)  # that the kernel computes in
LEARNED_GRADIENTS = tuple(f"d{name}" for name in LEARNED)
CHOICES = {"layout": tuple(LAYOUTS), "align": ("br", "tl"), "lse_base": ("e", "2"), "precision": PRECISIONS}
OF_LAYOUTS = tuple(dict.fromkeys(keyword for layout in LAYOUTS.values() for keyword in layout.all_keywords))
KEYWORDS = tuple(
    dict.fromkeys((*features.BY_KEYWORD, *features.AXES, *OF_LAYOUTS, *CHOICES, *LEARNED_GRADIENTS, "latent"))
)
OTHER_NAMES = {name: feature.keywords[0] for feature in features.ALL for name in feature.other_names} | {
    "is_causal": "causal",
    "cu_seqlens_kv": "cu_seqlens_k",
    "qo_indptr": "cu_seqlens_q",
    "query_start_loc": "cu_seqlens_q",
    "cache_seqlens": "kv_lens",
    **{f"{name}_descale": f"{name}_scale" for name in "qkv"},
    "o_scale": "out_scale",
    "seq_lens": "kv_lens",
    "block_tables": "block_table",
    "page_table": "block_table",
}
# The other options of `@kernel` say which calls a kernel takes, and nothing about one that it has made.
_IDLE = {option.name for option in fields(Kernel)}


def check_names(given: Given) -> None:
    for name in given.keys() - {*INPUTS, *RESULTS, *KEYWORDS} - _IDLE:
        if name in OTHER_NAMES:
            raise InputError(f"unknown keyword {name!r}; did you mean {OTHER_NAMES[name]!r}?")
        raise unknown("keyword", name, [*KEYWORDS, "lse", "dout", "dlse", "grads"])


def tidied(given: Given) -> dict[str, Any]:
    """With each of `CHOICES` chosen, and plain Python values where a number or a switch is meant."""
    check_names(given)
    tidy = {name: x for name, x in given.items() if x is not None and name in (*INPUTS, *RESULTS, *KEYWORDS)}
    tidy |= {name: one_of(name, tidy.get(name, choices[0]), choices) for name, choices in CHOICES.items()}
    if LAYOUTS[tidy["layout"]].merges:
        raise InputError('layout="states" has no q, k and v; judge the merged output against those of the whole KV')
    if "kv_lens" in LAYOUTS[tidy["layout"]].keywords and "kv_lens" not in tidy and "seqused_k" in tidy:
        tidy["kv_lens"] = tidy.pop("seqused_k")  # as flash-attn names the lengths in a cache
    for name in (name for name in OF_LAYOUTS if name in tidy and name not in LAYOUTS[tidy["layout"]].all_keywords):
        layouts = " or ".join(f'"{layout.name}"' for layout in LAYOUTS.values() if name in layout.all_keywords)
        raise InputError(f'{name} needs layout={layouts}, not "{tidy["layout"]}"')
    for name in tidy.keys() & {"scale", "softcap", "dropout_p", "out_scale", "chunk", "causal"}:
        tidy[name] = _scalar(name, tidy[name])
    if tidy.get("dropout_p") == 0 and "dropout_mask" not in tidy:
        del tidy["dropout_p"]
    if "rotary_cos" not in tidy and "rotary_sin" not in tidy:  # libraries have a default for it
        tidy.pop("rotary_interleaved", None)
    for name in tidy.keys() & {"q_scale", "k_scale", "v_scale"}:
        tidy[name] = _for_each_head(tidy[name])
    if isinstance(window := tidy.get("window"), tuple | list):
        tidy["window"] = tuple(side if side is None else _scalar("a side of window", side) for side in window)
        if any(isinstance(side, float) for side in tidy["window"]):
            raise InputError(f"window takes whole numbers, or None for unbounded, not {window}")
    return tidy


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, str) and name == "causal":  # its meaning has the better message
        return value
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, Real) or not math.isfinite(value):
        shown = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise InputError(f"{name} takes {'True or False' if name == 'causal' else 'a finite number'}, not {shown}")
    return bool(value) if name == "causal" else int(value) if isinstance(value, Integral) else float(value)


def _for_each_head(scale: Any) -> Any:
    """flash-attn 3 takes a row of scales for each sequence, and engines make them all the same."""
    if not isinstance(scale, Tensor):
        return scale
    scale = scale[0] if scale.ndim == 2 and len(scale) and (scale == scale[0]).all() else scale
    return scale.item() if scale.numel() == 1 else scale.detach()


def from_library(name: str, value: Any) -> dict[str, Any]:
    """Our keyword for an argument as attention libraries name it and spell it."""
    keyword = OTHER_NAMES.get(name, name)
    if keyword == "window":
        sides = value.tolist() if isinstance(value, Tensor) else value
        if name == "window_left":
            sides = sides, None
        if not isinstance(sides, tuple | list):
            raise InputError(f"{name}={sides} may count the query's own key or not; give window as (left, right)")
        sides = tuple(None if side == -1 else side for side in sides)
        value = None if sides == (None, None) else sides
    elif keyword == "mask" and name != "mask" and isinstance(value, Tensor) and value.is_floating_point():
        keyword = "bias"
    elif keyword == "softcap" and _scalar(name, value) == 0:
        value = None
    return {keyword: value}
