"""The axes along which kernels are compiled: how to read a case's place on each, and how to move it to another."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from attn_conformance.cases import features
from attn_conformance.cases.capabilities import Capabilities
from attn_conformance.cases.drafts import draft_of
from attn_conformance.cases.features.views import ODD_VIEWS
from attn_conformance.cases.fields import Fields, Window
from attn_conformance.cases.moves import with_head_dims, with_required


def size_class(number: int) -> int:
    """Triton compiles a kernel anew for an integer argument that is 1, and for one that 16 divides."""
    if number == 1:
        return 1
    return 0 if number % 16 else 16


def triton_options(case: Fields) -> Hashable:
    """What a Triton kernel most likely takes as constants, and whether its tensors' strides are the usual ones."""
    shape = (case.dtype, case.d, case.dv, case.heads, case.kv_heads, case.page)
    switches = (case.softcap, case.alibi, case.sinks, case.mask, case.bias, case.dropout, case.topk, case.rotary)
    constants = (case.causal, case.window, case.chunk, case.splits, case.fp8, case.e5m2, case.append, case.learned)
    functions = (case.mask_mod, case.score_mod, case.extension)
    stored = (case.kv_format, case.bias_dtype, case.sinks_dtype)
    return shape, tuple(map(bool, switches)), constants, functions, stored, case.views


def triton_variant(case: Fields) -> Hashable:
    """The `variant` of a kernel that states none."""
    return triton_options(case), size_class(case.batch), size_class(max(case.q)), size_class(max(case.kv))


@dataclass(frozen=True, eq=False)
class VariantAxis:
    """Values of one *kind* take the same paths through a kernel, so the commonest can stand for the others."""

    name: str
    read: Callable[[Fields], Any]
    put: Callable[[Fields, Any, Capabilities], Fields]
    kind: Callable[[Any], Hashable] = lambda value: value
    is_option: bool = True  # it is off unless a case asks for it; the others are sizes, which every case has
    fixed: bool = False  # it is neither given to a case nor taken from one
    oddness: Callable[[Any], Any] = lambda value: 0  # of the values of a kind, the least odd comes before the commonest


def _head_dims_kind(dims: tuple[int, int]) -> Hashable:
    d, dv = dims
    if d != dv:
        return "two", d > dv, max(dims) > 256
    if d in (32, 64, 128):
        return d
    return "other", (d > 16) + (d > 128), 16 < d < 128 and d % 16 == 0


def _heads_kind(pair: tuple[int, int]) -> Hashable:
    heads, kv_heads = pair
    group = heads // kv_heads
    if heads > 64:
        return "many", group > 16
    if heads > 16:
        return "model"
    if group & (group - 1) == 0:
        return "few", group > 1
    return "padded", group > 4  # kernels round such a group up, to 4 or to 8


def _heads_oddness(pair: tuple[int, int]) -> tuple[bool, int]:
    """A fault in finding a head's keys needs two KV heads. The group of 7 is Qwen's, and the nearest to a full tile."""
    heads, kv_heads = pair
    return kv_heads == 1, 0 if heads == 7 * kv_heads else 1


def _page_kind(page: int | None) -> Hashable:
    page = page or 16
    return (page > 1) + (page >= 16) + (page > 64), page & (page - 1) == 0


def _window(case: Fields) -> Window | None:
    """Without a right side that causal masking makes idle."""
    if case.window and case.causal:
        return None if case.window[0] is None else (case.window[0], None)
    return case.window


def _window_kind(window: Window) -> Hashable:
    left, right = window
    if right is None:
        return "left", (left or 0) > 0, (left or 0) >= 48
    return "right", left is None, right == 0, right > 0 and left == right


def _window_oddness(window: Window) -> int:
    """A model's window is whole tiles long, and there a wrong edge costs a kernel a whole tile."""
    left, _ = window
    return 0 if left == 127 else 1


def _views_kind(views: tuple[str, ...]) -> Hashable:
    """Most views only change the strides. A kernel can also take K's for V's."""
    return frozenset(views) & {*ODD_VIEWS, "far"} or views[1] == views[2]


def _put_sequences(draft: Fields, several: bool, domain: Capabilities) -> Fields:
    return draft_of(draft, q=draft.q * 2, kv=draft.kv * 2) if several and draft.batch == 1 else draft


def _option(key: str) -> VariantAxis:
    default = features.BY_KEY[key].default

    def put(draft: Fields, value: Any, domain: Capabilities) -> Fields:
        if key in ("window", "chunk") and value:
            # The lengths follow the edge, and the edge stays.
            return with_required(draft, replace(domain, always=(*domain.always, (key, value))), key, value)
        return _set(draft, key, default if value is None else value)

    def read(case: Fields) -> Any:
        value = getattr(case, key)
        return None if value == default else value

    return VariantAxis(key, read, put, fixed=True)


def _set(draft: Fields, key: str, value: Any) -> Fields:
    return draft_of(draft, **{key: value})


def _size(name: str, read: Callable[[Fields], Any], put: Callable[[Fields, Any], Fields], **more: Any) -> VariantAxis:
    return VariantAxis(name, read, lambda draft, value, domain: put(draft, value), is_option=False, **more)


SIZES = (
    _size("dtype", attrgetter("dtype"), lambda draft, dtype: _set(draft, "dtype", dtype)),
    _size(
        "head dims",
        attrgetter("d", "dv"),
        lambda draft, dims: with_head_dims(draft, *dims),
        kind=_head_dims_kind,
        oddness=lambda dims: dims[0] < 8,
    ),
    _size(
        "heads",
        attrgetter("heads", "kv_heads"),
        lambda draft, pair: draft_of(draft, heads=pair[0], kv_heads=pair[1]),
        kind=_heads_kind,
        oddness=_heads_oddness,
    ),
    _size("page", attrgetter("page"), lambda draft, page: _set(draft, "page", page), kind=_page_kind),
    VariantAxis("batch", lambda case: case.batch > 1, _put_sequences, is_option=False),
)
_MOVABLE: dict[str, dict[str, Any]] = {
    "causal": {},
    "window": {"read": _window, "kind": _window_kind, "oddness": _window_oddness},
    "chunk": {"kind": lambda chunk: chunk >= 48},
    "softcap": {"kind": lambda cap: cap >= 20},
    "scale": {"kind": lambda scale: (scale > 0, scale < 0)},
    "splits": {"kind": lambda splits: (splits > 1, splits > 8)},
    "alibi": {},
    "sinks": {},
    "mask": {},
    "bias": {},
    "fp8": {},
    "views": {"kind": _views_kind, "oddness": lambda views: views.count("plain")},
}
_NOT_OPTIONS = ("page", "seed", "align")


def _options() -> list[VariantAxis]:
    axes = []
    for feature in features.ALL:
        axis = _option(feature.key)
        if feature.key in _MOVABLE:
            axes.append(replace(axis, fixed=False, **_MOVABLE[feature.key]))
        elif feature.key not in _NOT_OPTIONS:
            axes.append(axis)
    return axes


AXES = (*SIZES, *_options())
