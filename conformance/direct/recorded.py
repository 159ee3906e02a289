"""Judges the results that a file holds. A file may leave open its layout and the dtype that the kernel had."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.backends.layouts import LAYOUTS
from attn_conformance.cases.fields import dtype_name
from attn_conformance.cases.tensors import TORCH_DTYPES
from attn_conformance.cases.words import InputError
from attn_conformance.direct.checks import check
from attn_conformance.direct.hints import narrower_dtype
from attn_conformance.direct.keywords import IN_THE_DTYPE, Given
from attn_conformance.direct.reading import read
from attn_conformance.direct.result import Result, Status


class Reading(NamedTuple):
    given: Given  # with its layout
    result: Result | None  # None if the file holds no output
    notes: list[str]


def in_dtype(given: Given, word: object) -> dict[str, Any]:
    """NumPy has no bfloat16, so people store it widened, or as the bits of 16-bit integers."""
    dtype, narrowed = TORCH_DTYPES[dtype_name(word)], {}
    for name, x in given.items():
        if name not in IN_THE_DTYPE or not isinstance(x, Tensor) or x.itemsize == 1:
            continue
        narrowed[name] = x.view(dtype) if not x.is_floating_point() and x.itemsize == dtype.itemsize else x.to(dtype)
        if x.is_floating_point() and not ((narrowed[name] == x) | x.isnan()).all():
            raise InputError(
                f"{name} holds values that {dtype_name(dtype)} cannot, so the kernel did not have that dtype"
            )
    return {**given, **narrowed}


def judged(given: Given) -> Reading:
    if isinstance(q := given["q"], Tensor) and q.dtype not in TORCH_DTYPES.values() and q.itemsize > 1:
        raise InputError(f"q is stored as {q.dtype}; say with --dtype which dtype the kernel had")
    readings = [{**given, "layout": layout} for layout in _layouts(given)]
    results: list[Result] = []
    for reading in readings if "out" in given else ():
        results.append(check(reading))
        if results[-1].status != Status.WRONG:
            break
        if dtype := narrower_dtype(reading):
            name = dtype_name(dtype)
            raise InputError(
                f"the dtype is ambiguous: the values are wrong as fp32, and exact and right as {name}; give --dtype"
            )
    best = min(range(len(results)), key=lambda n: _misfit(results[n]), default=0)
    layout, result = readings[best]["layout"], results[best] if results else None
    if not readings[1:]:
        return Reading(
            readings[0], result, [f"the shapes fit the layout {layout}"] * ("layout" not in given and layout != "bshd")
        )
    if result and result.ok and layout != "bshd":
        raise InputError(
            f"the layout is ambiguous: the shapes fit bshd too, and the results are right as {layout}; give --layout"
        )
    either = ", and the results are wrong in both" * (result is not None and result.status == Status.WRONG)
    return Reading(
        readings[best], result, [f"the layout is ambiguous: the shapes fit bshd and bhsd{either}; this is for {layout}"]
    )


def _layouts(given: Given) -> list[str]:
    """Those that fit, the likeliest first."""
    if "layout" in given:
        return [given["layout"]]
    for keyword, layout in (("block_table", "paged"), ("kv_lens", "cache"), ("cu_seqlens_k", "varlen")):
        if keyword in given:
            return [layout]
    heads, errors = {}, []
    for layout in ("bshd", LAYOUTS["bshd"].mistaken_for):
        try:
            heads[layout] = read({**given, "layout": layout})[0].heads
        except InputError as error:
            errors.append(str(error))
    if not heads:
        raise InputError(errors[0] if len(set(errors)) == 1 else f"as bshd, {errors[0]}. As bhsd, {errors[1]}")
    return sorted(heads, key=heads.__getitem__)


def _misfit(result: Result) -> tuple[bool, float]:
    return result.status == Status.WRONG, result.ratio if all(v.ratio for v in result.failures) else torch.inf
