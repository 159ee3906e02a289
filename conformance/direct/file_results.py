"""Judges the results that a file holds. A file may leave open its layout, its dtype and what a name means."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attn_conformance.cases.fields import dtype_name
from attn_conformance.cases.tensors import TORCH_DTYPES
from attn_conformance.cases.user_input import InputError
from attn_conformance.direct.checks import check, has_gradient
from attn_conformance.direct.hints import narrower_dtype, passes_as
from attn_conformance.direct.keywords import IN_THE_DTYPE, Given
from attn_conformance.direct.problems import read
from attn_conformance.direct.result import Result, Status
from attn_conformance.direct.translation import Doubt

_AMBIGUOUS_LAYOUT = "the layout is ambiguous: the shapes fit bshd and bhsd"


class Reading(NamedTuple):
    given: Given  # with its layout
    result: Result | None  # None if the file holds no output
    notes: list[str]


def in_dtype(given: Given, word: object) -> dict[str, Any]:
    """NumPy has no bfloat16, so people store it widened, or as the bits of 16-bit integers."""
    dtype = TORCH_DTYPES[dtype_name(word)]
    narrowed = dict(given)
    for name in IN_THE_DTYPE:
        stored = given.get(name)
        if not isinstance(stored, Tensor) or stored.itemsize == 1:  # fp8 is stored as it is
            continue
        holds_bits = not stored.is_floating_point() and stored.itemsize == dtype.itemsize
        narrowed[name] = stored.view(dtype) if holds_bits else stored.to(dtype)
        if stored.is_floating_point() and not ((narrowed[name] == stored) | stored.isnan()).all():
            raise InputError(f"{name} holds values that {dtype_name(dtype)} cannot; the kernel had another dtype")
    return narrowed


def judged(given: Given, doubts: Sequence[Doubt]) -> Reading:
    q = given["q"]
    if isinstance(q, Tensor) and q.dtype not in TORCH_DTYPES.values() and q.itemsize > 1:
        raise InputError(f"q is stored as {q.dtype}; say with --dtype which dtype the kernel had")
    likeliest, *others = ({**given, "layout": layout} for layout in _fitting_layouts(given))
    result = _result(likeliest, doubts)
    if others:
        return _in_the_better_layout(Reading(likeliest, result, []), others[0], doubts)
    was_guessed = "layout" not in given and likeliest["layout"] != "bshd"
    return Reading(likeliest, result, [f"the shapes fit the layout {likeliest['layout']}"] if was_guessed else [])


def with_unused_loss_noted(result: Result, given: Given) -> Result:
    """A file that holds the gradient sent into a result was saved to have the backward pass judged."""
    for name in ("dout", "dlse"):
        if name in given and not has_gradient(given):
            advice = f"choose them with --name dq=ENTRY and so on, or judge the forward pass alone with --name {name}="
            return result.leaving_unjudged(f"the backward pass. There is {name}, but no gradient; {advice}")
    return result


def _in_the_better_layout(likeliest: Reading, other: Given, doubts: Sequence[Doubt]) -> Reading:
    given, result, _ = likeliest
    if result is not None and result.status == Status.WRONG:
        other_result = _result(other, doubts)
        if other_result is not None and _fits_better(other_result, result):
            given = other
            result = other_result
    layout = given["layout"]
    if result is not None and result.ok and layout != "bshd":
        raise InputError(f"{_AMBIGUOUS_LAYOUT}, and the results are right as {layout}; give --layout")
    note = _AMBIGUOUS_LAYOUT
    if result is not None and result.status == Status.WRONG:
        note += ", and the results are wrong in both"
    return Reading(given, result, [f"{note}; this is for {layout}"])


def _result(given: Given, doubts: Sequence[Doubt]) -> Result | None:
    """What the file leaves open is never held against the kernel."""
    if "out" not in given:
        return None
    result = check(given)
    if result.status != Status.WRONG:
        return result
    if dtype := narrower_dtype(given):
        why = f"the values are wrong as fp32, and exact and right as {dtype_name(dtype)}"
        raise InputError(f"the dtype is ambiguous: {why}; give --dtype")
    for doubt in doubts:
        if passes_as({**given, **doubt.changes}):
            why = f"the results are right only if {doubt.meaning}"
            raise InputError(f"a name is ambiguous: {why}; say what the kernel means, as with {doubt.flag}")
    return result


def _fitting_layouts(given: Given) -> list[str]:
    """The likeliest first: there are usually fewer heads than tokens."""
    if "layout" in given:
        return [given["layout"]]
    heads = {}
    errors = {}
    for layout in ("bshd", "bhsd"):
        try:
            problem, _ = read({**given, "layout": layout})
            heads[layout] = problem.heads
        except InputError as error:
            errors[layout] = str(error)
    if heads:
        return sorted(heads, key=heads.__getitem__)
    if errors["bshd"] == errors["bhsd"]:
        raise InputError(errors["bshd"])
    raise InputError(f"as bshd, {errors['bshd']}. As bhsd, {errors['bhsd']}")


def _fits_better(other: Result, likelier: Result) -> bool:
    if other.status != Status.WRONG:
        return True
    if _has_a_diagnosis(likelier):
        return False
    # One huge error is about as huge in any layout, so a slightly lower ratio says nothing.
    return _has_a_diagnosis(other) or 0 < 4 * other.ratio < likelier.ratio


def _has_a_diagnosis(result: Result) -> bool:
    return any(verdict.diagnosis != "unexplained" for verdict in result.failures)
