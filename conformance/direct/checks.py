"""`check_attention` and `assert_attention`. docs/your-tensors.md describes them."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from attn_conformance.cases.problem import GRADIENTS
from attn_conformance.cases.user_input import InputError
from attn_conformance.direct.hints import hints
from attn_conformance.direct.judging import result_of, undisturbed
from attn_conformance.direct.keywords import LEARNED_GRADIENTS, Given
from attn_conformance.direct.problems import read
from attn_conformance.direct.result import Result, Status

_TINY = 2**14  # elements, of all the tensors together


def check_attention(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    *,
    lse: Tensor | None = None,
    dout: Tensor | None = None,
    grads: Sequence[Tensor | None] | None = None,
    **keywords: Any,
) -> Result:
    """Judges what a kernel gave on q, k and v against float64 attention, within the error that rounding explains.

    `grads` is `(dq, dk, dv)` for the gradient `dout`. The keywords are those of a kernel (`causal`, `scale`, `window`,
    `mask`, ...) and of `@kernel` (`layout`, `align`, `lse_base`, `precision`). A wrong shape or dtype is a ValueError.

        result = check_attention(out, q, k, v, causal=True)
        result.ok, result.verdicts["output"].diagnosis, str(result)
    """
    __tracebackhide__ = True
    given = {"out": out, "q": q, "k": k, "v": v, "lse": lse, "dout": dout, **keywords}
    try:
        if out is None:
            raise InputError("out must be a torch tensor, not None")
        return check(given | _named(grads, given))
    except InputError as error:
        raise error.with_traceback(None) from None


def assert_attention(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    *,
    lse: Tensor | None = None,
    dout: Tensor | None = None,
    grads: Sequence[Tensor | None] | None = None,
    **keywords: Any,
) -> None:
    """`check_attention`, which raises an AssertionError unless the result is ok, and warns if it proves nothing.

    assert_attention(out, q, k, v, lse=lse, dout=dout, grads=(dq, dk, dv), layout="bhsd", window=(127, None))
    """
    __tracebackhide__ = True
    result = check_attention(out, q, k, v, lse=lse, dout=dout, grads=grads, **keywords)
    if not result.ok:
        raise AssertionError(str(result))
    if result.status == Status.UNPROVEN and out.numel():
        warnings.warn(str(result), stacklevel=2)


def _named(grads: Any, given: Given) -> dict[str, Tensor | None]:
    if grads is not None and not (isinstance(grads, tuple | list) and len(grads) == 3):
        raise InputError("grads takes (dq, dk, dv), with None for any that is not to be judged")
    named = {name: x for name, x in zip(GRADIENTS, grads or (), strict=False) if x is not None}
    sent = [name for name in ("dout", "dlse") if given.get(name) is not None]
    if (sent or grads) and not named and all(given.get(name) is None for name in (*GRADIENTS, *LEARNED_GRADIENTS)):
        raise InputError("there is no gradient to judge; give grads=(dq, dk, dv) from after the backward pass")
    return named


def _where_quickest(given: Given) -> Given:
    """A GPU takes longer to launch the judge's operations on tiny tensors than the CPU takes to do them."""
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    on_one_gpu = len({x.device for x in tensors.values()}) == 1 and all(x.is_cuda for x in tensors.values())
    if not on_one_gpu or sum(x.numel() for x in tensors.values()) > _TINY:
        return given
    return {**given, **{name: x.detach().cpu() for name, x in tensors.items()}}


def check(given: Given) -> Result:
    given = _where_quickest(given)
    problem, answer = read(given)
    with undisturbed(problem.q.device):
        result = result_of(problem, answer)
        return replace(result, notes=(*result.notes, *hints(given))) if result.status == Status.WRONG else result
