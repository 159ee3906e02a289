"""Judges the results that a file holds. A file may leave open its layout and the dtype that the kernel had."""

from typing import Any, NamedTuple

from torch import Tensor

from attn_conformance.cases.fields import dtype_name
from attn_conformance.cases.tensors import TORCH_DTYPES
from attn_conformance.cases.user_input import InputError
from attn_conformance.direct.checks import check
from attn_conformance.direct.hints import narrower_dtype
from attn_conformance.direct.keywords import IN_THE_DTYPE, Given
from attn_conformance.direct.problems import read
from attn_conformance.direct.result import Result, Status


class Reading(NamedTuple):
    given: Given  # with its layout
    result: Result | None  # None if the file holds no output
    notes: list[str]


def in_dtype(given: Given, word: object) -> dict[str, Any]:
    """NumPy has no bfloat16, so people store it widened, or as the bits of 16-bit integers."""
    dtype = TORCH_DTYPES[dtype_name(word)]
    narrowed = {}
    for name, x in given.items():
        if name not in IN_THE_DTYPE or not isinstance(x, Tensor) or x.itemsize == 1:
            continue
        narrowed[name] = x.view(dtype) if not x.is_floating_point() and x.itemsize == dtype.itemsize else x.to(dtype)
        if x.is_floating_point() and not ((narrowed[name] == x) | x.isnan()).all():
            raise InputError(f"{name} holds values that {dtype_name(dtype)} cannot; the kernel had another dtype")
    return {**given, **narrowed}


def judged(given: Given) -> Reading:
    if isinstance(q := given["q"], Tensor) and q.dtype not in TORCH_DTYPES.values() and q.itemsize > 1:
        raise InputError(f"q is stored as {q.dtype}; say with --dtype which dtype the kernel had")
    reading, *others = ({**given, "layout": layout} for layout in _layouts(given))
    result = _result(reading)
    if not others:
        guessed = "layout" not in given and reading["layout"] != "bshd"
        return Reading(reading, result, [f"the shapes fit the layout {reading['layout']}"] if guessed else [])
    if result is not None and result.status == Status.WRONG:
        other = _result(others[0])
        if other is not None and _fits_better(other, result):
            reading = others[0]
            result = other
    layout = reading["layout"]
    ambiguous = "the layout is ambiguous: the shapes fit bshd and bhsd"
    if result is not None and result.ok and layout != "bshd":
        raise InputError(f"{ambiguous}, and the results are right as {layout}; give --layout")
    if result is not None and result.status == Status.WRONG:
        ambiguous += ", and the results are wrong in both"
    return Reading(reading, result, [f"{ambiguous}; this is for {layout}"])


def _result(given: Given) -> Result | None:
    result = check(given) if "out" in given else None
    if result is not None and result.status == Status.WRONG and (dtype := narrower_dtype(given)):
        why = f"the values are wrong as fp32, and exact and right as {dtype_name(dtype)}"
        raise InputError(f"the dtype is ambiguous: {why}; give --dtype")
    return result


def _layouts(given: Given) -> list[str]:
    """Those that fit, the likeliest first."""
    if "layout" in given:
        return [given["layout"]]
    for keyword, layout in (
        ("block_table", "paged"),
        ("kv_lens", "cache"),
        ("cu_seqlens_k", "varlen"),
        ("seqused_k", "cache"),
    ):
        if keyword in given:
            return [layout]
    heads = {}
    errors = []
    for layout in ("bshd", "bhsd"):
        try:
            heads[layout] = read({**given, "layout": layout})[0].heads
        except InputError as error:
            errors.append(str(error))
    if not heads:
        raise InputError(errors[0] if len(set(errors)) == 1 else f"as bshd, {errors[0]}. As bhsd, {errors[1]}")
    return sorted(heads, key=heads.__getitem__)


def _fits_better(other: Result, likelier: Result) -> bool:
    """One huge error is about as huge in any layout, so a slightly lower ratio says nothing."""
    if other.status != Status.WRONG:
        return True
    own, others = (any(v.diagnosis != "unexplained" for v in result.failures) for result in (likelier, other))
    return not own and (others or 0 < 4 * other.ratio < likelier.ratio)
