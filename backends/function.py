"""`@kernel`: a backend made from a function whose keywords name the features that it supports."""

import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from random import Random
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from attn_conformance.backends import signature
from attn_conformance.backends.base import About, Backend, Returned
from attn_conformance.backends.extending import by_name
from attn_conformance.backends.extension import Extension
from attn_conformance.backends.layouts import LAYOUTS
from attn_conformance.backends.ranks.joining import across_ranks
from attn_conformance.cases import Capabilities, Case, features, shards
from attn_conformance.cases.case import DTYPES, dtype_name
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.user_input import InputError, one_of, unknown

Function = TypeVar("Function", bound=Callable[..., Any])

# Every kernel made so far, so that a file can define kernels in a loop without naming each.
declared: list["Kernel"] = []


def _nothing(_: object) -> Any:
    return None


def _no_bytes(_: object) -> int:
    return 0


@dataclass(eq=False, kw_only=True)
class Kernel(Backend):
    """The backend that `@kernel` makes. Its fields are the function and the options; docs/your-kernel.md has each."""

    function: Callable[..., Returned] = field()  # with no default: that of `Backend` would call `attend`
    name: str = ""
    device: str | None = None
    layout: str = "bshd"
    lse_base: str = "e"
    precision: str = "fp32"
    kv_format: Any = None
    backward: bool = False
    dtypes: Iterable[object] = DTYPES
    head_dims: Iterable[int] | None = None
    page_sizes: Iterable[int] | None = None
    heads: Iterable[tuple[int, int]] | None = None
    length_multiple: int = 1
    max_length: int | None = None
    self_attention: bool | None = None  # None: only with `ranks`
    always_causal: bool = False
    ranks: int | None = None
    split: str | None = None
    align: str = "br"
    gqa: bool = True
    latent: bool = False
    e5m2: bool = False
    head_scales: bool = False
    freed_pages: bool = False
    mask_ranks: bool = True
    deterministic: bool = False
    batch_invariant: bool = False
    declines: Callable[[Case], str | None] = _nothing
    refuses: Callable[[Exception], bool] = _nothing
    variant: Callable[[Case], Hashable | None] = _nothing
    extensions: Sequence[Callable[..., Any]] = ()

    # These are for the built-in adapters, and not public.
    about: About = field(default_factory=About)
    graph: bool = False  # it takes the `reuse=graph` cases
    in_graph: Callable[[Case], dict[str, Any] | None] = _nothing  # further arguments for the calls of one graph
    scratch_bytes: Callable[[Case], int] = _no_bytes
    lacks: Iterable[str] = ()  # features that its keywords imply, and that it does not have
    conflicts: tuple[tuple[str, str], ...] = ()
    only_with: tuple[str, ...] = ()  # the keys of an id that it cannot run without

    backward_on: Callable[[Case], object] | None = None  # `backward`, where that was a function

    def __post_init__(self) -> None:
        self.name = self.name or getattr(self.function, "__name__", "")
        self.check_options()
        try:
            self._check_ranks()
            self.extensions = _several(self.extensions or ())
            parameters = signature.read_keywords(self.function, LAYOUTS[self.layout], extended=bool(self.extensions))
            self.keywords = tuple(parameters)
            self.capabilities = self._capabilities()
        except InputError as error:
            raise InputError(f"kernel {self.name!r}: {error}") from None
        self._off_by_default = signature.own_ways_to_say_off(parameters)
        self.compiles = self.variant is not _nothing
        self.declines = partial(self._declines, self.declines)

    def check_options(self) -> None:
        self._check_choices()  # its capabilities are made from its options

    def _check_ranks(self) -> None:
        if self.ranks is None:
            if self.split is not None:
                raise InputError("split says how tokens are shared among ranks, so it needs ranks")
            return
        if type(self.ranks) is not int or not 1 <= self.ranks <= shards.MOST_RANKS:
            raise InputError(f"ranks takes a whole number from 1 to {shards.MOST_RANKS}, not {self.ranks!r}")
        if self.layout not in ("bshd", "bhsd", "varlen"):
            raise InputError(f'ranks needs layout="bshd", "bhsd" or "varlen", not "{self.layout}"')
        self.split = one_of("split", self.split or "contiguous", shards.SPLITS)
        if isinstance(self.length_multiple, int) and self.length_multiple > 0:  # `Capabilities` reports any other
            self.length_multiple = math.lcm(self.length_multiple, shards.chunks_of(self.ranks, self.split))
        if self.device is None and torch.cuda.device_count() < self.ranks:
            self.device = "cpu"
        # A rank's tensors are copies, and it has random numbers and parameters of its own.
        self.lacks = (*self.lacks, "views", "gaps", "qgaps", "dropout", "learned")

    def _capabilities(self) -> Capabilities:
        taken = self._features()
        if self.page_sizes is not None and "page" not in taken:
            raise InputError('page_sizes needs layout="paged"')
        if self.freed_pages and not {"page", "window"} <= taken:
            raise InputError('freed_pages needs layout="paged" and the keyword window')
        if "kv_format" in self.keywords and self.kv_format is None:
            raise InputError("the keyword kv_format needs the option kv_format, which says what it takes")
        if self.kv_format is not None and LAYOUTS[self.layout].merges:
            raise InputError('layout="states" has no K and V, so it takes no kv_format')
        capabilities = Capabilities(
            features=frozenset(taken),
            dtypes=DTYPES if self.dtypes is DTYPES else tuple(map(dtype_name, _several(self.dtypes))),
            head_dims=_sizes("head_dims", self.head_dims),
            page_sizes=_sizes("page_sizes", self.page_sizes),
            conflicts=self.conflicts,
            latent=self.latent,
            heads=_pairs(self.heads),
            length_multiple=self.length_multiple,
            max_length=self.max_length,
            self_attention=bool(self.ranks) if self.self_attention is None else self.self_attention,
            always=tuple((key, None) for key in self.only_with),
            extensions=tuple(by_name(self.extensions)),
        )
        capabilities.check()
        return self._with_formats(capabilities)

    def _features(self) -> set[str]:
        """What its layout, its keywords and its options say that it takes."""
        taken = LAYOUTS[self.layout].features(self.keywords)
        taken.add(one_of("align", self.align, ("br", "tl")))
        for feature in features.ALL:
            taken.update(self._words_taken(feature))
        if self.graph:
            taken.add("graph")
        if self.always_causal:  # so it needs no keyword to be told
            taken.add("causal")
            taken -= {"noncausal", "lookahead"}
        if taken.isdisjoint(("mask", "bias")) or LAYOUTS[self.layout].merges:
            taken.discard("rank")
        if not self.gqa:
            taken.discard("gqa")
        if taken.isdisjoint(("bias", "sinks")):  # then a backward pass has nothing more to differentiate
            taken.discard("learned")
        return taken.difference(self.lacks)

    def _words_taken(self, feature: Feature) -> Iterable[str]:
        if feature.option:
            return feature.words if getattr(self, feature.option) else ()
        if not feature.keywords or feature.keywords[0] not in self.keywords:
            return ()
        locked = {word for keyword, word in feature.unlocks.items() if keyword not in self.keywords}
        return feature.words.keys() - locked

    def attend(self, tensors: Sequence[Tensor], options: Mapping[str, Any]) -> Returned:
        of_extension = (
            {name: x for name, x in options.items() if name not in signature.KEYWORDS} if self.extensions else {}
        )
        function = self.function
        if self.ranks:
            function = across_ranks(function, ranks=self.ranks, split=str(self.split), layout=self.layout)
        return function(*tensors, **self.arguments(options), **of_extension)

    def arguments(self, options: Mapping[str, Any]) -> dict[str, Any]:
        given = super().arguments(options)
        for keyword in self._off_by_default:
            if given[keyword] is None:
                del given[keyword]
        return given

    def _declines(self, own_limits: Callable[[Case], str | None], case: Case) -> str | None:
        reason = LAYOUTS[self.layout].declines(self.keywords, case) or own_limits(case)
        if reason and not isinstance(reason, str):
            raise InputError(f"declines must return the reason as text, or None; it returned {reason!r}")
        return reason or None

    def for_graph(self, case: Case, /) -> Backend:
        further = self.in_graph(case)
        if not further:
            return self
        return self.with_options(function=partial(self.function, **further))

    def differentiates(self, case: Case) -> bool:
        if self.backward_on:
            return bool(self.backward_on(case))
        return self.backward


def _several(values: Any) -> tuple[Any, ...]:
    """An option that takes several values also takes one alone."""
    if isinstance(values, Iterable) and not isinstance(values, str):
        return tuple(values)
    return (values,)


def _sizes(option: str, values: Iterable[int] | None) -> tuple[int, ...] | None:
    if values is None:
        return None
    sizes = _several(values)
    if not sizes or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise InputError(f"{option} takes positive whole numbers, or None for any, not {values!r}")
    return sizes


def _pairs(heads: Any) -> tuple[Any, ...] | None:
    """Lists become tuples. `Capabilities.check` says what is wrong with anything that is no pair."""
    if heads is None:
        return None
    return tuple(tuple(pair) if isinstance(pair, list) else pair for pair in _several(heads))


_OPTIONS = [option.name for option in fields(Kernel) if option.name not in ("function", "backward_on")]
_PRIVATE = ("about", "graph", "in_graph", "scratch_bytes", "lacks", "conflicts", "only_with")
_PUBLIC = [name for name in _OPTIONS if name not in _PRIVATE]
_SWITCHES = [option.name for option in fields(Kernel) if option.type in (bool, bool | None)]
# The options that are functions, with what each is called on.
_CALLED_ON = {"declines": "the case", "variant": "the case", "refuses": "the exception", "backward_on": "the case"}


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
    freed_pages: bool = False,
    mask_ranks: bool = True,
    deterministic: bool = False,
    batch_invariant: bool = False,
    head_dims: Iterable[int] | None = None,
    page_sizes: Iterable[int] | None = None,
    heads: Iterable[tuple[int, int]] | None = None,
    length_multiple: int = 1,
    max_length: int | None = None,
    self_attention: bool = False,
    always_causal: bool = False,
    ranks: int | None = None,
    split: str = "contiguous",
    backward: bool | Callable[[Case], bool] = False,
    precision: str = "fp32",
    kv_format: object = None,
    declines: Callable[[Case], str | None] | None = None,
    refuses: Callable[[Exception], bool] | None = None,
    variant: Callable[[Case], Hashable | None] | None = None,
    extensions: Iterable[Callable[[Case, Random], Extension | None]] = (),
) -> Callable[[Function], Function]: ...
def kernel(function: Any = None, /, **options: Any) -> Any:
    """Declares a function `(q, k, v, *, keywords) -> (out, lse)` as a backend, and returns it unchanged.

    docs/your-kernel.md lists the keywords and options.

    >>> @kernel(layout="bhsd", align="tl", dtypes=("bf16",))
    ... def attend(q, k, v, *, scale, causal):
    ...     return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale, is_causal=causal)
    """
    checked = _checked_options(options)
    if function is not None and not callable(function):
        raise InputError(f"@kernel takes its options by keyword, as in @kernel(name={function!r})")

    def declare(function: Function) -> Function:
        made = Kernel(function=function, **checked)
        _check_layout(made)
        declared.append(made)
        return function

    return declare if function is None else declare(function)


def _checked_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Kernel` that the options stand for."""
    options = dict(given)
    for name in options:
        if name not in _OPTIONS:
            raise unknown("@kernel option", name, _PUBLIC)

    if callable(options.get("backward")):
        options["backward_on"] = options["backward"]
        options["backward"] = True

    for name in _SWITCHES:
        if not isinstance(options.get(name, False), bool):
            raise InputError(f"{name} takes True or False, not {options[name]!r}")

    for name, argument in _CALLED_ON.items():
        function = options.get(name)
        if function is None:
            options.pop(name, None)
        # A class is callable too, and refuses=ValueError would turn every exception into a refusal.
        elif inspect.isclass(function) or not signature.takes_arguments(function, 1):
            raise InputError(f"{name.removesuffix('_on')} takes a function of {argument}, not {function!r}")
    return options


def _check_layout(made: Kernel) -> None:
    layout = LAYOUTS[made.layout]
    for keyword in layout.required:
        if keyword not in made.keywords:
            raise InputError(f'kernel {made.name!r}: layout="{made.layout}" needs the keyword {keyword}')
    if layout.merges and made.extensions:
        raise InputError(f"kernel {made.name!r}: a merge op takes no extensions")
    if layout.merges and made.backward:
        raise InputError(f"kernel {made.name!r}: the backward pass of a merge op is not tested; leave it out")
