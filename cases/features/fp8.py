"""Tensors stored in fp8, each with a scale that dequantises it. A problem holds their values as stored."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.recipes import Assignment, Recipe
from attn_conformance.cases.syntax import SWITCH, SWITCH_WORDS, Syntax
from attn_conformance.cases.user_input import InputError, one_of

if TYPE_CHECKING:
    from torch import Tensor

_STORED = {"kv": ("k", "v"), "qkv": ("q", "k", "v"), "qkvo": ("q", "k", "v", "out")}
# Far enough apart that one in another's place shows, and as small as lets e4m3 hold the noise, as in an engine.
_SCALES = {"k": 0.011, "v": 0.037, "q": 0.023, "out": 0.013}
_POWERS_OF_TWO = {"k": 0.5, "v": 4.0}  # of `fp8=1`


def stored(case: Fields) -> tuple[str, ...]:
    """The tensors that are in fp8."""
    if not case.fp8:
        return ()
    return _STORED["kv" if case.fp8 is True else case.fp8]


def as_fp8(x: Tensor, *, e5m2: bool) -> Tensor:
    import torch

    return x.to(torch.float8_e5m2 if e5m2 else torch.float8_e4m3fn)


def quantised(x: Tensor, scale: Any, *, e5m2: bool) -> Tensor:
    """Still in float32. A product with the reciprocal has the same bits on every device, and a quotient has not."""
    reciprocal = 1 / scale if isinstance(scale, float) else (1 / scale.cpu()).to(x)[:, None]
    return as_fp8(x * reciprocal, e5m2=e5m2).float()


def quantised_queries(q: Tensor, scales: Tensor, *, e5m2: bool) -> Tensor:
    return quantised(q, scales.repeat_interleave(q.shape[1] // len(scales)), e5m2=e5m2)


def head_scales(device: Any, *, least: float, heads: int, stride: int) -> Tensor:
    import torch

    return torch.tensor([least * (1 + 0.7 * (head * stride % 5)) for head in range(heads)], device=device)


def unit_scale(scale: Any) -> Any:
    return scale * 0 + 1


def _scales(case: Fields) -> dict[str, float]:
    scales = _POWERS_OF_TWO if case.fp8 is True else _SCALES
    if case.latent:  # V is part of K
        scales = scales | {"v": scales["k"]}
    return {name: scales[name] for name in stored(case)}


def _inputs(case: Fields) -> dict[str, float]:
    return {name: scale for name, scale in _scales(case).items() if name != "out"}


def _tensors(case: Fields) -> Recipe:
    for name, scale in _inputs(case).items():
        if not case.head_scales:
            yield Assignment(name, quantised, name, scale=scale, e5m2=case.e5m2)
            continue
        stride = {"q": 1, "k": 2, "v": 2 if case.latent else 3}[name]
        yield Assignment(f"{name}_scale", head_scales, "device", least=scale, heads=case.kv_heads, stride=stride)
        yield Assignment(name, quantised_queries if name == "q" else quantised, name, f"{name}_scale", e5m2=case.e5m2)


def _read(text: str) -> bool | str:
    word = one_of("fp8", text, (*SWITCH_WORDS, *_STORED))
    return word if word in _STORED else SWITCH.read(word)


def _check(case: Fields) -> None:
    if case.dtype == "fp32" or case.shapes_logits:
        raise InputError("fp8 needs a 16-bit dtype and ordinary logits")


def _needs(case: Fields) -> Iterator[str]:
    return (word for name, word in (("k", "fp8"), ("q", "fp8-q"), ("out", "fp8-out")) if name in stored(case))


def _draw(draw: Draw) -> bool | str | None:
    if not draw.now_and_then("fp8", 40):
        return None
    kinds: list[bool | str] = [True, "kv"]
    if draw.allows("fp8-q"):
        kinds += ["qkv", "qkv", "qkv"]
    if draw.allows("fp8-out"):
        kinds.append("qkvo")
    return draw.pick(*kinds)


FEATURE = Feature(
    "fp8",
    Syntax(_read),
    check=_check,
    draw=_draw,
    words={"fp8": "fp8 KV", "fp8-q": "fp8 Q", "fp8-out": "fp8 output"},
    needs=_needs,
    keywords=tuple(f"{name}_scale" for name in _SCALES),
    unlocks={"q_scale": "fp8-q", "out_scale": "fp8-out"},
    companions={"q_scale": ("k_scale",), "out_scale": ("k_scale",)},
    off_defaults={"q_scale": (1,), "out_scale": (1,)},
    arguments=lambda case: tuple(map(_scales(case).get, _SCALES)),
    tensors=_tensors,
    axes={"q_scale": "g", "k_scale": "g", "v_scale": "g"},
    storage=lambda case: (Assignment(f"{x}_in", as_fp8, f"{x}_in", e5m2=case.e5m2) for x in _inputs(case)),
    neutral=unit_scale,
    forward_only=True,
    diagnoses=("fp8-scale-ignored", "fp8-scales-swapped", "fp8-scale-inverted", "fp8-first-head"),
)

# The fp8 tensors are in e5m2, which has more range and one bit less than e4m3.
E5M2 = Feature(
    "e5m2",
    SWITCH,
    only_with="fp8",
    draw=lambda draw: draw.now_and_then("e5m2", 30),
    words={"e5m2": "e5m2"},
    option="e5m2",
)


def _check_head_scales(case: Fields) -> None:
    if "broadcast" in case.views:
        raise InputError("head_scales makes the heads differ, so it cannot be combined with a broadcast view")


# The fp8 tensors have a scale for each KV head, in place of one for the tensor.
HEAD_SCALES = Feature(
    "head_scales",
    SWITCH,
    check=_check_head_scales,
    only_with="fp8",
    draw=lambda draw: draw.now_and_then("head_scales", 40),
    words={"head_scales": "fp8 scale for each head"},
    option="head_scales",
)
