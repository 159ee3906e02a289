"""The adapter interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from attn_conformance.cases import Capabilities, Case

Returned = Tensor | tuple[Tensor, Tensor | None]

PRECISIONS = ("fp32", "tf32", "scores16")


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
    written_for: tuple[str, ...] = ()  # as MAJOR.MINOR, for a library that moves its modules between releases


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
    """One entry point of one library. An adapter translates and never repairs; see docs/your-kernel.md."""

    name: str
    device: str | None = None  # None: CUDA where there is a GPU, else the CPU
    layout: str = "bshd"
    capabilities: Capabilities = Capabilities()
    lse_base: str = "e"
    precision: str = "fp32"
    backward: bool = False
    deterministic: bool = False
    batch_invariant: bool = False
    about: About = About()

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
