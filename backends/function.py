"""`@kernel`: a backend made from a function whose keywords name the features that it supports."""

import inspect
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, TypeVar, overload

from torch import Tensor

from attn_conformance.backends.base import LAYOUTS, PRECISIONS, About, Answer, Backend
from attn_conformance.backends.shared import uneven
from attn_conformance.cases import Capabilities, Case
from attn_conformance.cases.capabilities import BASIC
from attn_conformance.cases.case import DTYPES, dtype_name
from attn_conformance.cases.words import InputError, one_of, unknown

Function = TypeVar("Function", bound=Callable[..., Any])

_FEATURES_OF_KEYWORD = {
    **{name: (name,) for name in ("scale", "causal", "softcap", "mask", "bias", "sinks", "splits")},
    "window": ("window", "lookahead"),
    "alibi_slopes": ("alibi",),
    "align": ("br", "tl"),
    "k_scale": ("fp8",),
    "v_scale": (),
}
_LENGTHS = ("cu_seqlens_q", "max_seqlen_q", "max_seqlen_k")
_LAYOUT_KEYWORDS = {
    "varlen": (*_LENGTHS, "cu_seqlens_k"),
    "paged": (*_LENGTHS, "block_table", "kv_lens"),
    "cache": (*_LENGTHS, "kv_lens"),
}

# What other libraries call these keywords. Left to its default, such a parameter would go untested.
_OTHER_NAMES = {
    **dict.fromkeys(("softmax_scale", "sm_scale", "scaling"), "scale"),
    **dict.fromkeys(("window_size", "sliding_window", "window_left", "local_window_size"), "window"),
    **dict.fromkeys(("attn_mask", "attention_mask"), "mask"),
    **dict.fromkeys(("logits_soft_cap", "logit_cap"), "softcap"),
    "attn_bias": "bias",
    "alibi": "alibi_slopes",
}
# Without these a function cannot tell the sequences apart.
_NEEDED = {"varlen": ("cu_seqlens_k",), "paged": ("block_table", "kv_lens")}

# Every kernel made so far, so that a file can define kernels in a loop without naming each.
declared: list["Kernel"] = []


@dataclass(eq=False)
class Kernel(Backend):
    function: Callable[..., Answer] = field(kw_only=True)
    name: str = ""
    device: str | None = None
    layout: str = "bshd"
    lse_base: str = "e"
    precision: str = "fp32"
    backward: bool = False
    dtypes: Iterable[object] = DTYPES
    head_dims: Iterable[int] | None = None
    page_sizes: Iterable[int] | None = None
    align: str = "br"
    gqa: bool = True
    # The rest are for the built-in adapters, which share a function between rows and state finer limits.
    about: About = field(default_factory=About)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    adds: Iterable[str] = ()
    lacks: Iterable[str] = ()
    conflicts: tuple[tuple[str, str], ...] = ()
    latent: bool = False
    limits: Callable[[Case], str | None] | None = None
    forward_only: Callable[[Case], bool] | None = None
    argument_checks: str | None = None
    compiles: Callable[[Case], Hashable] | None = None

    def __post_init__(self) -> None:
        self.name = self.name or getattr(self.function, "__name__", "")
        self.layout = one_of("layout", self.layout, LAYOUTS)
        self.precision = one_of("precision", self.precision, PRECISIONS)
        self.lse_base = one_of("lse_base", self.lse_base, ("e", "2"))
        self.keywords = self._read_keywords()
        features = {*BASIC, one_of("align", self.align, ("br", "tl")), *self.adds}
        features.update(*(_FEATURES_OF_KEYWORD.get(keyword, ()) for keyword in self.keywords))
        features.update({"varlen": ["ragged"], "cache": ["ragged"], "paged": ["ragged", "page"]}.get(self.layout, ()))
        if self.layout == "paged" and {"cu_seqlens_q", "max_seqlen_q"}.isdisjoint(self.keywords):
            features.remove("prefill")  # it cannot tell whose the queries are, so it decodes one for each sequence
        self.capabilities = Capabilities(
            frozenset(features.difference(self.lacks, () if self.gqa else ["gqa"])),
            tuple(map(dtype_name, _several(self.dtypes))),
            _sizes("head_dims", self.head_dims),
            _sizes("page_sizes", self.page_sizes),
            self.conflicts,
            self.latent,
        )
        if self.page_sizes is not None and self.layout != "paged":
            raise InputError(f'kernel {self.name!r}: page_sizes needs layout="paged"')
        declared.append(self)

    def _read_keywords(self) -> tuple[str, ...]:
        parameters = list(inspect.signature(self.function).parameters.values())
        tensors = 2 if self.layout == "states" else 3
        if sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters) < tensors:
            raise InputError(f"kernel {self.name!r} must take q, k and v as its first three parameters")
        valid = [*_FEATURES_OF_KEYWORD, *_LAYOUT_KEYWORDS.get(self.layout, ())]
        for p in parameters[tensors:]:
            if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
                if len(parameters) == tensors + 1 and p.kind == p.VAR_KEYWORD:
                    raise InputError(f"kernel {self.name!r}: name each keyword that it supports; **{p.name} names none")
            elif p.name not in (*valid, *self.fixed):
                if layouts := [layout for layout, names in _LAYOUT_KEYWORDS.items() if p.name in names]:
                    raise InputError(f'kernel {self.name!r}: the keyword {p.name} needs layout="{layouts[0]}"')
                if p.name in _OTHER_NAMES and _OTHER_NAMES[p.name] not in (other.name for other in parameters):
                    meant = _OTHER_NAMES[p.name]
                    raise InputError(f"kernel {self.name!r}: unknown keyword {p.name!r}; did you mean {meant!r}?")
                # A parameter with a default is the function's own business, unless it looks like a misspelt feature.
                if p.default is p.empty or get_close_matches(p.name, valid, cutoff=0.7):
                    raise InputError(f"kernel {self.name!r}: {unknown('keyword', p.name, valid)}")
        return tuple(p.name for p in parameters[tensors:] if p.name in valid)

    def attend(self, tensors: Sequence[Tensor], options: Mapping[str, Any]) -> Answer:
        return self.function(*tensors, **{keyword: options[keyword] for keyword in self.keywords}, **self.fixed)

    def declines(self, case: Case) -> str | None:
        if self.layout in ("paged", "cache"):
            for keyword, lengths, what in (("cu_seqlens_q", case.q, "queries"), ("kv_lens", case.kv, "keys")):
                if keyword not in self.keywords and (reason := uneven(lengths, what)):
                    return reason
        return self.limits(case) if self.limits else None

    def differentiates(self, case: Case) -> bool:
        return self.backward and not (self.forward_only and self.forward_only(case))

    def refuses(self, error: Exception) -> bool:
        return self.argument_checks is not None and re.search(self.argument_checks, str(error)) is not None

    def variant(self, case: Case) -> Hashable | None:
        return self.compiles(case) if self.compiles else None


def _several(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)


def _sizes(option: str, values: Iterable[int] | None) -> tuple[int, ...] | None:
    sizes = None if values is None else _several(values)
    if sizes is not None and not (sizes and all(isinstance(size, int) and size > 0 for size in sizes)):
        raise InputError(f"{option} takes positive whole numbers, or None for any, not {values!r}")
    return sizes


_OPTIONS = (
    "name",
    "device",
    "dtypes",
    "layout",
    "align",
    "lse_base",
    "gqa",
    "head_dims",
    "page_sizes",
    "backward",
    "precision",
)


@overload
def kernel(function: Function, /) -> Function: ...
@overload
def kernel(
    *,
    name: str = ...,
    device: str | None = None,
    dtypes: Iterable[object] = DTYPES,
    layout: str = "bshd",
    align: str = "br",
    lse_base: str = "e",
    gqa: bool = True,
    head_dims: Iterable[int] | None = None,
    page_sizes: Iterable[int] | None = None,
    backward: bool = False,
    precision: str = "fp32",
) -> Callable[[Function], Function]: ...
def kernel(function: Any = None, /, **options: Any) -> Any:
    """Declares a function `(q, k, v, *, keywords) -> (out, lse)` as a backend, and returns it unchanged.

    docs/your-kernel.md lists the keywords and options.
    """
    for option in options.keys() - _OPTIONS:
        raise unknown("@kernel option", option, _OPTIONS)
    for option in ("gqa", "backward"):
        if not isinstance(options.get(option, False), bool):
            raise InputError(f"{option} takes True or False, not {options[option]!r}")
    if function is not None and not callable(function):
        raise InputError(f"@kernel takes its options by keyword, as in @kernel(name={function!r})")

    def declare(function: Function) -> Function:
        made = Kernel(function=function, **options)
        if missing := [keyword for keyword in _NEEDED.get(made.layout, ()) if keyword not in made.keywords]:
            raise InputError(f'kernel {made.name!r}: layout="{made.layout}" needs the keyword {missing[0]}')
        return function

    return declare if function is None else declare(function)
