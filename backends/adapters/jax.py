"""JAX's `dot_product_attention`, by each of its implementations."""

import inspect
import os
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from attn_conformance.backends.adapters.translations import HALF, every_score, saying
from attn_conformance.backends.base import About, Library, Unsupported
from attn_conformance.backends.function import kernel
from attn_conformance.cases.case import Case, Window


def _has_cuda() -> None:
    import jax

    jax.devices("cuda")


_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "attn-conformance", "jax")
_ENVIRONMENT = (
    ("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),  # or JAX takes most of the GPU's memory when it starts
    ("JAX_COMPILATION_CACHE_DIR", os.path.expanduser(_CACHE)),  # noqa: PTH111 - a user may have no home
    ("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0"),
)
ON_CPU = Library("jax", "jax", install="pip install jax", environment=_ENVIRONMENT, compiles_each_shape=True)
ON_CUDA = replace(ON_CPU, install="pip install 'jax[cuda13]'", check=_has_cuda)


class FromJax(torch.autograd.Function):
    """A JAX result as a tensor whose gradients come from JAX, which is not asked for them until they are wanted."""

    @staticmethod
    def forward(ctx: Any, out: Any, gradients: Any, *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return from_dlpack(out.block_until_ready()).clone()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        return None, None, *(from_dlpack(x.block_until_ready()).clone() for x in ctx.gradients(to_jax(dout)))


def to_jax(x: Tensor | None) -> Any:
    import jax

    return None if x is None else jax.numpy.from_dlpack(x.detach().contiguous())


@cache
def compiled(learned: bool, **options: Any) -> tuple[Any, Any]:
    """The forward pass, with the LSE if this release returns one, and the gradients."""
    import jax

    attend = partial(jax.nn.dot_product_attention, **options)

    def forward(*inputs: Any) -> Any:
        has_lse = "return_residual" in inspect.signature(attend).parameters
        return attend(*inputs, return_residual=True) if has_lse else (attend(*inputs), None)

    def gradients(q: Any, k: Any, v: Any, bias: Any, mask: Any, dout: Any) -> Any:
        if learned:
            return jax.vjp(partial(attend, mask=mask), q, k, v, bias)[1](dout)
        return jax.vjp(partial(attend, bias=bias, mask=mask), q, k, v)[1](dout)

    # Each shape is compiled for a few small calls, so the quickest way to machine code is the quickest run.
    quickly: dict[str, Any] = {"xla_backend_optimization_level": 0}
    if jax.__version_info__ <= (0, 10, 2):
        quickly["xla_cpu_use_fusion_emitters"] = False
    jit = partial(jax.jit, compiler_options=quickly if options["implementation"] == "xla" else None)
    return jit(forward), jit(gradients)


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
    options: dict[str, Any] = {"scale": scale, "is_causal": causal, "implementation": implementation}
    if window is not None:  # a side cannot be unbounded, only longer than any sequence
        left = q.shape[1] + k.shape[1] if window[0] is None else window[0]
        right = k.shape[1] if window[1] is None else window[1]
        options["local_window_size"] = (left, 0 if causal else right)
    if implementation == "cudnn":  # which broadcasts over batch and heads only
        bias, mask = (None if x is None else x.expand(-1, -1, q.shape[1], -1) for x in (bias, mask))
    learned = [bias] if bias is not None and bias.requires_grad else []
    forward, gradients = compiled(bool(learned), **options)
    inputs = [to_jax(x) for x in (q, k, v, bias, mask)]
    out, lse = forward(*inputs)
    out = FromJax.apply(out, partial(gradients, *inputs), q, k, v, *learned)
    return out, None if lse is None else from_dlpack(lse).mT


def _cudnn_limits(case: Case) -> str | None:
    if case.window and not case.causal and case.window[1] != 0:
        return "takes no window that ends past the diagonal"
    return None


def _cudnn_differentiates(case: Case) -> bool:
    """With a mask or a bias, the backward pass takes only even lengths."""
    return not ((case.mask or case.bias) and (case.q[0] % 2 or case.kv[0] % 2))


def _no_graphs(case: Case) -> dict[str, Any]:
    raise Unsupported("JAX launches on streams of its own, which torch cannot capture")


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
        lacks=["dv", "views"],
        mask_ranks=False,
        about=about,
        in_graph=_no_graphs,
        **options,
    )


_row(
    "xla",
    ON_CPU,
    "",
    device="cpu",
    backward=True,
    scratch_bytes=every_score,
    refuses=saying("is not supported by dot_general on CPU"),
)
_row(
    "cudnn",
    ON_CUDA,
    "cuDNN",
    device="cuda",
    dtypes=HALF,
    backward=_cudnn_differentiates,
    declines=_cudnn_limits,
    refuses=saying(
        "Unsupported sequence length|head dim must be|cuDNN doesn't support|Bias must have",
        "Sliding window attention is only supported",
    ),
)
