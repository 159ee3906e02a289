"""What a watcher saw. That is a worker of its own, which calls the kernel beside guard pages or under a sanitizer.

These hold facts alone. The clauses turn them into findings.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from attn_conformance.backends.guard_pages import Side
from attn_conformance.reports.records import Reason

# A tensor and a side of it. All scratch counts as one tensor, since nothing tells its pieces apart between cases.
Edge = tuple[str, Side]


class Overrun(NamedTuple):
    tensor: str
    side: Side
    size: int  # of the tensor's storage
    during: str  # the pass
    written: int = 0  # how many bytes away a write was seen; 0 for a read
    hidden: bool | None = None  # by torch's rounding of allocations; None on the CPU, where it does not round


@dataclass(frozen=True, kw_only=True)
class AtGuards:
    """How the calls beside guard pages went. With every field at its default, they showed no fault."""

    tool: ClassVar[str] = "guard pages"

    overrun: Overrun | None = None
    far_fault: str = ""  # how a call died that had a wide margin around each tensor, and no guard
    spared: tuple[Edge, ...] = ()  # these had no guard
    unwatched: tuple[str, ...] = ()  # results in memory that could be given no canaries
    inconclusive: str = ""  # why the calls prove nothing
    reason: Reason | None = None  # the same, for programs


@dataclass(frozen=True, kw_only=True)
class UnderSanitizer:
    tool: str  # of compute-sanitizer, such as "memcheck"
    faults: tuple[list[str], ...] = ()  # the lines of each report on the kernel
    troubles: tuple[list[str], ...] = ()  # the lines of each report on the sanitizer's own failure


Sighting = AtGuards | UnderSanitizer
