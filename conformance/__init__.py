"""A correctness conformance suite for attention kernels."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attn_conformance.backends import Backend, Extension, KVFormat, Unsupported, kernel
    from attn_conformance.candidates.checks import assert_kernel, check_kernel
    from attn_conformance.candidates.result import KernelCause, KernelResult
    from attn_conformance.cases import Capabilities, Case
    from attn_conformance.direct.checks import assert_attention, check_attention
    from attn_conformance.direct.watching import watch
    from attn_conformance.oracle import merge_states, reference_attention

__version__ = "0.1.0"
__all__ = [
    "Backend",
    "Capabilities",
    "Case",
    "Extension",
    "KVFormat",
    "KernelCause",
    "KernelResult",
    "Unsupported",
    "assert_attention",
    "assert_kernel",
    "check_attention",
    "check_kernel",
    "kernel",
    "merge_states",
    "reference_attention",
    "watch",
]

# The module of each name that is not in `backends`.
_HOMES = {
    "Capabilities": "cases",
    "Case": "cases",
    "merge_states": "oracle",
    "reference_attention": "oracle",
    "assert_attention": "direct.checks",
    "check_attention": "direct.checks",
    "watch": "direct.watching",
    "assert_kernel": "candidates.checks",
    "check_kernel": "candidates.checks",
    "KernelCause": "candidates.result",
    "KernelResult": "candidates.result",
}


def __getattr__(name: str) -> object:
    # Lazy, because pytest imports this package in every project that has it installed.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES.get(name, "backends")
    return getattr(import_module(f"{__name__}.{home}"), name)
