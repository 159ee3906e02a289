"""llama.cpp's `ggml_flash_attn_ext` on the CPU, called through ctypes in the published shared library."""

import ctypes
import math
import os
import shutil
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.adapters.translations import first_of, whole_rows
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import kernel
from attn_conformance.cases.case import Case

GGML_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}
GGML_SPLIT_KEYS = 512  # from here on it splits a decode among threads; on fewer keys, a second thread mostly spins


class GgmlTensor(ctypes.Structure):
    """The start of `ggml_tensor`. `ne` holds the sizes and `nb` the strides in bytes, both from the last axis."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op_and_flags", ctypes.c_int32 * 18),
        ("sources", ctypes.c_void_p * 11),
        ("view_offset", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
    )


class GgmlArena(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class GgmlPlan(ctypes.Structure):
    _fields_ = (("work_size", ctypes.c_size_t), ("work_data", ctypes.c_void_p), ("others", ctypes.c_void_p * 14))


def ggml_path() -> Path:
    """In `GGML_LIBRARY_DIR`, or else in the `lib` beside the `bin` that has llama.cpp's programs."""
    prefix = Path(shutil.which("llama-cli") or "/usr/bin/llama-cli").resolve().parents[1]
    return Path(os.environ.get("GGML_LIBRARY_DIR") or prefix / "lib", "libggml-cpu.so")


@cache
def ggml_library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(ggml_path()))
    pointer = ctypes.c_void_p
    tensor = ctypes.POINTER(GgmlTensor)
    signatures: dict[str, tuple[Any, ...]] = {
        "ggml_version": (ctypes.c_char_p,),
        "ggml_init": (pointer, GgmlArena),
        "ggml_free": (None, pointer),
        "ggml_new_tensor_4d": (tensor, pointer, ctypes.c_int, *[ctypes.c_int64] * 4),
        "ggml_get_data": (pointer, tensor),
        "ggml_flash_attn_ext": (tensor, pointer, *[tensor] * 4, *[ctypes.c_float] * 3),
        "ggml_flash_attn_ext_add_sinks": (None, tensor, tensor),
        "ggml_flash_attn_ext_set_prec": (None, tensor, ctypes.c_int),
        "ggml_new_graph_custom": (pointer, pointer, ctypes.c_size_t, ctypes.c_bool),
        "ggml_build_forward_expand": (None, pointer, tensor),
        "ggml_graph_plan": (GgmlPlan, pointer, ctypes.c_int, pointer),
        "ggml_graph_compute": (ctypes.c_int, pointer, ctypes.POINTER(GgmlPlan)),
    }
    for name, (result, *arguments) in signatures.items():
        getattr(library, name).restype = result
        getattr(library, name).argtypes = arguments
    library.ggml_cpu_init()
    return library


def ggml_view(context: int, x: Tensor, kind: str, width: int) -> Any:
    """A ggml tensor on the memory of `x`, which has four axes and rows of `width` values."""
    view = ggml_library().ggml_new_tensor_4d(context, GGML_TYPES[kind], width, *reversed(x.shape[:3]))
    for axis in range(3):
        if x.shape[axis] > 1 and x.numel():  # torch's strides mean nothing otherwise
            view.contents.nb[3 - axis] = x.stride(axis) * x.itemsize
    view.contents.data = x.data_ptr()
    if (ggml_library().ggml_get_data(view) or 0) != x.data_ptr():
        raise RuntimeError("this release of ggml lays its tensors out in another way than the adapter knows")
    return view


def ggml_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    softcap: float | None,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    cache_type: str,
) -> Tensor:
    ggml = ggml_library()
    batch, heads, queries, d = q.shape
    keys = k.shape[2]
    dv = v.shape[3] * d // k.shape[3]
    if mask is not None:  # its mask is added to the logits
        bias = torch.zeros_like(mask, dtype=torch.float16).masked_fill_(~mask, -math.inf)
    if bias is not None:  # it broadcasts over batches and heads only
        bias = bias.expand(-1, -1, queries, keys).contiguous()
    out = q.new_empty(batch, queries, heads, dv)

    context = ggml.ggml_init(GgmlArena(2**16, None, True))
    view = partial(ggml_view, context)
    inputs = view(q, "f32", d), view(k, cache_type, d), view(v, cache_type, dv)
    added = None if bias is None else view(bias, "f16", keys)
    result = ggml.ggml_flash_attn_ext(context, *inputs, added, scale, 0, softcap or 0)
    if sinks is not None:
        ggml.ggml_flash_attn_ext_add_sinks(result, view(sinks[None, None, None], "f32", heads))
    ggml.ggml_flash_attn_ext_set_prec(result, 10)  # GGML_PREC_F32, as llama.cpp asks
    result.contents.data = out.data_ptr()

    graph = ggml.ggml_new_graph_custom(context, 16, False)
    ggml.ggml_build_forward_expand(graph, result)
    plan = ggml.ggml_graph_plan(graph, 2 if keys >= GGML_SPLIT_KEYS else 1, None)
    work = torch.empty(plan.work_size, dtype=torch.uint8)
    plan.work_data = work.data_ptr()
    status = ggml.ggml_graph_compute(graph, plan)
    ggml.ggml_free(context)
    if status:
        raise RuntimeError(f"ggml_graph_compute returned {status}")
    return out.transpose(1, 2)


def _located() -> tuple[Path, str]:
    if not ggml_path().exists():
        raise ModuleNotFoundError(name="ggml")
    return ggml_path(), ggml_library().ggml_version().decode()


GGML = Library(
    "ggml",
    "ggml",
    install="conda install -c conda-forge llama.cpp, or set GGML_LIBRARY_DIR",
    environment=(("GGML_NO_BACKTRACE", "1"),),  # or a failed assertion starts a debugger, whose output hides it
    locate=_located,
)


def _its_dtypes(case: Case) -> str | None:
    """It aborts on any other, or reads it as this one."""
    if case.bias and case.bias_dtype != "fp16":
        return "takes a bias only in fp16"
    return "takes sinks only in fp32" if case.sinks_dtype not in (None, "fp32") else None


def _row(cache_type: str, kv_format: str | None, precision: str) -> None:
    kernel(
        partial(ggml_attend, cache_type=cache_type),
        name=f"ggml-{cache_type}",
        device="cpu",
        layout="bhsd",
        dtypes="fp32",
        kv_format=kv_format,
        precision=precision,
        mask_ranks=False,
        conflicts=(("mask", "bias"),),
        declines=first_of(_its_dtypes, whole_rows),
        about=About(GGML, f"ggml_flash_attn_ext, with K and V in {cache_type.upper()}"),
    )


# For the products with K, it converts Q to the cache's 16 bits, or to q8_0.
_row("f32", None, "fp32")
_row("f16", "fp16", "scores16")
_row("bf16", "bf16", "scores16")
_row("q8_0", "q8_0", "int8")
_row("q4_0", "q4_0", "int8")
