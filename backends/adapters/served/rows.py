"""What the rows of the engines' own backends share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from attn_conformance.backends.adapters.engines import ON_THE_INTERPRETER, too_slow_to_interpret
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


def engine_row(about: About, *limits: Callable[[Case], str | None], **options: Any) -> EngineRow:
    lacks = ["views", "lookahead", *options.pop("lacks", ())]
    if interpreted():
        about = replace(about, caveat=ON_THE_INTERPRETER)
        options |= {"device": "cpu", "dtypes": "fp16"}
        lacks += ["fp8", "fp8-q"]  # the interpreter rounds wrongly to fp8, and here the engine does the rounding
        limits += (too_slow_to_interpret,)
    else:
        options |= {"dtypes": HALF, "variant": _compiled_for}
    return EngineRow(
        layout="paged",
        about=about,
        lacks=lacks,
        declines=first_of(_no_engine_schedules, *limits),
        in_graph=lambda case: {"graph": {}},
        **options,
    )
