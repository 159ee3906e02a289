"""`Rule`: how one clause is judged. `Step`: a call, or group of calls, that a clause needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum, auto
from typing import Any

from attn_conformance.backends.base import Backend
from attn_conformance.backends.caller import Caller
from attn_conformance.cases import Case
from attn_conformance.cases.problem import Problem, Results
from attn_conformance.cases.recipes import Assignment
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.diagnosis import UNEXPLAINED, Symptoms
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.findings import Diagnosis, Finding, Lead
from attn_conformance.measure.misses import Measure, Miss
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Picture, Reason


class Stage(IntEnum):
    """A crash loses the steps after it, so the likeliest to crash come last."""

    OWN_CALL = auto()
    RIGHT_AFTER = auto()
    OTHER_INPUTS = auto()
    HOSTILE = auto()
    SPOT_CHECK = auto()


@dataclass(frozen=True)
class Replay:
    """How a repro script makes a step's call."""

    changes: Sequence[Assignment] = ()  # to the problem's tensors
    case: Case | None = None  # in place of the one asked
    _: KW_ONLY
    fill: float = 0.0  # of storage that the call does not own
    loss: str = ""  # "out" or "lse", for a backward pass that is made whatever result is looked at
    calls: int = 1
    earlier: Callable[[Backend, Case], Sequence[Case]] = lambda backend, case: ()  # other calls that come first
    dirty_memory: bool = False
    watch_inputs: bool = False
    sanitizer: tuple[str, ...] = ()  # compute-sanitizer's options; on the CPU, guard pages stand in for it
    busy_stream: str = ""  # the call is on a side stream, and this one, "side" or "default", is kept busy
    graph: str = ""  # the call is captured with other "values", or other "lengths" too
    same_bits: str = ""  # a plain call comes first, and must agree with "repeats" or with the call after "changes"
    learned: bool = False  # the gradient of the bias or the sinks is taken too
    cache: bool = False  # the cache is read back
    kept_set: str = ""  # the diagnosis to look for in dropout's kept set


@dataclass(frozen=True)
class Step:
    name: str
    run: Callable[[Caller], Results]
    _: KW_ONLY
    stage: Stage = Stage.OTHER_INPUTS
    when: Callable[[Caller], object] = lambda caller: True
    during: str = ""  # starts the message if the step does not return
    main: bool = False  # its results are those of the problem's own call
    always: bool = False  # it runs even if its clause is not asked for
    merges: bool = False  # it is for merge ops, which get no other step
    replay: Callable[[Case, Problem, tuple[int, ...]], Replay] = lambda case, problem, which: Replay()


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Something that a problem leaves to the kernel, and that the clause's steps find out."""

    is_open: Callable[[Problem], bool]
    made: Callable[[Problem, Answer], Problem | None]  # the problem as the kernel solved it, if that can be told
    unknown: str  # the message of the clauses that cannot be judged otherwise


@dataclass(frozen=True, kw_only=True)
class Rule:
    applies: Callable[[Expected], object]  # whether the problem exercises the clause
    measure: Callable[[Comparison], Measure]
    diagnose: Callable[[Symptoms, Miss], Diagnosis] = lambda symptoms, miss: UNEXPLAINED
    needs: tuple[str, ...] = ()  # main results, without which the clause is `unsupported`
    steps: tuple[Step, ...] = ()
    observed: Callable[[Answer], object] = lambda answer: True  # whether enough of the steps ran to tell
    follows: tuple[Clause, ...] = ()  # the clauses whose failure can cause this one's, the likeliest first
    of_merge_ops: bool = False  # it holds for them too
    takes_its_causes_name: bool = False  # when it follows from another failure, it has no evidence of its own
    of_numbers: bool = True  # a pass has a smallest error that it would have caught
    # The message where some results could not be judged, with a place for their names.
    if_blunt: str = Reason.BLUNT.phrase + ": zeros in {} would pass; try ordinary logits and values, or a wider dtype"
    choice: Choice | None = None
    whatever_the_choice: bool = False  # it can be judged even where a kernel's `Choice` cannot be told
    # By the tool of a watcher: what its `Sighting` says of the clause, or None if it says nothing.
    watchers: Mapping[str, Callable[[Any], Finding | None]] = field(default_factory=dict)
    picture: Callable[[Caller, Lead], Picture] | None = None  # draws a failure, with further calls of the kernel
    scripted: str = ""  # the step that a script takes where nothing failed; by default the problem's own call
