"""A kernel's stored formats of K and V: how it declares them, and how a call's rows are made."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from attn_conformance.cases import Capabilities, Case, features, kv_formats
from attn_conformance.cases.encodings import ENCODINGS
from attn_conformance.cases.features.kv_format import has_scales
from attn_conformance.cases.fields import DTYPES
from attn_conformance.cases.kv_formats import CUSTOM, FORMATS
from attn_conformance.cases.recipes import Assignment, Recipe
from attn_conformance.cases.user_input import InputError

_USUAL_WIDTHS = (128, 64, 256, 32, 576)


@dataclass(frozen=True, eq=False)
class KVFormat:
    """A way to store K and V. `encode` turns floats [..., D] into rows [..., W] of any dtype, and `decode` turns back.

    Each row must depend on its own values alone. docs/formats.md has the rest.

    >>> def encode(x):
    ...     scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
    ...     return torch.cat([(x / scale).round().to(torch.int8), scale.view(torch.int8)], -1)
    >>> def decode(rows):
    ...     return rows[..., :-4] * rows[..., -4:].contiguous().view(torch.float32)
    >>> mine = KVFormat(encode, decode)
    >>> rows = KVFormat.named("q8_0").encode(torch.randn(2, 100, 4, 64))
    """

    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]

    def __post_init__(self) -> None:
        for name in ("encode", "decode"):
            if not callable(getattr(self, name)):
                raise InputError(f"KVFormat takes two functions, and its {name} is {getattr(self, name)!r}")

    @staticmethod
    def named(name: str) -> "KVFormat":
        """A built-in format."""
        return _BUILT_IN[kv_formats.format_name(name)]


_BUILT_IN = {name: KVFormat(encoding.encode, encoding.decode) for name, encoding in ENCODINGS.items()}


# What a kernel declares


def _listed(option: object) -> tuple[object, ...]:
    return tuple(option) if isinstance(option, tuple | list | set | frozenset) else (option,)


def name_of(given: object) -> str:
    """As a case id has it."""
    if not isinstance(given, KVFormat):
        if not isinstance(given, str | torch.dtype):
            raise InputError(f"kv_format takes a name or a KVFormat(encode, decode), not {given!r:.80}")
        return kv_formats.format_name(given)
    for name, built_in in _BUILT_IN.items():
        if (given.encode, given.decode) == (built_in.encode, built_in.decode):
            return name
    return CUSTOM


def own_format(option: object) -> KVFormat | None:
    """The one among `kv_format=` that is not built in."""
    own = [each for each in _listed(option) if isinstance(each, KVFormat) and name_of(each) == CUSTOM]
    if len(own) > 1:
        raise InputError("kv_format takes one KVFormat of your own; declare a kernel for each")
    return own[0] if own else None


def with_formats(domain: Capabilities, option: object, device: str | None) -> Capabilities:
    """The domain of a kernel that is declared with `kv_format=option`."""
    names = tuple(dict.fromkeys(None if each is None else name_of(each) for each in _listed(option)))
    if not names:
        raise InputError("kv_format is empty, so it takes no case")
    if names == (None,):
        return domain
    stored = [name for name in names if name is not None]
    domain = replace(domain, kv_formats=names, features=domain.features | {"kv_format"})
    if None not in names:
        domain = _only_stored(domain, stored)
    for name in stored:
        if not FORMATS[name].is_scaled and "fp32" not in domain.dtypes:
            raise InputError(f'kv_format="{name}" goes with a Q in fp32, which dtypes leaves out')
    if own := own_format(option):
        _check_own(own, domain, device)
    _check_head_dims(domain)
    return domain


def _only_stored(domain: Capabilities, names: list[str]) -> Capabilities:
    excluded = features.BY_KEY["kv_format"].not_with
    words = [word for each in features.ALL if {each.key, each.only_with} & {*excluded} for word in each.words]
    domain = domain.without(*words)
    if domain.dtypes is DTYPES and not any(FORMATS[name].is_scaled for name in names):
        domain = replace(domain, dtypes=("fp32",))
    if names == [kv_formats.MLA]:
        domain = replace(domain, latent=True, head_dims=domain.head_dims or kv_formats.MLA_DIMS)
    return domain


def _check_head_dims(domain: Capabilities) -> None:
    """Each that a kernel lists must be judged, so some format must hold it."""
    if None in domain.kv_formats:
        return
    for width in _encoded_widths(domain):
        reasons = [kv_formats.why_not_head_dim(str(name), width) for name in domain.kv_formats]
        if all(reasons):
            raise InputError(f"head_dims has {width}, but {reasons[0]}")


def _encoded_widths(domain: Capabilities) -> Iterable[int]:
    if domain.head_dims and domain.latent:  # V is read from K's rows
        return (max(domain.head_dims),)
    return domain.head_dims or ()


def _check_own(own: KVFormat, domain: Capabilities, named: str | None) -> None:
    device = torch.device(named or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():  # the kernel is reported as absent
        return
    for width in _encoded_widths(domain):
        if reason := why_not_width(own, width, device):
            raise InputError(f"head_dims has {width}, but {reason}")
    if not domain.head_dims and all(why_not_width(own, width, device) for width in _USUAL_WIDTHS):
        raise InputError(f"{why_not_width(own, _USUAL_WIDTHS[0], device)}; it takes no other usual head dim either")


_TRIED: "weakref.WeakKeyDictionary[KVFormat, dict[int, str | None]]" = weakref.WeakKeyDictionary()


def why_not_width(own: KVFormat, width: int, device: torch.device) -> str | None:
    """Tries a user's format on one head dim. What would be wrong at any head dim is an InputError."""
    tried = _TRIED.setdefault(own, {})
    if width not in tried:
        with torch.no_grad():
            tried[width] = _trial(own, width, device)
    return tried[width]


def _trial(own: KVFormat, width: int, device: torch.device) -> str | None:
    at = f"at head dim {width}, its kv_format"
    sizes = torch.tensor([[1.0], [9.0], [0.0]], device=device)
    x = torch.arange(3.0 * width, device=device).sin().view(3, width) * sizes
    try:
        rows = own.encode(x.clone())
        if not isinstance(rows, Tensor) or rows.shape[:-1] != (3,):
            return f"{at} encodes values of shape {(3, width)} as {_described(rows)}, not as one row [..., W] for each"
        values = own.decode(rows)
    except Exception as error:
        return f"{at} raises {type(error).__name__}: {error}"
    if not isinstance(values, Tensor) or values.shape != x.shape or not values.is_floating_point():
        return f"{at}'s decode gives {_described(values)}, not floats [..., D] = {(3, width)}"
    if not values[2].abs().max() <= 1e-6:
        raise InputError(f"{at} turns a row of zeros into {values[2].abs().max():g}; the probes need zeros to be kept")
    if not torch.allclose(own.decode(own.encode(x[:1].clone())), values[:1], rtol=0, atol=1e-4):
        raise InputError(f"{at} gives a row other values when it is alone; a row must depend on its own values only")
    return None


def _described(x: object) -> str:
    return f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"


def why_not(option: object, case: Case, device: torch.device) -> str | None:
    """The head dims of a built-in format are checked with the case."""
    own = own_format(option) if case.kv_format == CUSTOM else None
    if own is None:
        return None
    return why_not_width(own, case.d, device) or (None if case.latent else why_not_width(own, case.dv, device))


# A call's rows


def own_rows(own: Any, x: Tensor) -> Tensor:
    """A user's `encode` is spared poison and empty tensors. A poisoned row gets all its bits set, which is NaN."""
    values = x.float().flatten(0, -2)
    poisoned = ~(values.abs().amax(1) < 3e4)
    padded = torch.nn.functional.pad(values.masked_fill(poisoned[:, None], 0), (0, 0, 0, 1))
    rows = own.encode(padded)[:-1].clone(memory_format=torch.contiguous_format)
    rows.view(torch.uint8)[poisoned] = 255
    return rows.view(*x.shape[:-1], rows.shape[1])


def own_values(own: Any, rows: Tensor) -> Tensor:
    if not rows.numel():
        width = own.decode(rows.new_zeros(1, rows.shape[-1])).shape[-1]
        return torch.zeros(*rows.shape[:-1], width, device=rows.device)
    values = own.decode(rows.flatten(0, -2))
    return values.float().reshape(*rows.shape[:-1], values.shape[-1])


def same_rows(rows: Tensor) -> Tensor:
    return rows.clone()


def first_columns(x: Tensor, *, count: int) -> Tensor:
    return x[..., :count]


def _encoding(case: Case, target: str, source: str) -> Assignment:
    if case.kv_format == CUSTOM:
        return Assignment(target, own_rows, "own_format", source)
    encode = partial(ENCODINGS[str(case.kv_format)].encode)  # a script needs a plain function
    return Assignment(target, encode.func, source, **encode.keywords)


def _decoding(case: Case, target: str, source: str) -> Assignment:
    if case.kv_format == CUSTOM:
        return Assignment(target, own_values, "own_format", source)
    decode = partial(ENCODINGS[str(case.kv_format)].decode)
    return Assignment(target, decode.func, source, **decode.keywords)


def encoding(case: Case) -> Recipe:
    """Turns `k_in` and `v_in`, as they are laid out, into rows. What fills their free slots is encoded with them."""
    if case.kv_format is None:
        return
    yield _encoding(case, "k_in", "k_in")
    yield Assignment("v_in", same_rows, "k_in") if case.latent and has_scales(case) else _encoding(case, "v_in", "v_in")


def as_decoded(case: Case) -> Recipe:
    """Turns `k` and `v` into the values that their rows stand for."""
    if case.kv_format is None:
        return
    for name in "k" if case.latent else "kv":
        yield _encoding(case, "rows", name)
        yield _decoding(case, name, "rows")
    if case.latent:
        yield Assignment("v", first_columns, "k", count=case.dv)


def from_rows(case: Case) -> Recipe:
    """The same, where `k` and `v` are rows."""
    if has_scales(case):
        yield from (_decoding(case, name, name) for name in "kv")
        yield Assignment("v", first_columns, "v", count=case.dv)


@lru_cache(maxsize=32)
def _decoded_marks(stored: KVFormat, width: int, columns: int, device: torch.device) -> Tensor:
    marks = torch.eye(columns, width, dtype=torch.float32, device=device)
    return stored.decode(stored.encode(marks)).double()[:, :columns]


def as_if_exact(out: Tensor, option: object, case: Case) -> Tensor:
    """A probe's output, had the format held the ones of V exactly. NVFP4 holds 1 as 1.03. The output is linear in V."""
    if not has_scales(case):
        return out
    stored = own_format(option) if case.kv_format == CUSTOM else _BUILT_IN[str(case.kv_format)]
    marks = _decoded_marks(stored, case.d if case.latent else case.dv, case.dv, out.device)
    if marks.count_nonzero() == marks.diagonal().count_nonzero():
        return out.float() / marks.diagonal().float()
    return torch.linalg.solve(marks, out.double().flatten(0, -2), left=False).float().view(out.shape)


def values_of_rows(given: object, rows: Tensor, name: str) -> Tensor:
    """Decodes a user's tensor of that name. What does not fit the format is an InputError."""
    format_name = name_of(given)
    if format_name in kv_formats.SIXTEEN_BITS:
        return rows
    described = f"{name} has rows of {rows.shape[-1]:,} in {rows.dtype}"
    if format_name != CUSTOM:
        kind = FORMATS[format_name]
        if rows.itemsize != 1 or not kind.has_rows_of(rows.shape[-1]):
            raise InputError(f"{described}, but the rows of {format_name} are bytes: {kind.row_words}")
        return _BUILT_IN[format_name].decode(rows)
    assert isinstance(given, KVFormat)
    flat = rows.flatten(0, -2) if rows.numel() else rows.new_zeros(1, rows.shape[-1])
    try:
        values = given.decode(flat)
    except Exception as error:
        raise InputError(f"{described}, on which kv_format's decode raises {type(error).__name__}: {error}") from None
    if not isinstance(values, Tensor) or values.shape[:-1] != flat.shape[:-1] or not values.is_floating_point():
        found = f"on rows of shape {tuple(flat.shape)} it gives {_described(values)}"
        raise InputError(f"kv_format's decode must give floats [..., D], one row for each; {found}")
    return values[: rows.shape[:-1].numel()].detach().float().reshape(*rows.shape[:-1], values.shape[-1])
