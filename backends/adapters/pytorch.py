"""PyTorch: public SDPA, forced and unforced, the aten ops that return LSE, and `varlen_attn`."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from attn_conformance.backends.adapters.translations import (
    HALF,
    TORCH_FLASH,
    aligned_bias,
    every_score,
    flash_window,
    saying,
)
from attn_conformance.backends.base import About, Library, Unsupported
from attn_conformance.backends.function import kernel
from attn_conformance.cases.case import Case, Window

TORCH = Library("torch", "torch")
VARLEN = Library("torch", "torch.nn.attention.varlen", install="needs torch 2.11")
# Before 2.5 there was no enable_gqa, and the math and CPU kernels could hold 16-bit inputs' scores in 16 bits.
_HAS_GQA = Version(torch.__version__).release >= (2, 5)
_UNFUSED_PRECISION = "fp32" if _HAS_GQA else "scores16"


def sdpa_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    align: str,
    attn_mask: Tensor | None,
    dropout_p: float | None,
) -> Callable[[], Tensor]:
    if causal and align == "br":
        from torch.nn.attention.bias import causal_lower_right

        attn_mask = causal_lower_right(q.shape[2], k.shape[2])
    gqa = {"enable_gqa": True} if q.shape[1] != k.shape[1] else {}
    return lambda: torch.nn.functional.scaled_dot_product_attention(
        q, k, v, attn_mask, dropout_p or 0.0, is_causal=causal and align == "tl", scale=scale, **gqa
    )


def sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    align: str,
    mask: Tensor | None,
    bias: Tensor | None,
    dropout_p: float | None,
    forced: str,
) -> Tensor:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(getattr(SDPBackend, forced)):
        return sdpa_call(q, k, v, scale, causal, align, bias if mask is None else mask, dropout_p)()


def chosen_kernel(attend: Callable[[], Tensor]) -> str:
    """The `SDPBackend` that a call would run. It follows the call to the first op that tells, and stops there."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Chosen(Exception):
        pass

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if found := re.search("(flash|efficient|cudnn|fused)_attention|bmm", str(op)):
                raise Chosen(found[0].upper() if found[1] else "MATH")
            made.append(op(*args, **kwargs or {}))
            return made[-1]

    made: list[Any] = []  # guard pages cannot free a tensor while an exception unwinds through C++
    try:
        with Watch():
            attend()
    except Chosen as chosen:
        return str(chosen)
    return "MATH"  # or no kernel at all, as when there are no keys


def unforced(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    align: str,
    mask: Tensor | None,
    bias: Tensor | None,
    dropout_p: float | None,
    judged: str,
) -> Tensor:
    attend = sdpa_call(q, k, v, scale, causal, align, bias if mask is None else mask, dropout_p)
    if (chosen := chosen_kernel(attend)) != judged:
        raise Unsupported(f"PyTorch gives this call to {chosen}")
    return attend()


def cpu_flash(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, bias: Tensor | None) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)


def cuda_flash(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: Window | None, dropout_p: float | None
) -> Any:
    left, right = flash_window(window)
    return torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        None,
        None,
        q.shape[1],
        k.shape[1],
        dropout_p or 0.0,
        causal,
        False,
        scale=scale,
        window_size_left=left,
        window_size_right=right,
    )[:2]


def cuda_efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    align: str,
    window: Window | None,
    bias: Tensor | None,
    dropout_p: float | None,
) -> Any:
    mask_type = {"tl": 1, "br": 2}[align] if causal else 0
    out, lse = torch.ops.aten._efficient_attention_forward(
        q,
        k,
        v,
        None if bias is None else aligned_bias(bias, q, k),
        None,
        None,
        None,
        None,
        dropout_p or 0.0,
        mask_type,
        True,
        scale=scale,
        window_size=None if window is None or window[0] is None else window[0] + 1,
    )[:2]
    return out, lse[..., : q.shape[1]]


def cuda_cudnn(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, bias: Tensor | None, dropout_p: float | None
) -> Any:
    if bias is not None:
        bias = bias.expand(-1, -1, q.shape[2], -1)
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention
    out, lse = attend(q, k, v, bias, True, dropout_p or 0.0, causal, scale=scale)[:2]
    if out is None:
        raise RuntimeError("the op returned no tensors")
    return out, lse.reshape(q.shape[:3])


def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> Any:
    import torch.nn.attention.varlen as module
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    # From 2.14 both passes give some shapes to cuDNN. No public switch stops that, and backward asks again.
    module._should_use_cudnn = lambda device_index: False  # type: ignore[assignment]
    left, right = flash_window(window)
    gqa: dict[str, Any] = {"enable_gqa": True} if q.shape[1] != k.shape[1] else {}
    return varlen_attn(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        return_aux=AuxRequest(lse=True),
        scale=scale,
        window_size=(left, 0 if causal else right),
        **gqa,
    )


@cache
def _varlen_parameters() -> set[str]:
    from torch.nn.attention.varlen import varlen_attn

    return set(inspect.signature(varlen_attn).parameters)


def _varlen_limits(case: Case) -> str | None:
    parameters = _varlen_parameters()
    if "window_size" not in parameters:
        return "needs torch 2.11 for scale and window_size"
    if "gqa" in case.features and "enable_gqa" not in parameters:
        return "takes no grouped KV heads in this release"
    return None


def _lower_right_mask(case: Case) -> int:
    """`causal_lower_right` becomes a whole mask where a kernel lacks the flag."""
    return 6 * case.q[0] * case.kv[0] if "br" in case.features else 0


def _torch_over(underneath: str) -> Library:
    return replace(TORCH, compiles_each_shape=underneath == "cuDNN")


def _public(name: str, unforced_name: str, device: str, forced: str, underneath: str = "", **options: Any) -> None:
    """A row forced to one kernel, and a row for the calls that PyTorch gives that kernel when left alone."""
    row = partial(
        kernel,
        device=device,
        layout="bhsd",
        backward=True,
        precision=_UNFUSED_PRECISION if device == "cpu" or forced == "MATH" else "fp32",
        gqa=_HAS_GQA,
        scratch_bytes=every_score if forced == "MATH" else _lower_right_mask,
        conflicts=(("mask", "bias"), ("causal", "mask"), ("causal", "bias")),  # one attn_mask, and not with is_causal
        refuses=saying("No available kernel", "No viable backend"),
        **options,
    )
    library = _torch_over(underneath)
    about = About(library, f"scaled_dot_product_attention under SDPBackend.{forced}", underneath)
    row(partial(sdpa, forced=forced), name=name, about=about)
    about = About(library, f"scaled_dot_product_attention, where it chooses {forced}", underneath)
    row(partial(unforced, judged=forced), name=f"torch-auto-{unforced_name}", about=about)


def _private(op: str, lse_layout: str = "[B, H, Sq]", underneath: str = "") -> About:
    return About(_torch_over(underneath), f"aten.{op}", underneath, private=True, lse_layout=lse_layout)


# Only the public function takes a mask of any rank.
_on_cuda = partial(kernel, device="cuda", backward=True, mask_ranks=False)

_public("torch-math", "cpu-math", "cpu", "MATH")
_public("torch-sdpa-cpu-flash", "cpu-flash", "cpu", "FLASH_ATTENTION")
_public("torch-sdpa-math", "math", "cuda", "MATH", graph=True)
_public("torch-sdpa-flash", "flash", "cuda", "FLASH_ATTENTION", TORCH_FLASH, dtypes=HALF, graph=True)
_public("torch-sdpa-efficient", "efficient", "cuda", "EFFICIENT_ATTENTION", graph=True)
_public("torch-sdpa-cudnn", "cudnn", "cuda", "CUDNN_ATTENTION", "cuDNN", dtypes=HALF)
kernel(
    cpu_flash,
    name="torch-cpu-flash",
    precision=_UNFUSED_PRECISION,
    gqa=_HAS_GQA,
    device="cpu",
    layout="bhsd",
    align="tl",
    backward=True,
    mask_ranks=False,
    lacks=["dv", "learned"],
    about=_private("_scaled_dot_product_flash_attention_for_cpu"),
)
_on_cuda(
    cuda_flash,
    name="torch-cuda-flash",
    dtypes=HALF,
    graph=True,
    lacks=["dv"],
    about=_private("_flash_attention_forward", underneath=TORCH_FLASH),
)
_on_cuda(
    cuda_efficient,
    name="torch-cuda-efficient",
    gqa=False,
    graph=True,
    conflicts=(("window", "noncausal"),),
    about=_private("_efficient_attention_forward", "[B, H, Sq], padded to 32"),
)
_on_cuda(
    cuda_cudnn,
    name="torch-cuda-cudnn",
    dtypes=HALF,
    layout="bhsd",
    align="tl",
    lacks=["learned"],
    conflicts=(("causal", "bias"),),
    refuses=saying("s_q = s_kv = 1 is not supported"),
    about=_private("_scaled_dot_product_cudnn_attention", "[B, H, Sq, 1]", "cuDNN"),
)
_on_cuda(
    varlen,
    name="torch-varlen",
    dtypes=HALF,
    layout="varlen",
    lacks=["dv"],
    declines=_varlen_limits,
    about=About(VARLEN, "varlen_attn", TORCH_FLASH, lse_layout="[H, T]"),
)
