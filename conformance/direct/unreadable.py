"""What can be said of a call that is not fully understood: NaN from finite inputs is wrong whatever it means."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from attn_conformance.direct.result import Result, Status
from attn_conformance.measure.findings import Diagnosis, Finding
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import UNBOUNDED, Element, Outcome

_CLAUSE_ON = {"out": Clause.OUTPUT, "lse": Clause.LSE}
# Past this, a product of two inputs may overflow float32, and NaN would not be the kernel's fault.
_LARGEST_INPUT = 1e15


def nan_failure(call: Mapping[str, Any], *, other_arguments: Iterable[Any], why_unreadable: str) -> Result | None:
    """`call` holds q, k, v and the results, in any layout and dtype."""
    findings = {}
    for name, clause in _CLAUSE_ON.items():
        if _holds_floats(call.get(name)) and call[name].float().isnan().any():
            findings[clause] = _finding(name, call[name])
    inputs = {name: call.get(name) for name in "qkv"}
    if not findings or not all(_is_tame(tensor) for tensor in inputs.values()):
        return None
    if any(_may_make_nan(value) for value in other_arguments):
        return None
    shapes = ",".join(f"{name}=[{'x'.join(map(str, call[name].shape))}]" for name in inputs)
    note = f"the inputs are finite, so NaN is wrong; nothing else was judged, because {why_unreadable}"
    return Result(Status.WRONG, shapes, findings, (note,))


def _holds_floats(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not (value.is_meta or value.is_nested)


def _is_tame(tensor: Any) -> bool:
    return _holds_floats(tensor) and bool((tensor.detach().float().abs() < _LARGEST_INPUT).all())


def _may_make_nan(value: Any) -> bool:
    """-inf does not count, since masks hold it."""
    if isinstance(value, tuple | list):
        return any(map(_may_make_nan, value))
    if isinstance(value, float):
        return not value < math.inf
    return _holds_floats(value) and not (value.detach().float() < math.inf).all()


def _finding(name: str, result: Tensor) -> Finding:
    nan = result.detach().float().isnan()
    first = nan.nonzero()[0].tolist()
    element = Element(f"{name}{first}", "a number", "nan")
    message = f"{element.where}: expected a number, got nan; {int(nan.sum()):,} of {nan.numel():,} elements are NaN"
    diagnosis = Diagnosis("nan", f"{name} is NaN")
    return Finding(Outcome.FAIL, message, element=element, diagnosis=diagnosis, error=UNBOUNDED)
