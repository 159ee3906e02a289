"""A row for each backend in vLLM's registry, and for its own choice among them."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from attn_conformance.backends.adapters.served.rows import (
    LEAST_ROOM,
    NEEDS_A_MODEL,
    EngineRow,
    engine_row,
    only_latent,
    row_name,
)
from attn_conformance.backends.adapters.served.steps import interpreted
from attn_conformance.backends.adapters.served.vllm_layer import (
    VllmLayer,
    start_vllm,
    through_vllm,
    vllm_config,
    vllm_engine,
)
from attn_conformance.backends.adapters.vllm_triton import HIDDEN_GPUS, vllm_module
from attn_conformance.backends.base import About, Unsupported
from attn_conformance.backends.hardware import Absent
from attn_conformance.cases import Capabilities, Case

PREFIX = "vllm-backend-"
# The selector lets these be named anywhere, though their kernels are built only for one platform.
_PLATFORMS = {"ROCM": "is_rocm", "XPU": "is_xpu", "CPU": "is_cpu", "AMX": "is_cpu"}
_USUAL = VllmLayer(None, False, heads=32, kv_heads=8, d=128, dv=128, dtype=torch.float16, page=16, room=LEAST_ROOM)
_USUAL_LATENT = _USUAL._replace(latent=True, heads=16, kv_heads=1, d=576, dv=512, page=64)


def _backend_class(name: str) -> Any:
    start_vllm()
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    return AttentionBackendEnum[name].get_class()


@cache
def _config(latent: bool) -> Any:
    """Some backends read the model's config when they are asked what they support."""
    return vllm_config(_USUAL_LATENT if latent else _USUAL)


@cache
def _chosen(name: str | None, heads: int | None, **asked: Any) -> Any:
    """The class that vLLM's selector gives, or its reason for giving none."""
    platform = start_vllm()
    from vllm.config import set_current_vllm_config
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

    selected = name and AttentionBackendEnum[name]
    try:
        with set_current_vllm_config(_config(asked["use_mla"])):
            path = platform.get_attn_backend_cls(selected, AttentionSelectorConfig(**asked), num_heads=heads)
    except ValueError as error:
        return f"vLLM says: {str(error).partition('Reason: ')[2] or 'no backend takes this layer'}"
    return resolve_obj_by_qualname(path)


def _choice_for(layer: VllmLayer) -> Any:
    return _chosen(
        layer.backend,
        layer.heads if layer.latent else None,
        head_size=layer.d,
        dtype=layer.dtype,
        kv_cache_dtype="fp8" if layer.fp8_scales else "auto",
        block_size=layer.page,
        use_mla=layer.latent,
        has_sink=bool(layer.sinks),
        has_sliding_window=bool(layer.window),
        use_non_causal=not layer.causal,
    )


@cache
def _usual_layer(name: str | None, latent: bool) -> VllmLayer:
    """A plain layer that the backend takes, with the pages that it prefers and a head dim that it has."""
    if name and _backend_class(name).is_mla():
        latent = True
    layer = (_USUAL_LATENT if latent else _USUAL)._replace(backend=name)
    chosen = _backend_class(name) if name else _choice_for(layer._replace(page=None))  # type: ignore[arg-type]
    if isinstance(chosen, str):
        raise Absent(chosen)
    if not chosen.supports_head_size(layer.d):
        width = next(iter(chosen.get_supported_head_sizes()), layer.d)
        layer = layer._replace(d=width, dv=width)
    if not (interpreted() or chosen.supports_dtype(layer.dtype)):
        layer = layer._replace(dtype=torch.bfloat16)
    return layer._replace(page=chosen.get_preferred_block_size(16))


def _serves_one_model(name: str) -> bool:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if AttentionBackendEnum[name].get_path().startswith("vllm.models."):
        return True
    return bool(_backend_class(name).is_sparse() or _backend_class(name).is_ssm())


@cache
def _why_not_start(layer: VllmLayer) -> str | None:
    if isinstance(reason := _choice_for(layer), str):
        return reason
    try:
        vllm_engine(layer, torch.empty(0, device=start_vllm().device_type).device)
    except Unsupported as error:
        return str(error)
    return None


def _check(name: str | None, latent: bool) -> None:
    platform = start_vllm()
    if not platform.device_type:
        raise Absent("vLLM finds no device that it is built for")
    is_its_platform = _PLATFORMS.get((name or "").partition("_")[0])
    if is_its_platform and not getattr(platform, is_its_platform)():
        raise Absent("it is for another kind of device")
    if name and _serves_one_model(name):
        raise Absent(NEEDS_A_MODEL)
    if interpreted() and not (name and issubclass(_backend_class(name), _backend_class("TRITON_ATTN"))):
        raise Absent("Triton's interpreter runs only TRITON_ATTN, and the backends that derive from it")
    if reason := _why_not_start(_usual_layer(name, latent)):
        raise Absent(reason)


def _narrowed(name: str | None, latent: bool, widest: Capabilities) -> Capabilities:
    layer = _usual_layer(name, latent)
    domain = only_latent(widest) if layer.latent else widest
    if layer.d not in (_USUAL.d, _USUAL_LATENT.d):
        domain = replace(domain, head_dims=tuple(_choice_for(layer).get_supported_head_sizes()))
    if layer.page != 16:
        domain = replace(domain, page_sizes=(layer.page,))
    others = {
        "sinks": layer._replace(sinks=(0.0,)),
        "window": layer._replace(window=1),
        "noncausal": layer._replace(causal=False),
        "fp8": layer._replace(fp8_scales=(None, 1.0, 1.0)),
    }
    domain = domain.without(*(feature for feature, other in others.items() if isinstance(_choice_for(other), str)))
    if "fp8" not in domain.features:
        domain = domain.without("fp8-q")
    if not layer.latent and not _choice_for(layer).supports_head_size_v(192, 128):
        domain = domain.without("dv")
    return domain


def _declines(name: str | None, latent: bool, case: Case) -> str | None:
    page = case.page or _usual_layer(name, latent).page
    layer = _USUAL._replace(
        backend=name,
        latent=_usual_layer(name, latent).latent,
        heads=case.heads,
        d=case.d,
        dtype=torch.bfloat16 if case.dtype == "bf16" or "fp8-q" in case.features else torch.float16,
        page=page,
        causal=case.causal,
        window=1 if case.window else None,
        sinks=(0.0,) if case.sinks else None,
        fp8_scales=(None, 1.0, 1.0) if case.fp8 else None,
    )
    chosen = _choice_for(layer)
    if isinstance(chosen, str):
        return chosen
    if not (layer.latent or chosen.supports_head_size_v(case.d, case.dv)):
        return "takes no V with this head dim"
    if not layer.latent and (case.d, case.dv) == (576, 512):
        return "a layer of this shape is MLA"
    if (case.chunk or 0) % page:
        return "takes chunks of whole pages"
    if case.fp8:  # only the layer knows whether it rounds Q too
        scales = (1.0 if "fp8-q" in case.features else None, 1.0, 1.0)
        return _why_not_start(_usual_layer(name, latent)._replace(dtype=layer.dtype, fp8_scales=scales))
    return None


def _choices(latent: bool) -> str:
    """What vLLM chooses for a plain layer, and where it chooses otherwise."""
    layer = _usual_layer(None, latent)
    usual = _choice_for(layer)
    others = {
        "sinks": layer._replace(sinks=(0.0,)),
        "a window": layer._replace(window=1),
        "an fp8 cache": layer._replace(fp8_scales=(None, 1.0, 1.0)),
        "no causal mask": layer._replace(causal=False),
        "a head dim of 512": layer._replace(d=512),
    }
    said = [f"vLLM chose {usual.get_name()}"]
    for words, other in () if latent else others.items():
        chosen = _choice_for(other)
        if chosen is not usual and not isinstance(chosen, str):
            said.append(f"{chosen.get_name()} with {words}")
    return "; ".join(said)


def _row(name: str | None, latent: bool = False) -> EngineRow:
    library = vllm_module(
        "v1.attention.backends.registry", check=partial(_check, name, latent), environment=HIDDEN_GPUS
    )
    if name:
        about = About(library, f"an attention layer with --attention-backend {name}")
    else:
        about = About(library, "an attention layer, on the backend that vLLM chooses", partial(_choices, latent))
    return engine_row(
        about,
        partial(_declines, name, latent),
        function=partial(through_vllm, backend=name),
        name=row_name(PREFIX, name or ("auto-mla" if latent else "auto")),
        narrow=partial(_narrowed, name, latent),
        hangs=lambda case: name in (None, "FLASH_ATTN") and case.kv_heads * case.d < 32,  # vllm-narrow-cache-write
        conflicts=(
            # No model's code puts these together.
            *(("chunk", other) for other in ("window", "softcap", "sinks", "noncausal", "dv")),
            *(("noncausal", other) for other in ("window", "alibi")),
            ("alibi", "sinks"),
        ),
    )


CHOICES = (_row(None), _row(None, latent=True))


def registered() -> list[EngineRow]:
    """Imports vLLM and its plug-ins. A name that has no class is a place for one, or is for vision encoders."""
    start_vllm()
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    return [_row(each.name) for each in AttentionBackendEnum if each.value or each.is_overridden()]
