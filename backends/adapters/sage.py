"""SageAttention's Triton kernels, which round Q and K to int8 by blocks as they run."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from torch import Tensor

from attn_conformance.backends.adapters.translations import saying
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import kernel
from attn_conformance.cases.case import Case
from attn_conformance.cases.variant_axes import size_class


def _is_the_triton_release() -> None:
    """From release 2, `sageattn` chooses among CUDA kernels."""
    import sageattention

    if hasattr(sageattention, "sageattn_qk_int8_pv_fp16_triton"):
        raise RuntimeError("this release's sageattn does not always run the Triton kernels")


SAGE = Library(
    "sageattention",
    "sageattention.core",
    ("sageattention",),
    "pip install sageattention==1.0.6",
    check=_is_the_triton_release,
    written_for=("1.0",),
)


def sage_dense(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, smooth: bool) -> Tensor:
    from sageattention import sageattn

    return sageattn(q, k, v, tensor_layout="NHD", is_causal=causal, sm_scale=scale, smooth_k=smooth)


def sage_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> Tensor:
    from sageattention import sageattn_varlen

    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return sageattn_varlen(q, k, v, *lengths, is_causal=causal, sm_scale=scale)


def _causal_is_square(case: Case) -> str | None:
    return "takes causal masking only with as many queries as keys" if case.causal and case.q != case.kv else None


def _variant(case: Case) -> Hashable:
    return case.dtype, case.d, case.heads, case.kv_heads, case.causal


def _dense_variant(case: Case) -> Hashable:
    return _variant(case), size_class(case.q[0]), size_class(case.kv[0])


def _row(function: Any, name: str, entry_point: str, **options: Any) -> None:
    kernel(
        function,
        name=f"sage-{name}",
        device="cuda",
        precision="int8",
        lacks=["dv"],
        declines=_causal_is_square,
        refuses=saying("Last dim of qkv must be contiguous"),
        about=About(SAGE, entry_point, "Triton"),
        **options,
    )


_DENSE: dict[str, Any] = {"head_dims": (64, 96, 128), "variant": _dense_variant}
_row(partial(sage_dense, smooth=True), "dense", "sageattn", **_DENSE)
_row(partial(sage_dense, smooth=False), "dense-unsmoothed", "sageattn(smooth_k=False)", **_DENSE)
_row(sage_varlen, "varlen", "sageattn_varlen", layout="varlen", head_dims=(64, 128), variant=_variant)
