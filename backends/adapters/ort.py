"""ONNX Runtime's three attention operators. None returns an LSE or has a backward pass."""

from functools import cache, partial
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from attn_conformance.backends.adapters.ort_node import run_node
from attn_conformance.backends.adapters.translations import (
    every_score,
    more_queries_than_keys,
    one_mask_for_all_heads,
    rotary_in_sixteens,
    saying,
)
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import kernel
from attn_conformance.cases.case import Case, Window


def _has_onnx() -> None:
    import onnx  # noqa: F401


def _has_cuda() -> None:
    import onnxruntime
    from onnx import TensorProto, helper

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise RuntimeError("this build has no CUDAExecutionProvider (pip install onnxruntime-gpu)")
    # A provider that does not load is dropped with a warning, and then every operator would seem to lack a kernel.
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1])] for name in "xy"]
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", *ports)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CUDAExecutionProvider"])
    if "CUDAExecutionProvider" not in session.get_providers():
        raise RuntimeError("its CUDAExecutionProvider does not load")


ON_CPU = Library("onnxruntime", "onnxruntime", install="pip install onnx onnxruntime", check=_has_onnx)
ON_CUDA = Library("onnxruntime", "onnxruntime", install="pip install onnx onnxruntime-gpu", check=_has_cuda)
# The CUDA provider's `sdpa_kernel` option.
_CUDA_KERNELS = {"flash": 1, "efficient": 2}


def window_keys(left: int) -> int:
    """From 1.24, `local_window_size` counts the query's own key."""
    import onnxruntime

    release = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    return left + 1 if release > (1, 23) else left


def gqa_attributes(
    heads: int, kv_heads: int, scale: float, causal: bool, window: Window | None, softcap: float | None
) -> dict[str, Any]:
    return {
        "num_heads": heads,
        "kv_num_heads": kv_heads,
        "scale": scale,
        "softcap": softcap,
        "causal": None if causal else 0,
        "local_window_size": None if window is None or window[0] is None else window_keys(window[0]),
    }


def gqa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    sdpa_kernel: int | None,
) -> Tensor:
    # The last Sq keys are the new ones and the rest are the past, which aligns the diagonal bottom-right.
    past = k.shape[1] - q.shape[1]
    total = torch.tensor([k.shape[1]], dtype=torch.int32)
    inputs = {
        "q": q.flatten(2),
        "k": k[:, past:].flatten(2),
        "v": v[:, past:].flatten(2),
        "past_k": k[:, :past].transpose(1, 2) if past else None,
        "past_v": v[:, :past].transpose(1, 2) if past else None,
        "seqlens_k": (total - 1).expand(len(q)),
        "total": total,
        "cos": None,
        "sin": None,
        "positions": None,
        "bias": None if bias is None else bias.expand(-1, -1, q.shape[1], -1),
        "sinks": None if sinks is None else sinks.to(q.dtype),
    }
    options = gqa_attributes(q.shape[2], k.shape[2], scale, causal, window, softcap)
    return run_node("GroupQueryAttention", inputs, 21, sdpa_kernel, **options).view(q.shape)


def gqa_append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    sinks: Tensor | None,
    kv_lens: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    k_new: Tensor,
    v_new: Tensor,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    rotary_interleaved: bool | None,
    sdpa_kernel: int | None,
) -> Tensor:
    inputs = {
        "q": q.reshape(len(k), max_seqlen_q, -1),
        "k": k_new.reshape(len(k), max_seqlen_q, -1),
        "v": v_new.reshape(len(k), max_seqlen_q, -1),
        "past_k": k.transpose(1, 2),
        "past_v": v.transpose(1, 2),
        "seqlens_k": kv_lens + max_seqlen_q - 1,
        "total": torch.tensor([max_seqlen_k], dtype=torch.int32),
        "cos": rotary_cos,
        "sin": rotary_sin,
        "positions": None,
        "bias": None,
        "sinks": None if sinks is None else sinks.to(q.dtype),
    }
    turning = {} if rotary_cos is None else {"do_rotary": 1, "rotary_interleaved": int(bool(rotary_interleaved))}
    options = gqa_attributes(q.shape[1], k.shape[2], scale, causal or max_seqlen_q == 1, window, softcap)
    return run_node("GroupQueryAttention", inputs, 21, sdpa_kernel, in_place=True, **options, **turning).view(q.shape)


def mha(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    mask: Tensor | None,
    bias: Tensor | None,
    sdpa_kernel: int | None,
) -> Tensor:
    past = k.shape[1] - q.shape[1] if causal else 0
    inputs = {
        "q": q.flatten(2),
        "k": k[:, past:].flatten(2),
        "v": v[:, past:].flatten(2),
        "projection_bias": None,
        "mask": None if mask is None else mask[:, 0].expand(len(q), q.shape[1], -1).int(),
        "bias": None if bias is None else bias.expand(-1, -1, q.shape[1], -1),
        "past_k": k[:, :past].transpose(1, 2) if past else None,
        "past_v": v[:, :past].transpose(1, 2) if past else None,
    }
    return run_node(
        "MultiHeadAttention", inputs, 21, sdpa_kernel, num_heads=q.shape[2], scale=scale, unidirectional=int(causal)
    ).view(*q.shape[:3], v.shape[3])


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    align: str,
    window: Window | None,
    softcap: float | None,
    mask: Tensor | None,
    bias: Tensor | None,
    sdpa_kernel: int | None,
) -> Tensor:
    # The diagonal is shifted by the length of the past or, where that would be negative, by giving the keys' count.
    shift = k.shape[2] - q.shape[2] if (causal or window) and align == "br" else 0
    past = max(shift, 0)
    attn_mask = bias if mask is None else mask
    # The oldest version of the operator that has what the call needs.
    if window:
        opset = 25
    elif shift < 0:
        opset = 24
    else:
        opset = 23
    inputs = {
        "q": q,
        "k": k[:, :, past:],
        "v": v[:, :, past:],
        "mask": None if attn_mask is None else attn_mask.expand(*attn_mask.shape[:-2], q.shape[2], -1),
        "past_k": k[:, :, :past] if past else None,
        "past_v": v[:, :, :past] if past else None,
        "nonpad_kv_seqlen": torch.full((len(q),), k.shape[2]) if shift < 0 else None,
    }
    return run_node(
        "Attention",
        inputs,
        opset,
        sdpa_kernel,
        scale=scale,
        is_causal=int(causal),
        softcap=softcap,
        left_window_size=window and window[0],
        right_window_size=window and window[1],
    )


@cache
def _declared(op: str) -> set[str]:
    """The inputs and attributes that the installed release gives an operator."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    names = set[str]()
    for schema in get_all_operator_schema():
        if schema.name == op:
            names.update(schema.attributes)
            names.update(given.name for given in schema.inputs)
    return names


_NO_PAST = "aligns bottom-right through its past, so it takes no more queries than keys"
_ZERO_SCALE = "reads a scale of 0 as the default"


def _gqa_limits(case: Case) -> str | None:
    import onnxruntime

    for needed, name in ((not case.causal, "causal"), (case.sinks, "head_sink"), (case.bias, "attention_bias")):
        if needed and name not in _declared("GroupQueryAttention"):
            return f"has no `{name}` in this release"
    if case.window and case.window[0] == 0 and Version(onnxruntime.__version__) < Version("1.24"):
        return "cannot express a window of one key in this release"
    if more_queries_than_keys(case):
        return _NO_PAST
    return _ZERO_SCALE if case.scale == 0 else None


def _append_limits(case: Case) -> str | None:
    if 0 in case.q:
        return "runs only with new keys to append"
    if case.rotary and case.d % 16:
        return "turns heads of a multiple of 16 columns"
    return rotary_in_sixteens(case) or _gqa_limits(case)


def _mha_limits(case: Case) -> str | None:
    if reason := one_mask_for_all_heads(case):
        return reason
    if case.causal and more_queries_than_keys(case):
        return _NO_PAST
    return _ZERO_SCALE if case.scale == 0 else None


def _attention_limits(case: Case) -> str | None:
    if case.window and "left_window_size" not in _declared("Attention"):
        return "has no window before opset 25"
    import onnxruntime

    # Earlier releases predate the correction to the operator that made `nonpad_kv_seqlen` shift the diagonal.
    shifts = Version(onnxruntime.__version__) >= Version("1.32")
    return _NO_PAST if "br" in case.features and more_queries_than_keys(case) and not shifts else None


def _rows(function: Any, name: str, op: str, cpu_dtypes: tuple[str, ...], **options: Any) -> None:
    """One row on the CPU, and one for each CUDA kernel that the provider can be told to use."""
    lacks = ["views", *options.pop("lacks", ())]
    row = partial(kernel, lacks=lacks, **options)
    on_cpu = partial(function, sdpa_kernel=None)
    row(on_cpu, name=name, device="cpu", dtypes=cpu_dtypes, scratch_bytes=every_score, about=About(ON_CPU, op))
    for pinned, number in _CUDA_KERNELS.items():
        about = About(ON_CUDA, f"{op} with sdpa_kernel={number}")
        of_this_kernel = ["mask", "bias", "dv"] if pinned == "flash" else []
        row(
            partial(function, sdpa_kernel=number),
            name=f"{name}-cuda-{pinned}",
            device="cuda",
            dtypes="fp16",
            lacks=[*lacks, *of_this_kernel],
            about=about,
        )


_rows(
    gqa,
    "ort-gqa",
    "com.microsoft.GroupQueryAttention",
    ("fp32", "fp16"),
    lacks=["dv"],
    mask_ranks=False,
    declines=_gqa_limits,
    conflicts=(("window", "noncausal"),),
    refuses=saying("batch_size must be 1", "attention_bias is not supported", "head_sink is not implemented"),
)
_rows(
    gqa_append,
    "ort-gqa-append",
    "com.microsoft.GroupQueryAttention on a shared cache",
    ("fp32", "fp16"),
    layout="cache",
    lacks=["dv"],
    only_with=("append",),
    declines=_append_limits,
    conflicts=(("window", "noncausal"),),
    refuses=saying("batch_size must be 1"),
)
_rows(mha, "ort-mha", "com.microsoft.MultiHeadAttention", ("fp32",), gqa=False, mask_ranks=False, declines=_mha_limits)
_rows(
    attention,
    "ort-attention",
    "Attention, opset 23 and later",
    ("fp32", "fp16"),
    layout="bhsd",
    precision="scores16",  # the operator defines Q @ K^T in the type of its inputs
    conflicts=(("mask", "bias"),),
    declines=_attention_limits,
)
