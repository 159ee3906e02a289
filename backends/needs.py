"""The GPUs that each built-in row runs on, and the cases that it takes on only some of those.

All of it is read from the libraries' source. Without it, a row would be blamed for each case that its library never
claimed on that GPU.
"""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from attn_conformance.backends.base import Backend
from attn_conformance.backends.hardware import Gpu
from attn_conformance.cases import Case


class Gpus(NamedTuple):
    words: str
    nvidia: Callable[[int], bool]  # of a compute capability, such as 90
    amd: bool = False

    def has(self, gpu: Gpu) -> bool:
        return self.amd if gpu.sm is None else self.nvidia(gpu.sm)


def _from(least: int, amd: bool = False) -> Gpus:
    return Gpus(f"sm{least} or later" + (", or an AMD GPU" if amd else ""), lambda sm: sm >= least, amd)


def _among(*generations: int) -> Gpus:
    return Gpus(" or ".join(f"sm{each}x" for each in generations), lambda sm: sm // 10 in generations)


class Need(NamedTuple):
    """Rows by their globs, and where they run. With `case`, only that kind of case needs these GPUs."""

    rows: str
    gpus: Gpus
    words: str = ""  # for the kind of case
    case: Callable[[Case], object] | None = None
    backward: bool = False  # and only its backward pass does


def _uses(*features: str) -> Callable[[Case], object]:
    return lambda case: case.features.intersection(features)


def _wide_with_dropout(case: Case) -> bool:
    return case.d > 192 and bool(case.dropout)


def _sinks_in_fp8(case: Case) -> bool:
    return bool(case.sinks and case.fp8)


def _three_tiles_of_heads(case: Case) -> bool:
    """XQA's source for Hopper asserts that a group fills one tile of 8 heads, or an even number of them."""
    return 16 < case.heads // case.kv_heads <= 24


def _past_blackwells_head_dims(case: Case) -> bool:
    return max(case.d, case.dv) > 128 and (case.d, case.dv) not in ((192, 128), (256, 256))


_ANY = Gpus("any GPU", lambda sm: True, amd=True)
_NOT_HOPPER = Gpus("another GPU than sm9x", lambda sm: sm // 10 != 9)
_MUCH_SHARED_MEMORY = Gpus("sm80, sm9x or sm10x", lambda sm: sm == 80 or sm // 10 in (9, 10), amd=True)
_TORCH_FLASH = "torch-sdpa-flash torch-auto-flash torch-cuda-flash torch-varlen"
_TRITON = "vllm-triton-* sglang-triton-* torch-flex"
_LAYERS = "vllm-backend-* sglang-backend-*"  # the engine says the rest when it starts

NEEDS = (
    Need(f"torch-*-math torch-*-efficient {_LAYERS} vllm-cuda-merge", _ANY),
    Need(_TORCH_FLASH, _from(80, amd=True)),
    Need("*-cudnn cudnn-*", _from(80)),
    Need("cudnn-fp8", _among(9, 10)),
    Need(_TRITON, _from(75, amd=True)),
    Need("flash-attn-2*", _from(80, amd=True)),
    Need("flash-attn-3*", _among(8, 9)),
    Need("flash-attn-4*", _among(8, 9, 10, 11, 12)),
    Need("flashinfer-*", _from(75)),
    Need("flashinfer-mla", _from(80)),
    Need("flashinfer-*-fa3", _among(9)),
    Need("flashinfer-xqa", _among(9, 10, 12)),
    Need("xformers-cutlass*", Gpus("sm50 to sm90", lambda sm: 50 <= sm <= 90)),
    Need("xformers-flash* sage-*", _from(80)),
    Need("xformers-splitk* xformers-merge-attentions", _from(80, amd=True)),
    Need("ort-*-cuda-flash", _from(80)),
    Need("ort-*-cuda-efficient", _from(53)),
    Need("vllm-fa3-* vllm-flashmla", _among(9)),
    Need("vllm-flashmla-sparse", _among(9, 10)),
    Need("sglang-backend-fa4-mla", _among(10, 11)),  # SGLang starts with it anywhere
    # Kinds of case.
    Need(
        f"torch-*-efficient flashinfer-* xformers-* vllm-cuda-merge {_TRITON} {_LAYERS}",
        _from(80, amd=True),
        "bf16",
        lambda case: case.dtype == "bf16",
    ),
    # AMD's fp8 is another format on most of its GPUs.
    Need("vllm-triton-*", _from(89), "fp8", _uses("fp8")),
    Need("vllm-backend-*", _from(50), "fp8", _uses("fp8")),
    Need("vllm-backend-flashinfer", _NOT_HOPPER, "sinks with an fp8 cache", _sinks_in_fp8),  # they do not compile
    Need("flashinfer-xqa", _NOT_HOPPER, "a group of 17 to 24 heads", _three_tiles_of_heads),
    Need("flash-attn-3*", _among(9), "fp8", _uses("fp8")),
    Need("flash-attn-3*", _among(9), "a V with a head dim of its own", _uses("dv")),
    Need("flash-attn-4*", _among(9, 10, 11, 12), "a score_mod", _uses("score_mod")),
    Need("flash-attn-4*", _among(8, 9, 12), "this head dim", _past_blackwells_head_dims),
    Need("vllm-flashmla-sparse", _among(9), "fewer than 64 heads", lambda case: case.heads < 64),
    # Backward passes.
    Need("flash-attn-4*", _among(9, 10, 11, 12), backward=True),
    Need("flash-attn-4*", _among(9, 10, 11), case=_uses("sinks", "mask_mod", "score_mod"), backward=True),
    Need(f"flash-attn-2* {_TORCH_FLASH}", _MUCH_SHARED_MEMORY, case=_wide_with_dropout, backward=True),
)


@cache
def _of_row(name: str) -> tuple[Need, ...]:
    return tuple(need for need in NEEDS if any(fnmatchcase(name, glob) for glob in need.rows.split()))


def _unmet(backend: Backend, gpu: Gpu | None) -> Iterator[Need]:
    """A user's kernel may have any name, and says for itself what it needs."""
    if gpu and backend.about.library:
        yield from (need for need in _of_row(backend.name) if not need.gpus.has(gpu))


def why_absent(backend: Backend, gpu: Gpu | None) -> str | None:
    for need in _unmet(backend, gpu):
        if gpu and not need.case and not need.backward:
            return f"needs {need.gpus.words}, and this GPU is {gpu.arch}"
    return None


def why_not(backend: Backend, gpu: Gpu | None, case: Case) -> str | None:
    for need in _unmet(backend, gpu):
        if need.case and not need.backward and need.case(case):
            return f"takes {need.words} only on {need.gpus.words}"
    return None


def allows_backward(backend: Backend, gpu: Gpu | None, case: Case) -> bool:
    return not any(need.backward and (not need.case or need.case(case)) for need in _unmet(backend, gpu))
