"""cuDNN's attention through its own frontend, which reaches features that PyTorch's cuDNN path does not."""

from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.adapters.translations import HALF, all_or_no_fp8, saying, with_pages, without_pages
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import kernel
from attn_conformance.cases.case import Case, Window

CUDNN = Library(
    "cudnn-frontend",
    "cudnn.sdpa.fwd.torch_op",
    ("nvidia-cudnn-frontend",),
    "pip install nvidia-cudnn-frontend",
    compiles_each_shape=True,
    written_for=("1.35",),
    oldest="1.35",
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


@cache
def cudnn_handle() -> Any:
    import cudnn

    return cudnn.create_handle()


@lru_cache(maxsize=64)
def fp8_graph(forms: tuple[Any, ...], scale: float, left: int, right: int) -> tuple[Any, list[Any]]:
    """`forms` are the shape, strides and dtype of Q, K, V, the output and the LSE. Gives the graph and its ports."""
    import cudnn

    types = {torch.float8_e4m3fn: "FP8_E4M3", torch.bfloat16: "BFLOAT16", torch.float32: "FLOAT"}
    number = ((1, 1, 1, 1), (1, 1, 1, 1), torch.float32)
    graph = cudnn.pygraph(
        handle=cudnn_handle(),
        io_data_type=cudnn.data_type.FP8_E4M3,
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
    )
    inputs = [
        graph.tensor(dim=list(shape), stride=list(strides), data_type=getattr(cudnn.data_type, types[dtype]))
        for shape, strides, dtype in (*forms[:3], *[number] * 6)
    ]
    bounds = {name: side for name, side in (("left_bound", left), ("right_bound", right)) if side >= 0}
    results = graph.sdpa_fp8(*inputs, attn_scale=scale, generate_stats=True, **bounds)
    for result, (shape, strides, dtype) in zip(results, (*forms[3:], number, number), strict=True):
        result.set_output(True).set_dim(list(shape)).set_stride(list(strides))
        result.set_data_type(getattr(cudnn.data_type, types[dtype]))
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    graph.build_plans()
    return graph, [*inputs, *results]


def in_fp8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    q_scale: float,
    k_scale: float,
    v_scale: float,
    out_scale: float | None,
) -> Any:
    import cudnn

    out = q.new_empty(*q.shape[:3], v.shape[3], dtype=q.dtype if out_scale else torch.bfloat16)
    lse = q.new_empty(*q.shape[:3], 1, dtype=torch.float32)
    # P is scaled by 256 on its way to fp8. The last two numbers are results: the largest of P, and of the output.
    numbers = (q_scale, k_scale, v_scale, 1 / 256, 256, 1 / (out_scale or 1), 0, 0)
    *scales, largest_p, largest_out = (lse.new_full((1, 1, 1, 1), number) for number in numbers)
    forms = tuple((tuple(x.shape), x.stride(), x.dtype) for x in (q, k, v, out, lse))
    bounds = band(causal, "tl", window)
    cudnn.set_stream(handle=cudnn_handle(), stream=torch.cuda.current_stream().cuda_stream)
    graph, ports = fp8_graph(forms, scale, bounds["window_left"], bounds["window_right"])
    workspace = q.new_empty(max(1, graph.get_workspace_size()), dtype=torch.uint8)
    given = dict(zip(ports, (q, k, v, *scales, out, lse, largest_p, largest_out), strict=True))
    graph.execute(given, workspace, handle=cudnn_handle())
    return out, lse[..., 0]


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
_row(
    in_fp8,
    "cudnn-fp8",
    "pygraph.sdpa_fp8",
    "bhsd",
    align="tl",
    head_dims=(64, 128, 256),
    only_with=("fp8",),
    declines=all_or_no_fp8,
)
