"""What a supervisor and its worker say to each other. A request's type parameter is what it is answered with."""

import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Struct

from attn_conformance.backends.memory import ran_out
from attn_conformance.cases import Case
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.tailoring import Wanted
from attn_conformance.measure.answer import Answer, Bytes, Stop
from attn_conformance.measure.findings import Findings, Lead
from attn_conformance.measure.sightings import AtGuards, Edge, Overrun
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Compiled, Outcome, Picture, Reason
from attn_conformance.runner.describe import Description
from attn_conformance.runner.fitting import Fit

T = TypeVar("T")
# 700 is the driver's number for an illegal address.
_MEMORY_FAULT = re.compile("illegal memory access|illegal address|CUDA error 700|SIGSEGV|SIGBUS", re.IGNORECASE)
# How glibc ends a process, often long after a write past an allocation on the CPU.
_DAMAGED_HEAP = re.compile(r"(malloc|free|realloc|munmap_chunk|malloc_consolidate)\(\): |corrupted |double free")


def stop_of(outcome: Outcome, said: str) -> Stop:
    """For an exception or a death. Libraries and drivers give the cause only in words, so those are read here, once."""
    if ran_out(said):
        return Stop(outcome, said, Reason.OUT_OF_MEMORY)
    if _MEMORY_FAULT.search(said):
        return Stop(outcome, said, Reason.MEMORY_FAULT)
    if _DAMAGED_HEAP.search(said):
        return Stop(outcome, said, Reason.DAMAGED_HEAP)
    return Stop(outcome, said)


class Surroundings(NamedTuple):
    """As they were when the run began: under pytest, a user's fixture may have changed them since."""

    folder: Path
    path: list[str]
    environment: dict[str, str]


class Request(Struct, Generic[T]):
    pass


class Load(Request[list[str]]):
    """Answered with the names of the backends that the worker's source defines."""

    prepare: tuple[str, ...]  # the backends whose library and device are to be set up


class GetReady(Request[None]):
    """For a worker with no source: does ahead of time what the first call of any kernel would."""

    on_gpu: bool


class Adopt(Request[list[str]]):
    """Gives a worker with no source one, in place of `Load`."""

    source: str
    surroundings: Surroundings
    prepare: tuple[str, ...]


class Describe(Request[Description]):
    name: str


class Variants(Request[dict[Hashable, list[Case]]]):
    """The cases that the backend runs, by the variant that they would compile, each smallest first."""

    name: str
    cases: list[Case]


class FitTo(Request[None]):
    """Learns each backend's domain, and fits the tiers to it. Answered with a `FitFound` for each, in order."""

    names: list[str]
    tiers: Sequence[Sequence[Wanted]]
    fatal: dict[str, list[str]]  # by backend: the probes that ended a process, which are not made again
    not_called: set[str]  # the backends that have ended too many to be probed at all
    few_variants: bool = False  # as the profile `gate` asks


class FreeGpuMemory(Request[int | None]):
    pass


class Attempt(Request[int]):
    """Calls the kernel. Answered, after a note on each step, with the bytes that the process then holds."""

    name: str
    case: Case
    clauses: tuple[Clause, ...] = ()
    overrides: dict[str, Any] = {}  # options of `@kernel`
    fatal: dict[str, Stop] = {}  # steps that are known to end the process, and are not run again
    declined: dict[str, Stop] = {}  # steps that are left out, with what stands for their results
    problem: Problem | None = None  # in place of the case's own; its results come back whatever its size
    compilers: int | None = None  # the most that a build may run at once


class Guarded(Struct):
    seen: AtGuards
    mapped_bytes: int


class Bounds(Request[Guarded]):
    """Calls the kernel with canaries and then, if they show no write, with guards."""

    name: str
    case: Case
    backward: bool  # that pass returned in the case's own worker
    spared: tuple[Edge, ...]  # these get no guard
    tight: bool  # see `Guards.tight`
    whole_words: bool = False  # see `Guards.whole_words`
    locate: bool = False  # guard one edge at a time
    only: Edge | None = None  # and no other
    controls: int = 0  # further calls with no guard, which come first


class PlainCall(Request[None]):
    """Calls the kernel once, for a sanitizer to watch."""

    name: str
    case: Case
    backward: bool


class Judge(Request[list[Findings]]):
    case: Case
    clauses: tuple[Clause, ...]
    answers: list[Answer]


class Illustrate(Request[Picture]):
    """Draws a failure, for a clause whose picture takes further calls of the kernel."""

    name: str
    case: Case
    clause: Clause
    lead: Lead


class Script(Request[str]):
    name: str
    case: Case
    lead: Lead | None  # None where nothing failed
    clause: Clause | None
    title: str = ""
    saved: str = ""  # the file beside the script that holds the inputs, where they are not the case's own
    overrides: dict[str, Any] = {}
    standalone: bool = False  # it holds a copy of a user's kernel, where it would load their file
    hang_seconds: float = 0.0  # for a call that did not return: how long the script waits
    earlier: tuple[Case, ...] = ()  # calls that the script makes first


class RunScript(Request[str]):
    """Answered with the exception that ended the script, or with nothing if it passed."""

    script: Path
    source: str  # of its kernel


class Began(Struct):
    step: str
    slow: bool  # it may compile, or is our own work, so `--timeout` does not hold


class Gave(Struct):
    step: str
    main: bool
    results: Bytes


class Stopped(Struct):
    step: str
    stop: Stop


class Judged(Struct):
    """Sent in place of the results of a large case."""

    findings: Findings


class FitFound(Struct):
    name: str
    fit: Fit


class HasCompiled(Struct):
    compiled: Compiled


class MayWait(Struct):
    """From here on, a call that never returns declines its step for this reason. None ends that."""

    why: str | None


class StillDelayed(Struct):
    """The call waits behind a delay that a check made, so its time limit starts anew."""


class GuardsSet(Struct):
    """The next call has guards."""

    overrun: Overrun | None  # what it has done if it does not return; None if several edges are guarded


class Done(Struct):
    value: Any


class Failed(Struct):
    message: str


Note = Began | Gave | Stopped | Judged | FitFound | HasCompiled | MayWait | StillDelayed | GuardsSet | Done | Failed
# The steps of `Began` that are no kernel's.
JUDGING = "judging"
FITTING = "fitting"
