"""What the serving engines' adapters share. Their Triton kernels also run on the CPU, under Triton's interpreter."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.adapters.served.steps import interpreted
from attn_conformance.backends.adapters.translations import HALF, first_of
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import kernel
from attn_conformance.cases.case import Case, Window
from attn_conformance.cases.variant_axes import size_class, triton_options

INTERPRETED = interpreted()
ON_THE_INTERPRETER = "it runs under Triton's interpreter, which shows the kernel's logic and not its compiled code"
_MOST_SCORES = 2**17
_MOST_ROWS = 2**9
_TILE = 16


def multiprocessors(x: Tensor) -> int:
    """The engines choose their splits by this. The interpreter gets an H100's, so that it splits as one would."""
    return torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 132


def engine_table(block_table: Tensor, page: int) -> Tensor:
    """vLLM widens its table with page 0 to a multiple of 128 keys, and its kernels read that far."""
    return torch.nn.functional.pad(block_table, (0, -block_table.shape[1] % (128 // math.gcd(128, page))))


def padded_with_pages(case: Case) -> str | None:
    return "reads past a request's last page, where its engine never puts -1" if case.table == "negative" else None


def latent_cache(k: Tensor, v: Tensor) -> Tensor:
    """The one cache of MLA: V, and then the columns that only K has."""
    return torch.cat([v, k[..., v.shape[-1] :]], -1)


def causal_and_left(causal: bool, window: Window | None) -> tuple[bool, int]:
    """For kernels with one window size, which also bounds the right side unless they are causal. -1 is no window."""
    left, right = window or (None, None)
    return causal or right == 0, -1 if left is None else left


def one_window_size(case: Case) -> str | None:
    left, right = case.window or (None, None)
    return None if case.causal or right in (0, left) else "takes only causal or symmetric windows"


def too_slow_to_interpret(case: Case) -> str | None:
    """Or the runner would report the interpreter's pace as a hang."""
    group = case.heads // case.kv_heads
    scores = 0
    for queries, keys in zip(case.q, case.kv, strict=True):
        scores += case.kv_heads * max(queries * group, _TILE) * max(keys, _TILE)  # a short side still costs a tile
    too_large = scores > _MOST_SCORES or sum(case.q) * case.heads > _MOST_ROWS
    return "too large for Triton's interpreter" if too_large else None


def _specialised_on(case: Case) -> Hashable:
    """Lengths reach these kernels in tensors. The batch and the width of the block table are integer arguments."""
    page = case.page or 16
    pages = -(-max(case.kv) // page)
    width = pages + -pages % (128 // math.gcd(128, page))
    return triton_options(case), size_class(case.batch), size_class(width)


def triton_row(
    function: Any,
    name: str,
    library: Library,
    entry_point: str,
    lse_layout: str,
    *limits: Callable[[Case], str | None],
    **options: Any,
) -> None:
    if INTERPRETED:
        about = About(library, entry_point, "Triton's interpreter", lse_layout=lse_layout, caveat=ON_THE_INTERPRETER)
        # The interpreter multiplies bf16 as if it were integers, and rounds 1/33 to 1/64 in fp8.
        lacks = [*options.get("lacks", ()), "fp8-q", "fp8-out"]
        options |= {"device": "cpu", "dtypes": "fp16", "graph": False, "lacks": lacks}
        limits += (too_slow_to_interpret,)
    else:
        about = About(library, entry_point, "Triton", lse_layout=lse_layout)
        options = {"device": "cuda", "dtypes": HALF, "variant": _specialised_on} | options
    kernel(function, name=name, about=about, declines=first_of(*limits), **options)
