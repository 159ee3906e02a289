"""What the rows of the engines' own backends share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from attn_conformance.backends.adapters.engines import ON_THE_INTERPRETER, too_slow_to_interpret
from attn_conformance.backends.adapters.flashinfer_limits import GATE_MODULES, is_argument_check, module_variant
from attn_conformance.backends.adapters.served.steps import Room, interpreted
from attn_conformance.backends.adapters.translations import HALF, first_of, mla_shape
from attn_conformance.backends.base import About
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import Capabilities, Case
from attn_conformance.cases.variant_axes import size_class, triton_options

NEEDS_A_MODEL = "it needs more of a model than an attention layer"
LEAST_ROOM = Room(requests=256, tokens=2048, context=4096, pages=512)
_OF_LATENT_ROWS = frozenset(
    {"prefill", "batch", "ragged", "gqa", "dv", "causal", "br", "scale", "page", "shared", "table"}
)


@dataclass(eq=False, kw_only=True)
class EngineRow(Kernel):
    """A registry has dozens of backends, and each is imported only when its row is wanted."""

    narrow: Callable[[Capabilities], Capabilities]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._widest: Capabilities = vars(self).pop("capabilities")

    @cached_property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        try:
            return self.narrow(self._widest)
        except Exception:  # its library's check meets the same, and gives that as why the row is absent
            return self._widest


def only_latent(widest: Capabilities) -> Capabilities:
    return replace(widest, features=widest.features & _OF_LATENT_ROWS, latent=True, head_dims=(576, 512))


def row_name(prefix: str, backend: str) -> str:
    return prefix + backend.lower().replace("_", "-")


def _no_engine_schedules(case: Case) -> str | None:
    if min(case.q) == 0 or any(queries > keys for queries, keys in zip(case.q, case.kv, strict=True)):
        return "each request of an engine's step has queries, and each query has a key of its own"
    if case.table == "far":
        return "the engine is handed every page of the cache to write, and this one has too many"
    if case.table == "negative":
        return "no engine puts -1 in a block table"
    if case.shared and any(case.shared > keys - queries for queries, keys in zip(case.q, case.kv, strict=True)):
        return "an engine shares only the keys of earlier steps"
    return mla_shape(case) if case.latent else None


def _compiled_for(case: Case) -> Hashable:
    return triton_options(case), size_class(case.batch), max(case.q) == 1


def _flashinfer_modules(case: Case) -> Hashable:
    return module_variant(case), bool(case.sinks)


def _flashinfer_prefills(case: Case) -> str | None:
    """Its decoding would be compiled for any head dim, but no request gets that far."""
    return "FlashInfer prefills only head dims that 64 divides" if case.d % 64 else None


class _Kernels(NamedTuple):
    """What a registry does not say of a backend."""

    variant: Callable[[Case], Hashable] = _compiled_for
    gate_variants: int | None = None
    limits: tuple[Callable[[Case], str | None], ...] = ()


# By the first word of a row's name that is here.
_KERNELS = {
    "flashinfer": _Kernels(_flashinfer_modules, GATE_MODULES, (_flashinfer_prefills,)),
    "trtllm": _Kernels(gate_variants=24),
    "flex": _Kernels(gate_variants=24),
    "fa4": _Kernels(gate_variants=48),
    "triton": _Kernels(gate_variants=72),
}


def engine_row(
    about: About,
    *limits: Callable[[Case], str | None],
    name: str,
    hangs: Callable[[Case], bool] = lambda case: False,
    **options: Any,
) -> EngineRow:
    """A case that `hangs` has no variant, or its first call would get the half hour that compiling does."""
    lacks = ["views", "lookahead", *options.pop("lacks", ())]
    kernels = next((_KERNELS[word] for word in name.split("-") if word in _KERNELS), _Kernels())
    if interpreted():
        about = replace(about, caveat=ON_THE_INTERPRETER)
        options |= {"device": "cpu", "dtypes": "fp16"}
        lacks += ["fp8", "fp8-q"]  # the interpreter rounds wrongly to fp8, and here the engine does the rounding
        limits += (too_slow_to_interpret,)
    else:
        library = about.library and replace(about.library, gate_variants=kernels.gate_variants)
        about = replace(about, library=library)
        options |= {"dtypes": HALF, "variant": lambda case: None if hangs(case) else kernels.variant(case)}
    return EngineRow(
        name=name,
        layout="paged",
        about=about,
        lacks=lacks,
        declines=first_of(_no_engine_schedules, *kernels.limits, *limits),
        refuses=is_argument_check,  # any backend may call FlashInfer
        in_graph=lambda case: {"graph": {}},
        **options,
    )
