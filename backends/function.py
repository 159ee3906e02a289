"""`@kernel`: a backend made from a function whose keywords name the features that it supports."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from functools import partial
from typing import Any, TypeVar, overload

from torch import Tensor

from attn_conformance.backends.base import PRECISIONS, About, Backend, Returned
from attn_conformance.backends.layouts import LAYOUTS
from attn_conformance.cases import Capabilities, Case, features
from attn_conformance.cases.case import DTYPES, dtype_name
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.user_input import InputError, one_of, unknown

Function = TypeVar("Function", bound=Callable[..., Any])

# What other libraries call the keywords. Left to its default, such a parameter would go untested.
_OTHER_NAMES = {name: feature.keywords[0] for feature in features.ALL for name in feature.other_names}

# The keywords added since the first release, each with the group that a kernel must name along with it.
_LATER = {
    name: group
    for group in (
        *(feature.keywords for feature in features.ALL if feature.added_later),
        *(group for layout in LAYOUTS.values() for group in layout.extras.values()),
    )
    for name in group
} | {name: (name, feature.keywords[0]) for feature in features.ALL for name in feature.unlocks}

# Every kernel made so far, so that a file can define kernels in a loop without naming each.
declared: list["Kernel"] = []


def _no(_: object) -> Any:
    return None


def _none(_: object) -> int:
    return 0


@dataclass(eq=False, kw_only=True)
class Kernel(Backend):
    """What `@kernel` makes of a function and its options."""

    function: Callable[..., Returned]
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
    e5m2: bool = False
    head_scales: bool = False
    deterministic: bool = False
    batch_invariant: bool = False
    declines: Callable[[Case], str | None] = _no
    refuses: Callable[[Exception], bool] = _no
    variant: Callable[[Case], Hashable | None] = _no
    # Not public: what the report says of a library, and limits that the fuzzer must know before it draws a case.
    about: About = field(default_factory=About)
    graph: bool = False
    in_graph: Callable[[Case], dict[str, Any] | None] = _no  # further arguments for the calls of one graph
    scratch_bytes: Callable[[Case], int] = _none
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
        takes = LAYOUTS[self.layout].features(self.keywords) | {one_of("align", self.align, ("br", "tl"))}
        takes.update(["graph"] * self.graph)
        takes.update(*map(self._words_taken, features.ALL))
        if takes.isdisjoint(("bias", "sinks")):
            takes.discard("learned")
        self.capabilities = Capabilities(
            frozenset(takes.difference(self.lacks, () if self.gqa else ["gqa"])),
            tuple(map(dtype_name, _several(self.dtypes))),
            _sizes("head_dims", self.head_dims),
            _sizes("page_sizes", self.page_sizes),
            self.conflicts,
            self.latent,
        )
        if self.page_sizes is not None and "page" not in takes:
            raise InputError(f'kernel {self.name!r}: page_sizes needs layout="paged"')

    def _words_taken(self, feature: Feature) -> Iterable[str]:
        if feature.option:
            return feature.words if getattr(self, feature.option) else ()
        if not feature.keywords or feature.keywords[0] not in self.keywords:
            return ()
        return feature.words.keys() - {word for name, word in feature.unlocks.items() if name not in self.keywords}

    def _read_keywords(self) -> tuple[str, ...]:
        parameters = list(inspect.signature(self.function).parameters.values())
        if LAYOUTS[self.layout].merges:
            if not _takes(self.function, 2):
                raise InputError(f'kernel {self.name!r}: layout="states" calls it with outs and lses, and nothing else')
            return ()
        if sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters) < 3:
            raise InputError(f"kernel {self.name!r} must take q, k and v as its first three parameters")
        valid = [*features.BY_KEYWORD, *LAYOUTS[self.layout].all_keywords]
        parameters = [*parameters[:3], *self._but_for_its_own(parameters[3:], valid)]
        bound = self.function.keywords if isinstance(self.function, partial) else ()
        for p in parameters[3:]:
            if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
                if len(parameters) == 4 and p.kind == p.VAR_KEYWORD:
                    raise InputError(f"kernel {self.name!r}: name each keyword that it supports; **{p.name} names none")
            elif p.name not in (*valid, *bound):
                if layouts := [name for name, layout in LAYOUTS.items() if p.name in layout.all_keywords]:
                    raise InputError(f'kernel {self.name!r}: the keyword {p.name} needs layout="{layouts[0]}"')
                if p.name in _OTHER_NAMES and _OTHER_NAMES[p.name] not in (other.name for other in parameters):
                    meant = _OTHER_NAMES[p.name]
                    raise InputError(f"kernel {self.name!r}: unknown keyword {p.name!r}; did you mean {meant!r}?")
                # A parameter with a default is the function's own business, unless it looks like a misspelt feature.
                if p.default is p.empty or get_close_matches(p.name, {*valid} - _LATER.keys(), cutoff=0.7):
                    raise InputError(f"kernel {self.name!r}: {unknown('keyword', p.name, valid)}")
        return tuple(p.name for p in parameters[3:] if p.name in valid)

    def _but_for_its_own(self, parameters: list[inspect.Parameter], valid: list[str]) -> list[inspect.Parameter]:
        """A keyword added since the first release may be a parameter of the function's own, such as a tile size.

        It is ours if it has no default. With a default of None, it is ours if all that goes with it is there too.
        """
        named = {p.name: p for p in parameters}

        def is_ours(p: inspect.Parameter) -> bool:
            group = _LATER[p.name]
            missing = [name for name in group if name not in named]
            if p.default is p.empty and missing and p.name in valid:
                raise InputError(f"kernel {self.name!r}: the keyword {p.name} needs the keyword {missing[0]} too")
            first = named.get(group[0], p)
            return p.default is p.empty or (p.name in valid and not missing and first.default in (None, p.empty))

        return [p for p in parameters if p.name not in _LATER or is_ours(p)]

    def attend(self, tensors: Sequence[Tensor], options: Mapping[str, Any]) -> Returned:
        return self.function(*tensors, **{keyword: options[keyword] for keyword in self.keywords})

    def _declines(self, own_limits: Callable[[Case], str | None], case: Case) -> str | None:
        reason = LAYOUTS[self.layout].declines(self.keywords, case) or own_limits(case) or None
        if not isinstance(reason, str | None):
            raise InputError(f"declines must return the reason as text, or None; it returned {reason!r}")
        return reason

    def for_graph(self, case: Case, /) -> Backend:
        arguments = self.in_graph(case)
        return replace(self, function=partial(self.function, **arguments)) if arguments else self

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
_PRIVATE = ("about", "graph", "in_graph", "scratch_bytes", "lacks", "conflicts")
_PUBLIC = [name for name in _OPTIONS if name not in _PRIVATE]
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
    e5m2: bool = False,
    head_scales: bool = False,
    deterministic: bool = False,
    batch_invariant: bool = False,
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
    for option in ("gqa", "backward", "latent", "e5m2", "head_scales", "deterministic", "batch_invariant"):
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
        if missing := [keyword for keyword in LAYOUTS[made.layout].required if keyword not in made.keywords]:
            raise InputError(f'kernel {made.name!r}: layout="{made.layout}" needs the keyword {missing[0]}')
        if LAYOUTS[made.layout].merges and made.backward:
            raise InputError(f"kernel {made.name!r}: the backward pass of a merge op is not tested; leave it out")
        declared.append(made)
        return function

    return declare if function is None else declare(function)
