"""A row for each backend in SGLang's registry, and for its own choice among them."""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch

from attn_conformance.backends.adapters.served.rows import (
    LEAST_ROOM,
    NEEDS_A_MODEL,
    EngineRow,
    engine_row,
    only_latent,
    row_name,
)
from attn_conformance.backends.adapters.served.sglang_layer import (
    SglangModel,
    server_arguments,
    sglang_engine,
    start_sglang,
    through_sglang,
)
from attn_conformance.backends.adapters.served.steps import interpreted, starting
from attn_conformance.backends.adapters.sglang import sglang_module
from attn_conformance.backends.base import About, Unsupported
from attn_conformance.backends.hardware import Absent
from attn_conformance.cases import Capabilities, Case

PREFIX = "sglang-backend-"
# The registry does not say which of its backends read an indexer or a cache that only one model has.
_OF_ONE_MODEL = ("dsa", "dsv4", "qsa", "ernie55", "llada2", "minicpm", "unlimited_ocr")
# These can be named anywhere, though their kernels are built only for one kind of device.
_DEVICES = {"aiter": "hip", "wave": "hip", "ascend": "npu", "mlu": "mlu", "intel_xpu": "xpu", "intel_amx": "cpu"}
_MOST_ONE_BY_ONE = 64  # requests
_PAGES = (16, 32, 64, 128, 256)
_USUAL = SglangModel(None, False, heads=32, kv_heads=8, d=128, dtype=torch.float16, page=None, room=LEAST_ROOM)
_USUAL_LATENT = _USUAL._replace(latent=True, heads=16, kv_heads=1, d=576)


def _usual_model(name: str | None, latent: bool) -> SglangModel:
    return (_USUAL_LATENT if latent else _USUAL)._replace(backend=name)


def _device() -> torch.device:
    return torch.empty(0, device="cuda" if torch.cuda.is_available() and not interpreted() else "cpu").device


class _Settled(NamedTuple):
    backend: str = ""
    page: int = 0


@cache
def _settled(model: SglangModel) -> _Settled:
    """What SGLang settles on when it checks its arguments. Empty if it objects to them."""
    from sglang.srt.runtime_context import attention_backends, get_schedule

    sglang_engine.cache_clear()  # which was started with the arguments that these replace
    try:
        with starting("SGLang"):
            server_arguments(model, _device())
    except Unsupported:
        return _Settled()
    return _Settled(" and ".join(dict.fromkeys(attention_backends())), get_schedule().page_size)


def _why_never(name: str | None) -> str | None:
    if name and name.startswith(_OF_ONE_MODEL):
        return NEEDS_A_MODEL
    here = "hip" if torch.version.hip else _device().type
    return "it is for another kind of device" if _DEVICES.get(name or "", here) != here else None


def _check(name: str | None, latent: bool) -> None:
    if reason := _why_never(name):
        raise Absent(reason)
    if _device().type == "cpu" and not interpreted() and name not in ("torch_native", "intel_amx"):
        raise Absent("needs a GPU, and torch finds none")
    try:
        engine = sglang_engine(_usual_model(name, latent), _device())
    except Unsupported as error:
        raise Absent(str(error)) from None
    if interpreted() and "TritonAttnBackend" not in (each.__name__ for each in type(engine.backend).__mro__):
        raise Absent("Triton's interpreter runs only the triton backend, and those that derive from it")


def _only_pages(model: SglangModel) -> tuple[int, ...]:
    """The page sizes that SGLang leaves as they are, if it changes some. Its own choice gets its own pages alone."""
    usual = _settled(model).page
    if not usual or (model.backend and usual == 1):
        return ()
    asked = _PAGES if model.backend else ()
    return usual, *(page for page in asked if page != usual and _settled(model._replace(page=page)).page == page)


def _narrowed(name: str | None, latent: bool, widest: Capabilities) -> Capabilities:
    model = _usual_model(name, latent)
    domain = only_latent(widest).without("prefill") if latent else widest.without("dv")
    if _why_never(name):
        return domain
    if pages := _only_pages(model):
        domain = replace(domain, page_sizes=pages)
    takes_sinks = not latent and _settled(model._replace(sinks=True)).backend
    return domain if takes_sinks else domain.without("sinks")


def _declines(name: str | None, case: Case) -> str | None:
    if name == "flex_attention" and case.batch > _MOST_ONE_BY_ONE:
        return "it makes a block mask and a call for each request, so this batch would take minutes"
    if case.window and case.window[0] == 0:
        return "reads a window size of 0 as no window"
    return "reads a scale of 0 as the default" if case.scale == 0 else None


def _scratch_bytes(name: str | None, case: Case) -> int:
    """Two backends prefill with a query for every key, however few are new."""
    pads_queries = name in ("torch_native", "flex_attention")
    return 24 * case.heads * max(case.kv) ** 2 if pads_queries and max(case.q) > 1 else 0


def _choices(latent: bool) -> str:
    model = _usual_model(None, latent)
    usual, page = _settled(model)
    said = f"SGLang chose {usual}, with pages of {page}"
    with_sinks = "" if latent else _settled(model._replace(sinks=True)).backend
    if with_sinks not in ("", usual):
        said += f"; {with_sinks} with sinks"
    return said


def _row(name: str | None, latent: bool) -> EngineRow:
    library = sglang_module("srt.layers.attention.attention_registry", check=partial(_check, name, latent))
    if name:
        about = About(library, f"an attention layer with --attention-backend {name}")
    else:
        about = About(library, "an attention layer, on the backend that SGLang chooses", partial(_choices, latent))
    suffix = "-mla" if latent and "mla" not in (name or "") else ""
    return engine_row(
        about,
        partial(_declines, name),
        function=partial(through_sglang, backend=name),
        name=row_name(PREFIX, name or "auto") + suffix,
        narrow=partial(_narrowed, name, latent),
        always_causal=True,
        scratch_bytes=partial(_scratch_bytes, name),
    )


CHOICES = (_row(None, latent=False), _row(None, latent=True))


def registered() -> list[EngineRow]:
    """Imports SGLang and its plug-ins. One name stands for a backend of MLA too, so most have two rows."""
    start_sglang()
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    plain = [_row(name, latent=False) for name in ATTENTION_BACKENDS if "mla" not in name]
    return plain + [_row(name, latent=True) for name in ATTENTION_BACKENDS]
