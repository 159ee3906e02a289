"""K and V reach the kernel as the rows of a stored format. A problem holds their values before they are encoded."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from attn_conformance.cases import kv_formats
from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.kv_formats import FORMATS
from attn_conformance.cases.recipes import Assignment, Recipe
from attn_conformance.cases.syntax import Syntax, choice
from attn_conformance.cases.user_input import InputError

if TYPE_CHECKING:
    from torch import Tensor


def has_scales(case: Fields) -> bool:
    return case.kv_format is not None and FORMATS[case.kv_format].is_scaled


def _check(case: Fields) -> None:
    name = str(case.kv_format)
    if not has_scales(case):
        if case.dtype != "fp32":
            raise InputError(f"K and V in {name} go with a Q in fp32, not in {case.dtype}")
        return
    if name == kv_formats.MLA and not (case.latent and (case.d, case.dv) == kv_formats.MLA_DIMS):
        raise InputError(f"{name} needs d=576,dv=512,latent=1")
    for width in (case.d,) if case.latent else (case.d, case.dv):
        if reason := kv_formats.why_not_head_dim(name, width):
            raise InputError(reason)
    if not {"inner", "unaligned"}.isdisjoint(case.views[1:3]):
        raise InputError(f"the rows of {name} are read whole, so they can have no inner or unaligned view")


def _draw(draw: Draw) -> str | None:
    return draw.pick(*draw.kv_formats) if any(draw.kv_formats) else None


FEATURE = Feature(
    "kv_format",
    Syntax(lambda text: kv_formats.format_name(text, tuple(FORMATS))),
    check=_check,
    not_with=("fp8", "append", "dropout", "learned"),
    draw=_draw,
    words={"kv_format": "stored format of K and V"},
    keywords=("kv_format",),
    option="kv_format",
    off_defaults={"kv_format": ()},
    forward_only=True,
    diagnoses=("kv-scale-ignored", "kv-scale-other-block", "kv-scale-other-token", "kv-scale-other-head",
               "kv-scales-swapped"),
)  # fmt: skip


def in_turn(factors: tuple[float, ...], count: int, like: Tensor, *, each: int = 1) -> Any:
    import torch

    return like.new_tensor(factors)[torch.arange(count, device=like.device) // each % len(factors)]


def uneven_scales(x: Tensor, *, block: int, phase: int) -> Tensor:
    """Neighbouring blocks, tokens and heads lie at least 2.5 times apart. K and V differ in `phase`."""
    tokens, heads, width = x.shape
    x *= in_turn((1, 0.11, 0.7, 0.23), width + phase * block, x, each=block)[phase * block :]
    x *= in_turn((1, 0.3, 0.9, 0.1), heads, x)[:, None]
    x *= in_turn((2, 0.3, 1.1, 0.06, 1.7, 0.2, 0.7), tokens + phase, x)[phase:, None, None]
    return x


def zero_blocks(x: Tensor, *, block: int, phase: int) -> Tensor:
    """Rows and blocks of zeros, and of one value. Their scale, or their spread, is 0."""
    x[phase::5] = 0
    x[2::5, :, :block] = 0
    x[3::5, :, -block:] = 0.75
    return x


def outliers(x: Tensor, *, block: int, phase: int) -> Tensor:
    """One value that sets its block's scale, and leaves the others few codes."""
    x[phase::3, :, (block + 3 + phase) % x.shape[2]] *= 24
    return x


def extreme_codes(x: Tensor, *, block: int, phase: int) -> Tensor:
    """Every second column holds a format's largest code, and the others its least: in fp8, a subnormal number."""
    shares = (1, 1 / 8, 1, 1 / 12, 1, 1 / 127, 1, 2**-9 / 448)
    return x.sign_().mul_(in_turn(shares, x.shape[2], x)).mul_(1.75 * 8**phase)


_CODES = {"uneven": uneven_scales, "zeros": zero_blocks, "outlier": outliers, "extreme": extreme_codes}


def _shaping(case: Fields) -> Recipe:
    for phase, (name, width) in enumerate((("k", case.d), ("v", case.dv))):
        block = FORMATS[str(case.kv_format)].block or width
        yield Assignment(name, _CODES[str(case.codes)], name, block=block, phase=phase)


def _check_codes(case: Fields) -> None:
    if case.shapes_logits or case.values != "normal":
        raise InputError("codes shapes K and V, so it cannot be combined with values or logits")
    if "broadcast" in case.views:
        raise InputError("codes makes the heads differ, so it cannot be combined with a broadcast view")


def _draw_codes(draw: Draw) -> str | None:
    return draw.pick(*_CODES) if draw.fields["kv_format"] and draw.chance(60) else None


# What K and V hold before they are encoded.
CODES = Feature(
    "codes", choice("codes", _CODES), check=_check_codes, only_with="kv_format", draw=_draw_codes, tensors=_shaping
)
