"""The adapter interface."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from attn_conformance.backends import formats, signature
from attn_conformance.backends.layouts import LAYOUTS
from attn_conformance.cases import Capabilities, Case, features
from attn_conformance.cases.case import DTYPES
from attn_conformance.cases.user_input import InputError, one_of

Returned = Tensor | tuple[Tensor, Tensor | None]

PRECISIONS = ("fp32", "tf32", "scores16", "int8")


class Unsupported(Exception):
    """Raised by a kernel function to decline a case that its entry point cannot express."""


@dataclass(frozen=True)
class Library:
    name: str
    module: str  # importing it shows that the library works here
    distributions: tuple[str, ...] = ()  # where to read the version, if the module's is not its own
    install: str = ""
    check: Callable[[], None] | None = None  # raises if the import succeeded and the kernels are still missing
    environment: tuple[tuple[str, str], ...] = ()  # defaults to set before the import
    prebuilt: tuple[str, ...] = ()  # modules of compiled kernels that can shadow a checkout
    compiles_each_shape: bool = False  # so its cases are shared among several workers
    oldest: str = ""  # the first release that takes the adapter's arguments
    gate_variants: int | None = None  # as many as `gate` has time to compile for one row, if that is few
    written_for: tuple[str, ...] = ()  # as MAJOR.MINOR, for a library that moves its modules between releases
    locate: Callable[[], tuple[Path, str]] | None = None  # for a shared library, with no module: its file and version


@dataclass(frozen=True)
class About:
    """What a report says of a backend."""

    library: Library | None = None
    entry_point: str = ""
    underneath: str | Callable[[], str] = ""
    private: bool = False
    lse_layout: str = ""  # as returned natively; empty if there is no LSE
    lse_dtype: str = "fp32"
    caveat: str = ""  # a warning that goes with all its results


class Backend(ABC):
    """One entry point of one library. An adapter translates and never repairs; see docs/your-kernel.md.

    This is all that the suite knows of a kernel, whether `@kernel` made it or a user wrote the subclass.
    """

    name: str
    device: str | None = None  # None: CUDA where there is a GPU, else the CPU
    layout: str = "bshd"
    capabilities: Capabilities = Capabilities()
    lse_base: str = "e"
    precision: str = "fp32"
    kv_format: Any = None  # a name or a `KVFormat`, or several
    backward: bool = False
    deterministic: bool = False
    batch_invariant: bool = False
    ranks: int | None = None  # these two are for `@kernel` to set
    split: str | None = None
    about: About = About()
    extensions: Sequence[Callable[..., Any]] = ()

    @abstractmethod
    def attend(self, tensors: Sequence[Tensor], options: Mapping[str, Any]) -> Returned:
        """Calls the kernel on `(q, k, v)`, and returns `(out, lse)` or `out` as the kernel gave them."""

    def declines(self, case: Case, /) -> str | None:
        """Why the entry point cannot express `case`, for limits that `capabilities` cannot state."""
        return None

    def differentiates(self, case: Case) -> bool:
        return self.backward

    def scratch_bytes(self, case: Case, /) -> int:
        """What a call holds beyond its inputs and results, if that grows faster than they do."""
        return 0

    def for_graph(self, case: Case, /) -> "Backend":
        """The backend for the calls before, in and after one capture of a CUDA graph."""
        return self

    def refuses(self, error: Exception, /) -> bool:
        """Whether `error` comes from one of the library's deliberate argument checks."""
        return False

    def variant(self, case: Case, /) -> Hashable | None:
        """For kernels compiled on demand: a key shared by the cases that one compilation serves."""
        return None

    # A subclass need not define anything below. Each is cached and not a plain property, so that `Kernel` can set it.

    @cached_property
    def compiles(self) -> bool:
        """Whether it compiles variants on demand."""
        return type(self).variant is not Backend.variant

    @property
    def lists_dtypes(self) -> bool:
        """Whether its dtypes were stated, where the default is all of them."""
        return self.capabilities.dtypes is not DTYPES

    @cached_property
    def keywords(self) -> tuple[str, ...]:
        """Those that `function` takes."""
        layout = LAYOUTS[self.layout]
        return () if layout.merges else (*features.BY_KEYWORD, *layout.all_keywords)

    @cached_property
    def function(self) -> Callable[..., Returned]:
        """The kernel as a repro script calls it: with the tensors, and with `arguments` by keyword."""
        return lambda *tensors, **options: self.attend(tensors, options)

    def arguments(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a call's options that `function` is given."""
        return {keyword: options[keyword] for keyword in self.keywords}

    @cached_property
    def required_arguments(self) -> tuple[str, ...]:
        """The parameters that only an extension can give, and that have no default."""
        own = signature.own_parameters(self.function, LAYOUTS[self.layout]) if self.extensions else {}
        return tuple(name for name, parameter in own.items() if parameter.default is parameter.empty)

    def check_options(self) -> None:
        """Raises an InputError for an option that is none of its choices, and spells the others as the suite does."""
        self._check_choices()
        self.capabilities = self._with_formats(self.capabilities)

    def _check_choices(self) -> None:
        self.layout = one_of("layout", self.layout, LAYOUTS)
        self.precision = one_of("precision", self.precision, PRECISIONS)
        self.lse_base = one_of("lse_base", self.lse_base, ("e", "2"))

    def _with_formats(self, domain: Capabilities) -> Capabilities:
        if self.kv_format is None:  # and a GPU need not be looked for
            return domain
        domain = formats.with_formats(domain, self.kv_format, self.device)
        if self.backward and None not in domain.kv_formats:
            raise InputError("only the forward pass is judged on a stored format; leave out backward")
        return domain

    def with_options(self, **options: Any) -> "Backend":
        """The same kernel under another `align`, dense `layout`, `lse_base` or `precision`, or without `backward`."""
        other = copy.copy(self)
        vars(other).update(options)
        if "align" in options:
            unaligned = self.capabilities.features - {"br", "tl"}
            other.capabilities = replace(self.capabilities, features=unaligned | {options["align"]})
        if options.get("backward") is False:
            vars(other)["differentiates"] = lambda case: False
        return other
