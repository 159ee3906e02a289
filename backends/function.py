"""`@kernel`: a backend made from a function whose keywords name the features that it supports."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import partial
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
_FEATURES_OF_LAYOUT = {
    "varlen": ("ragged",),
    "cache": ("ragged",),
    "paged": ("ragged", "page"),
    # A merge op is given finished states, so any of these may have produced them.
    "states": ("causal", "scale", "softcap", "sinks", "mask", "bias"),
}

# Every kernel made so far, so that a file can define kernels in a loop without naming each.
declared: list["Kernel"] = []


def _no(_: object) -> Any:
    return None


@dataclass(eq=False, kw_only=True)
class Kernel(Backend):
    """What `@kernel` makes of a function and its options."""

    function: Callable[..., Answer]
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
    latent: bool = False
    declines: Callable[[Case], str | None] = _no
    refuses: Callable[[Exception], bool] = _no
    variant: Callable[[Case], Hashable | None] = _no
    # Not public: what the report says of a library, and limits that the fuzzer must know before it draws a case.
    about: About = field(default_factory=About)
    graph: bool = False
    lacks: Iterable[str] = ()
    conflicts: tuple[tuple[str, str], ...] = ()
    backward_on: Callable[[Case], object] | None = None  # `backward`, where that was a function

    def __post_init__(self) -> None:
        self.name = self.name or getattr(self.function, "__name__", "")
        self.layout = one_of("layout", self.layout, LAYOUTS)
        self.precision = one_of("precision", self.precision, PRECISIONS)
        self.lse_base = one_of("lse_base", self.lse_base, ("e", "2"))
        self.keywords = self._read_keywords()
        self.compiles = self.variant is not _no
        self.declines = partial(self._declines, self.declines)
        features = {*BASIC, one_of("align", self.align, ("br", "tl")), *_FEATURES_OF_LAYOUT.get(self.layout, ())}
        features.update(["graph"] * self.graph, *(_FEATURES_OF_KEYWORD.get(keyword, ()) for keyword in self.keywords))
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

    def _read_keywords(self) -> tuple[str, ...]:
        parameters = list(inspect.signature(self.function).parameters.values())
        if self.layout == "states":
            if not _takes(self.function, 2):
                raise InputError(f'kernel {self.name!r}: layout="states" calls it with outs and lses, and nothing else')
            return ()
        if sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters) < 3:
            raise InputError(f"kernel {self.name!r} must take q, k and v as its first three parameters")
        valid = [*_FEATURES_OF_KEYWORD, *_LAYOUT_KEYWORDS.get(self.layout, ())]
        bound = self.function.keywords if isinstance(self.function, partial) else ()
        for p in parameters[3:]:
            if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
                if len(parameters) == 4 and p.kind == p.VAR_KEYWORD:
                    raise InputError(f"kernel {self.name!r}: name each keyword that it supports; **{p.name} names none")
            elif p.name not in (*valid, *bound):
                if layouts := [layout for layout, names in _LAYOUT_KEYWORDS.items() if p.name in names]:
                    raise InputError(f'kernel {self.name!r}: the keyword {p.name} needs layout="{layouts[0]}"')
                if p.name in _OTHER_NAMES and _OTHER_NAMES[p.name] not in (other.name for other in parameters):
                    meant = _OTHER_NAMES[p.name]
                    raise InputError(f"kernel {self.name!r}: unknown keyword {p.name!r}; did you mean {meant!r}?")
                # A parameter with a default is the function's own business, unless it looks like a misspelt feature.
                if p.default is p.empty or get_close_matches(p.name, valid, cutoff=0.7):
                    raise InputError(f"kernel {self.name!r}: {unknown('keyword', p.name, valid)}")
        return tuple(p.name for p in parameters[3:] if p.name in valid)

    def attend(self, tensors: Sequence[Tensor], options: Mapping[str, Any]) -> Answer:
        return self.function(*tensors, **{keyword: options[keyword] for keyword in self.keywords})

    def _declines(self, own_limits: Callable[[Case], str | None], case: Case) -> str | None:
        if self.layout in ("paged", "cache"):
            for keyword, lengths, what in (("cu_seqlens_q", case.q, "queries"), ("kv_lens", case.kv, "keys")):
                if keyword not in self.keywords and (reason := uneven(lengths, what)):
                    return reason
        reason = own_limits(case) or None
        if not isinstance(reason, str | None):
            raise InputError(f"declines must return the reason as text, or None; it returned {reason!r}")
        return reason

    def differentiates(self, case: Case) -> bool:
        return bool(self.backward_on(case)) if self.backward_on else self.backward


def _takes(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except (TypeError, ValueError):
        return False
    return True


def _several(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)


def _sizes(option: str, values: Iterable[int] | None) -> tuple[int, ...] | None:
    sizes = None if values is None else _several(values)
    if sizes is not None and not (sizes and all(isinstance(size, int) and size > 0 for size in sizes)):
        raise InputError(f"{option} takes positive whole numbers, or None for any, not {values!r}")
    return sizes


_OPTIONS = [option.name for option in fields(Kernel) if option.name not in ("function", "backward_on")]
_PUBLIC = [name for name in _OPTIONS if name not in ("about", "graph", "lacks", "conflicts")]
_ARGUMENT_OF = {"declines": "the case", "variant": "the case", "refuses": "the exception", "backward_on": "the case"}


@overload
def kernel(function: Function, /, **options: Any) -> Function: ...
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
    latent: bool = False,
    head_dims: Iterable[int] | None = None,
    page_sizes: Iterable[int] | None = None,
    backward: bool | Callable[[Case], bool] = False,
    precision: str = "fp32",
    declines: Callable[[Case], str | None] | None = None,
    refuses: Callable[[Exception], bool] | None = None,
    variant: Callable[[Case], Hashable | None] | None = None,
) -> Callable[[Function], Function]: ...
def kernel(function: Any = None, /, **options: Any) -> Any:
    """Declares a function `(q, k, v, *, keywords) -> (out, lse)` as a backend, and returns it unchanged.

    docs/your-kernel.md lists the keywords and options.
    """
    for option in options.keys() - _OPTIONS:
        raise unknown("@kernel option", option, _PUBLIC)
    if callable(options.get("backward")):
        options |= {"backward": True, "backward_on": options["backward"]}
    for option in ("gqa", "backward", "latent"):
        if not isinstance(options.get(option, False), bool):
            raise InputError(f"{option} takes True or False, not {options[option]!r}")
    for option, argument in _ARGUMENT_OF.items():
        if (given := options.get(option)) is None:
            options.pop(option, None)
        # A class is callable too, and refuses=ValueError would turn every exception into a refusal.
        elif inspect.isclass(given) or not _takes(given, 1):
            raise InputError(f"{option.removesuffix('_on')} takes a function of {argument}, not {given!r}")
    if function is not None and not callable(function):
        raise InputError(f"@kernel takes its options by keyword, as in @kernel(name={function!r})")

    def declare(function: Function) -> Function:
        made = Kernel(function=function, **options)
        if missing := [keyword for keyword in _NEEDED.get(made.layout, ()) if keyword not in made.keywords]:
            raise InputError(f'kernel {made.name!r}: layout="{made.layout}" needs the keyword {missing[0]}')
        if made.layout == "states" and made.backward:
            raise InputError(f"kernel {made.name!r}: the backward pass of a merge op is not tested; leave it out")
        declared.append(made)
        return function

    return declare if function is None else declare(function)
