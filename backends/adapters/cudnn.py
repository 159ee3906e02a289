"""cuDNN's attention through its own frontend, which reaches features that PyTorch's cuDNN path does not."""

from typing import Any

from torch import Tensor

from attn_conformance.backends.adapters.translations import HALF, saying, with_pages, without_pages
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import kernel
from attn_conformance.cases.case import Case, Window

CUDNN = Library(
    "cudnn",
    "cudnn.sdpa.fwd.torch_op",
    ("nvidia-cudnn-frontend",),
    "pip install nvidia-cudnn-frontend",
    compiles_each_shape=True,
    written_for=("1.35",),
)


def band(causal: bool, align: str, window: Window | None) -> dict[str, Any]:
    """Its left bound counts the query's own key, and it refuses an alignment without a bound."""
    left, right = window or (None, None)
    right = 0 if causal else right
    return {
        "window_left": -1 if left is None else left + 1,
        "window_right": -1 if right is None else right,
        "causal_bottom_right": align == "br" and (left, right) != (None, None),
    }


def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    align: str,
    window: Window | None,
    bias: Tensor | None,
    sinks: Tensor | None,
) -> Any:
    import cudnn

    if bias is not None:  # it broadcasts over batches and heads only
        bias = bias.expand(-1, -1, q.shape[2], k.shape[2]).contiguous()
    options = band(causal, align, window)
    out, lse = cudnn.sdpa_torch(q, k, v, scale=scale, bias=bias, sinks=sinks, return_lse=True, **options)
    return out, lse[..., 0]


def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    align: str,
    window: Window | None,
    sinks: Tensor | None,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None,
    block_table: Tensor | None,
    kv_lens: Tensor | None,
) -> Any:
    import cudnn

    out, lse = cudnn.sdpa_torch(
        q,
        k,
        v,
        scale=scale,
        sinks=sinks,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_kv=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_kv=max_seqlen_k,
        block_table=block_table,
        seq_len_kv=kv_lens,
        return_lse=True,
        **band(causal, align, window),
    )
    return out, lse[..., 0].T


def _refuses(error: Exception) -> bool:
    return type(error).__name__ == "cudnnGraphNotSupportedError" or saying("varlen path needs")(error)


def _has_backward(case: Case) -> bool:
    return not case.sinks


def _row(function: Any, name: str, entry_point: str, layout: str, **options: Any) -> None:
    about = About(CUDNN, entry_point, "cuDNN", lse_layout="[B, H, Sq, 1]" if layout == "bhsd" else "[T, H, 1]")
    kernel(
        function,
        name=name,
        device="cuda",
        dtypes=HALF,
        layout=layout,
        refuses=_refuses,
        about=about,
        lacks=["learned"],
        mask_ranks=False,
        **options,
    )


_row(dense, "cudnn-dense", "sdpa_torch", "bhsd", backward=_has_backward)
_row(without_pages(packed), "cudnn-ragged", "sdpa_torch(cu_seqlens_kv=)", "varlen", backward=_has_backward)
_row(with_pages(packed), "cudnn-paged", "sdpa_torch(block_table=)", "paged")
