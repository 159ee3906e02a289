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
from attn_conformance.direct.library_names import TOPICS

# A call's tensors and keywords by name. Those that are off are left out.
Given = Mapping[str, Any]

INPUTS = ("q", "k", "v", "dout", "dlse")
RESULTS = ("out", "lse", "dq", "dk", "dv")
IN_THE_DTYPE = tuple(name for name in (*INPUTS, *RESULTS) if "lse" not in name)  # that the kernel computes in
LEARNED_GRADIENTS = tuple(f"d{name}" for name in LEARNED)
# The first of each is its default.
CHOICES = {"layout": tuple(LAYOUTS), "align": ("br", "tl"), "lse_base": ("e", "2"), "precision": PRECISIONS}
OF_LAYOUTS = tuple(dict.fromkeys(keyword for layout in LAYOUTS.values() for keyword in layout.all_keywords))
KEYWORDS = tuple(
    dict.fromkeys((*features.BY_KEYWORD, *features.AXES, *OF_LAYOUTS, *CHOICES, *LEARNED_GRADIENTS, "latent"))
)
# The other options of `@kernel` say which calls a kernel takes, and nothing about one that it has made.
IDLE_OPTIONS = {option.name for option in fields(Kernel)} - {*KEYWORDS}
_SCALARS = {"scale", "softcap", "dropout_p", "out_scale", "chunk", "causal"}


def check_names(given: Given) -> None:
    for name in given.keys() - {*INPUTS, *RESULTS, *KEYWORDS} - IDLE_OPTIONS:
        if name == "block_mask":
            raise InputError("unknown keyword 'block_mask'; give its function, as mask_mod=block_mask.mask_mod")
        if TOPICS.get(name) in KEYWORDS:
            raise InputError(f"unknown keyword {name!r}; did you mean {TOPICS[name]!r}?")
        raise unknown("keyword", name, [*KEYWORDS, "lse", "dout", "dlse", "grads"])


def tidied(given: Given) -> dict[str, Any]:
    """With each of `CHOICES` chosen, and plain Python values where a number or a switch is meant."""
    check_names(given)
    tidy = {name: value for name, value in given.items() if value is not None and name not in IDLE_OPTIONS}
    for name, choices in CHOICES.items():
        tidy[name] = one_of(name, tidy.get(name, choices[0]), choices)
    _fit_to_layout(tidy)
    for name in tidy.keys() & _SCALARS:
        tidy[name] = scalar(name, tidy[name])
    if tidy.get("dropout_p") == 0 and "dropout_mask" not in tidy:
        del tidy["dropout_p"]
    if "rotary_cos" not in tidy and "rotary_sin" not in tidy:  # libraries have a default for it
        tidy.pop("rotary_interleaved", None)
    for name in tidy.keys() & {"q_scale", "k_scale", "v_scale"}:
        tidy[name] = _for_each_head(tidy[name])
    if isinstance(tidy.get("window"), tuple | list):
        tidy["window"] = _whole_sides(tidy["window"])
    return tidy


def _fit_to_layout(tidy: dict[str, Any]) -> None:
    layout = LAYOUTS[tidy["layout"]]
    if layout.merges:
        raise InputError('layout="states" has no q, k and v; judge the merged output against those of the whole KV')
    if "kv_lens" in layout.keywords and "kv_lens" not in tidy and "seqused_k" in tidy:
        tidy["kv_lens"] = tidy.pop("seqused_k")  # as flash-attn names the lengths in a cache
    for name in OF_LAYOUTS:
        if name in tidy and name not in layout.all_keywords:
            fitting = " or ".join(f'"{other.name}"' for other in LAYOUTS.values() if name in other.all_keywords)
            raise InputError(f'{name} needs layout={fitting}, not "{layout.name}"')


def _whole_sides(window: tuple[Any, ...] | list[Any]) -> tuple[int | None, ...]:
    sides = tuple(None if side is None else scalar("a side of window", side) for side in window)
    if any(isinstance(side, float) for side in sides):
        raise InputError(f"window takes whole numbers, or None for unbounded, not {window}")
    return sides


def scalar(name: str, value: Any) -> Any:
    """A plain Python value, from one that may be a tensor or an array of one element."""
    is_switch = name == "causal"
    if is_switch and isinstance(value, str):  # its meaning has the better message
        return value
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, Real) or not math.isfinite(value):
        wanted = "True or False" if is_switch else "a finite number"
        shown = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise InputError(f"{name} takes {wanted}, not {shown}")
    if is_switch:
        return bool(value)
    return int(value) if isinstance(value, Integral) else float(value)


def _for_each_head(scale: Any) -> Any:
    """flash-attn 3 takes a row of scales for each sequence, and engines make them all the same."""
    if not isinstance(scale, Tensor):
        return scale
    if scale.ndim == 2 and len(scale) and (scale == scale[0]).all():
        scale = scale[0]
    return scale.item() if scale.numel() == 1 else scale.detach()
