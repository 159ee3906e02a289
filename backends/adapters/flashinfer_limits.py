"""What FlashInfer compiles a module for, and what it declines. Its own rows and the engines' both go by this."""

from collections.abc import Hashable

from attn_conformance.backends.adapters.engines import padded_with_pages
from attn_conformance.backends.adapters.translations import custom_mask_limits, saying
from attn_conformance.cases.case import Case

GATE_MODULES = 7  # a module of the prefill kernel takes minutes of processor time


def module_variant(case: Case) -> Hashable:
    windowed = case.window is not None and case.window[0] is not None
    fp8 = bool(case.fp8), case.e5m2
    return case.dtype, case.d, case.dv, windowed, bool(case.softcap), fp8, case.views[1] == case.views[2]


def prefill_limits(case: Case) -> str | None:
    if case.d != case.dv and (case.d, case.dv) != (192, 128):
        return "takes no V with a head dim of its own, except 192 with 128"
    return custom_mask_limits(case)


def fa2_variant(case: Case) -> Hashable:
    """It refuses other head dims before it compiles anything."""
    return None if case.d % 64 or case.dv % 64 else module_variant(case)


def fa3_limits(case: Case) -> str | None:
    """From the static assertions of its source."""
    return "does not compile for a V of head dim 192" if case.dv == 192 else prefill_limits(case)


is_argument_check = saying(
    "does not support sinks",
    "must be positive multiples of 64",
    "kv_len must be greater than or equal to qo_len",
    "Unsupported group_size",
    "Buffer overflow when allocating memory",  # the caller chooses the size of the workspace
    "Invalid head_dim|requires head_group_ratio",
    "k/v strides differs|must have identical strides|K and V must have same",
)


def xqa_variant(case: Case) -> Hashable:
    return module_variant(case), case.page, case.heads // case.kv_heads


def xqa_limits(case: Case) -> str | None:
    """From the static assertions of its source: a group's heads, padded to 16, are one tile of at most 16 KiB."""
    group = case.heads // case.kv_heads
    rows = group + -group % 16
    width = 1 << (case.d - 1).bit_length()
    if rows not in (16, 32, 64) or rows * width * 2 > 2**14:
        return "does not compile for groups of this many heads"
    return padded_with_pages(case)
