"""`check_attention` and `assert_attention`. docs/your-tensors.md describes them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attn_conformance.cases.problem import GRADIENTS, Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.direct.hints import hint_for
from attn_conformance.direct.judging import result_of, undisturbed
from attn_conformance.direct.keywords import LEARNED_GRADIENTS, Given
from attn_conformance.direct.problems import read
from attn_conformance.direct.result import Result, Status
from attn_conformance.measure.sections import Section

_TINY = 2**14  # elements, of all the tensors together
_OF_CAPTURED = (
    "this says nothing of the gradients of the tensors that score_mod has captured;"
    " reference_attention gives the right ones"
)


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

    >>> q, k, v = torch.randn(3, 2, 128, 4, 64)
    >>> out = reference_attention(q, k, v)[0].float()
    >>> check_attention(out, q, k, v).ok
    True
    >>> check_attention(out, q, k, v, causal=True).verdicts["output"].diagnosis
    'causal-ignored'
    """
    __tracebackhide__ = True
    given = {"out": out, "q": q, "k": k, "v": v, "lse": lse, "dout": dout, **keywords}
    try:
        if out is None:
            raise InputError("out must be a torch tensor, not None")
        given |= _by_name(grads)
        asks_for_gradients = any(x is not None for x in (grads, dout, given.get("dlse")))
        if asks_for_gradients and not has_gradient(given):
            raise InputError("there is no gradient to judge; give grads=(dq, dk, dv) from after the backward pass")
        return check(given)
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
    """`check_attention`, which raises an AssertionError if a result is wrong or could not be judged.

    >>> assert_attention(out, q, k, v, lse=lse, dout=dout, grads=(dq, dk, dv), layout="bhsd", window=(127, None))
    """
    __tracebackhide__ = True
    result = check_attention(out, q, k, v, lse=lse, dout=dout, grads=grads, **keywords)
    if not result.ok:
        raise AssertionError(str(result))


def _by_name(grads: Any) -> dict[str, Tensor]:
    if grads is None:
        return {}
    if not (isinstance(grads, tuple | list) and len(grads) == 3):
        raise InputError("grads takes (dq, dk, dv), with None for any that is not to be judged")
    return {name: gradient for name, gradient in zip(GRADIENTS, grads, strict=True) if gradient is not None}


def has_gradient(given: Given) -> bool:
    return any(given.get(name) is not None for name in (*GRADIENTS, *LEARNED_GRADIENTS))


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
        hint = hint_for(given) if result.status == Status.WRONG else None
        if has_gradient(given) and _has_captured_parameters(problem):
            result = result.with_notes(_OF_CAPTURED)
    return result.with_notes(hint) if hint else result


def _has_captured_parameters(problem: Problem) -> bool:
    section = Section.whole(problem)
    return any(meaning.captured() for batch in section.batches for meaning in section.visibility(batch).meanings)
