"""JAX's `dot_product_attention`, by each of its implementations."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import kernel
from attn_conformance.backends.shared import HALF, saying
from attn_conformance.cases.case import Case, Window


def _has_cuda() -> None:
    import jax

    jax.devices("cuda")


# Left alone, JAX takes most of the GPU's memory when it starts.
_ENVIRONMENT = (("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),)
ON_CPU = Library("jax", "jax", install="pip install jax", environment=_ENVIRONMENT)
ON_CUDA = Library("jax", "jax", install="pip install 'jax[cuda13]'", check=_has_cuda, environment=_ENVIRONMENT)


class FromJax(torch.autograd.Function):
    """A JAX result as a tensor whose gradients come from JAX's own pullback."""

    @staticmethod
    def forward(ctx: Any, out: Any, pullback: Any, *inputs: Tensor) -> Tensor:
        ctx.pullback = pullback
        return from_dlpack(out.block_until_ready()).clone()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        return None, None, *(from_dlpack(x.block_until_ready()).clone() for x in ctx.pullback(to_jax(dout)))


def to_jax(x: Tensor | None) -> Any:
    import jax

    return None if x is None else jax.numpy.from_dlpack(x.detach().contiguous())


def dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    mask: Tensor | None,
    bias: Tensor | None,
    implementation: str,
) -> Any:
    import jax

    options: dict[str, Any] = {"scale": scale, "is_causal": causal, "implementation": implementation}
    if window is not None:  # a side cannot be unbounded, only longer than any sequence
        left = q.shape[1] + k.shape[1] if window[0] is None else window[0]
        options["local_window_size"] = left, 0 if causal else k.shape[1] if window[1] is None else window[1]
    if "return_residual" in inspect.signature(jax.nn.dot_product_attention).parameters:
        options["return_residual"] = True
    compiled = jax.jit(jax.nn.dot_product_attention, static_argnames=tuple(options))

    def attend(*qkv: Any) -> Any:
        answer = compiled(*qkv, to_jax(bias), to_jax(mask), **options)
        return answer if isinstance(answer, tuple) else (answer, None)

    out, pullback, lse = jax.vjp(attend, to_jax(q), to_jax(k), to_jax(v), has_aux=True)
    return FromJax.apply(out, pullback, q, k, v), None if lse is None else from_dlpack(lse).mT


def _cudnn_limits(case: Case) -> str | None:
    return (
        "takes no window that ends past the diagonal"
        if case.window and not case.causal and case.window[1] != 0
        else None
    )


def _row(name: str, library: Library, underneath: str, **options: Any) -> None:
    about = About(
        library,
        f"jax.nn.dot_product_attention(implementation='{name}')",
        underneath,
        lse_layout="[B, Sq, H]",
        lse_dtype="the input's",
    )
    kernel(
        partial(dot_product_attention, implementation=name),
        name=f"jax-{name}",
        align="tl",
        backward=True,
        lacks=["dv", "views"],
        about=about,
        **options,
    )


_row("xla", ON_CPU, "", device="cpu", refuses=saying("is not supported by dot_general on CPU"))
_row(
    "cudnn",
    ON_CUDA,
    "cuDNN",
    device="cuda",
    dtypes=HALF,
    declines=_cudnn_limits,
    refuses=saying(
        "Unsupported sequence length|head dim must be|cuDNN doesn't support|Bias must have",
        "Sliding window attention is only supported",
    ),
)
