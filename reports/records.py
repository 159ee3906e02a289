"""The records of a results file. `results.schema.json` describes the same shapes for other tools."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from attn_conformance.cases.compat import StrEnum
from attn_conformance.reports.clauses import PROPERTIES, Clause

FORMAT = 2


class Outcome(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    CRASH = "crash"
    TIMEOUT = "timeout"
    RAISED = "raised"
    UNSTABLE = "unstable"
    REFUSED = "refused"
    UNSUPPORTED = "unsupported"
    ERROR = "error"
    VARIES = "varies"  # a property that the kernel does not claim, and does not have
    UNJUDGED = "unjudged"  # the kernel answered, and the suite cannot tell whether it is right


# The kernel broke the clause. `error` is not among them: it is the adapter's or the suite's fault.
BROKEN = frozenset({Outcome.FAIL, Outcome.CRASH, Outcome.TIMEOUT, Outcome.RAISED, Outcome.UNSTABLE})
DIED = frozenset({Outcome.CRASH, Outcome.TIMEOUT, Outcome.RAISED})
DECLINED = frozenset({Outcome.REFUSED, Outcome.UNSUPPORTED})

NONE_IS_ENOUGH = "none is enough"  # the `fixup` of a merge that no fix-up saved
UNBOUNDED = 1e6  # the `error` of a NaN, of an infinity, and of anything larger than this


class Reason(StrEnum):
    """What qualifies a verdict, where a program must know. Nothing reads a message to find that out."""

    NO_LSE = "no-lse"
    NO_BACKWARD = "no-backward"
    DETACHED_LSE = "detached-lse"
    ONLY_MERGES = "only-merges"
    TOO_LARGE = "too-large"
    UNGUARDED = "unguarded"
    WHOLE_WORDS = "whole-words"
    SAMPLED = "sampled"
    BLUNT = "blunt"
    UNKNOWN_CHOICE = "unknown-choice"
    OUT_OF_MEMORY = "out-of-memory"
    MEMORY_FAULT = "memory-fault"
    DAMAGED_HEAP = "damaged-heap"
    # The tool of compute-sanitizer that found the fault.
    MEMCHECK = "memcheck"
    RACECHECK = "racecheck"
    INITCHECK = "initcheck"

    @property
    def phrase(self) -> str:
        """The words that a message is built on."""
        return _PHRASES[self]


SANITIZER_TOOLS = (Reason.MEMCHECK, Reason.RACECHECK, Reason.INITCHECK)
_PHRASES = {
    Reason.NO_LSE: "returns no LSE",
    Reason.NO_BACKWARD: "has no backward pass",
    Reason.DETACHED_LSE: "its LSE is detached",
    Reason.ONLY_MERGES: "only merges states",
    Reason.TOO_LARGE: "does not fit the device",
    Reason.UNGUARDED: "no guard was set",
    Reason.WHOLE_WORDS: "its index tensors were on 16 bytes",
    Reason.SAMPLED: "judged on a sample",
    Reason.BLUNT: "on these inputs the budget is too wide to tell right from wrong",
    Reason.UNKNOWN_CHOICE: "what the kernel drew at random cannot be told",
    Reason.OUT_OF_MEMORY: "memory ran out",
    Reason.DAMAGED_HEAP: "malloc found its own records overwritten",
    Reason.MEMORY_FAULT: "the call touched memory that is not mapped",
    **{tool: f"compute-sanitizer's {tool}" for tool in SANITIZER_TOOLS},
}


class Kind(StrEnum):
    BUG = "bug"
    CONVENTION = "convention"
    UNDOCUMENTED = "undocumented"


@dataclass(frozen=True, slots=True)
class Known:
    """The known deviation that covers a failure. A user's own needs only a reason; a shipped one has every field."""

    kind: Kind
    reason: str
    link: str | None = None
    fault: str = ""  # a name, shared by the entries that are one fault
    title: str = ""
    trigger: str = ""
    cause: str = ""  # where the fault lies in the library's source, if that was found
    sent: bool | None = None  # whether models or engines make such a call, and use its result
    senders: str = ""  # who does, or why nobody does
    seen: str = ""  # the earliest release that showed it, as "0.7.2", or as "cuDNN 9.19" for what lies underneath
    fixed: str = ""  # the first release that is known to be without it, in the same form
    confirm: str = ""  # its direct call in scripts/confirm/faults/

    @property
    def identity(self) -> Hashable:
        return self.fault or self

    @property
    def headline(self) -> str:
        return self.title or self.reason


@dataclass(frozen=True, slots=True)
class Element:
    """The first bad element. Values are text because JSON has no inf or NaN."""

    where: str
    expected: str
    actual: str


@dataclass(frozen=True, slots=True)
class Picture:
    """A grid over one head of one sequence, one character a cell, shrunk to fit when the sequence is long.

    A mask picture uses `#` (asked and attended), `.` (neither), `+` (attended, not asked), `-` (asked, not attended)
    and `?` (unreadable). An error picture uses `x` (outside the budget) and `.`.
    """

    kind: str  # "mask" or "errors"
    caption: str
    shape: tuple[int, int]  # before shrinking
    rows: tuple[str, ...]

    @property
    def shows_a_fault(self) -> bool:
        """A fault can leave the right keys attended with the wrong weights. Its mask picture then shows nothing."""
        return any(row.strip("#.") for row in self.rows)


@dataclass(frozen=True, slots=True)
class Verdict:
    backend: str
    case: str
    clause: Clause
    outcome: Outcome
    diagnosis: str | None = None
    family: str = ""
    message: str = ""  # what went wrong, or why the case was declined
    explanation: str = ""  # the diagnosis as a sentence
    ratio: float | None = None  # worst |error| / budget; the limit is 2
    element: Element | None = None
    follows: Clause | None = None  # the failure on the same case that this one is a consequence of
    known: Known | None = None
    # On a failed `merge`: the change to the LSE that made the merge right, or "none is enough".
    fixup: str | None = None
    # Only the smallest case so far of each kind of failure carries these two.
    picture: Picture | None = None
    script: str | None = None
    lse_dtype: str | None = None  # "bf16" or "fp16" if the LSE came back in 16 bits, which widens its budget
    reason: Reason | None = None
    error: float | None = None  # of a wrong result: its worst row's error, as a share of the right value
    catches: float | None = None  # of a pass: the smallest such error that would have failed
    measured: float | None = None  # of `output` under int8: the RMS error, as a share of the right value
    seconds: float = field(default=0.0, compare=False)  # what the case took, on the first of a backend's verdicts
    trial: str = ""  # how the script ended in a fresh process, or why there is no script

    @property
    def failure_kind(self) -> tuple[object, ...]:
        """Equal for the failures that make one finding."""
        return self.backend, self.clause, self.outcome, self.diagnosis, self.known


@dataclass(frozen=True, slots=True)
class FamilyAims:
    """How much of one family a backend was asked. Each case of the family is one aim."""

    family: str
    total: int
    asked: int  # as the case stands, or through a case fitted to what the backend takes
    why_lost: str = ""  # the commonest reason among the others, such as "takes no window"


@dataclass(frozen=True, slots=True)
class BackendInfo:
    name: str
    library: str
    version: str | None = None
    absent: str | None = None  # why it cannot run here
    device: str = ""  # "cpu", or the GPU's name
    arch: str = ""  # "cpu", or such as "sm90"
    entry_point: str = ""
    underneath: str = ""  # the kernel that does the work, where it is another library's
    private: bool = False  # the entry point is not public API
    lse_base: str | None = None  # as returned natively: "e" or "2"; None without LSE
    lse_layout: str = ""
    lse_dtype: str = ""
    path: str | None = None
    commit: str | None = None
    warnings: tuple[str, ...] = ()
    declares: tuple[str, ...] = ()  # what a user's kernel says it supports: selector terms, and "backward"
    precision: str = ""  # the arithmetic that it declares, which sets its budget; revision 1 did not record it
    unpicked: tuple[str, ...] = ()  # the kernels of its file that `--backend FILE.py:NAME` left out
    claims: tuple[Clause, ...] = ()  # the properties that it promises
    layout: str = ""  # as in `@kernel`; revision 1 did not record it
    aims: tuple[FamilyAims, ...] = field(default=(), compare=False)  # of the whole run, in each of its shards
    underneath_release: str = ""  # such as "cuDNN 9.19.0", where what lies underneath is released apart

    @property
    def built_in(self) -> bool:
        """Whether it is one of the suite's adapters rather than a user's kernel."""
        return bool(self.entry_point)

    @property
    def source(self) -> str:
        """What `--backend` takes for it. A user's kernel is found only through its file."""
        return f"{self.path or self.library}:{self.name}" if self.library.endswith(".py") else self.name

    @property
    def what_is_underneath(self) -> str:
        """Such as "cuDNN 9.19.0", or "PyTorch's memory-efficient kernel, in torch 2.11.0"."""
        if self.underneath_release.startswith(self.underneath):
            return self.underneath_release
        return ", in ".join(filter(None, (self.underneath, self.underneath_release)))

    def is_held_to(self, clause: Clause) -> bool:
        return clause not in PROPERTIES or clause in self.claims


@dataclass(frozen=True, slots=True)
class LayerInfo:
    """One kind of a model's layers. The family of each of its verdicts is `NAME/PHASE`."""

    name: str
    count: int
    terms: str  # a case id without its lengths and its dtype
    batch: int  # these two are the run's, except in an image encoder
    context: int


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    tp: int
    batch: int
    context: int
    dtypes: tuple[str, ...]
    layers: tuple[LayerInfo, ...]
    notes: tuple[str, ...] = ()  # what the cases leave out
    teams: tuple[tuple[str, ...], ...] = ()  # for each `--backend`, those it chose: they answer for the model together
    kv_dtype: str = "model"  # or "fp8", "fp8_e5m2" or a stored format


@dataclass(frozen=True, slots=True)
class Header:
    suite: str  # this package's version
    revision: int  # of the corpus, budget and diagnoses
    started: str  # ISO 8601, UTC
    backends: tuple[BackendInfo, ...]
    command: str = "run"  # or "fuzz"
    profile: str | None = None
    # What narrowed the run: "model", "case", "family", "clause" and "pytest", with values; or the fuzzer's "seed".
    filters: dict[str, list[str]] = field(default_factory=dict)
    shard: tuple[int, int] | None = None  # I of N, counted from 1
    cases: int = 0  # planned, in this shard
    machine: dict[str, str] = field(default_factory=dict)  # python, torch, platform, driver
    format: int = FORMAT
    model: ModelInfo | None = None

    @property
    def selection(self) -> tuple[object, ...]:
        """Equal for two runs that were asked for the same cases."""
        return self.command, self.revision, self.profile, self.model, self.filters, self.shard


@dataclass(frozen=True, slots=True)
class Compiled:
    kernels: int = 0
    seconds: float = 0.0  # summed over the workers, which compile side by side

    def __add__(self, other: "Compiled") -> "Compiled":
        return Compiled(self.kernels + other.kernels, self.seconds + other.seconds)

    def rounded(self) -> "Compiled":
        return Compiled(self.kernels, round(self.seconds, 1))


@dataclass(frozen=True, slots=True)
class Closing:
    """The last record. A run without it is partial."""

    finished: str
    cases: int
    # Backends that the run gave up on, with the reason. Their verdicts are incomplete.
    abandoned: dict[str, str] = field(default_factory=dict)
    stopped_at: str | None = None  # the red case at which `--fail-fast` ended the run
    compiled: Compiled = Compiled()
