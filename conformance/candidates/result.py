"""What `check_kernel` returns. It is plain data, so it can be pickled, and it outlives the workers."""

from dataclasses import dataclass, field

from attn_conformance.reports.causes import Cause, title_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.error_sizes import error_words
from attn_conformance.reports.records import Outcome, Verdict
from attn_conformance.reports.text import abridged, one_line

_SHORT_REASON = 200  # characters


@dataclass(frozen=True, kw_only=True)
class KernelCause:
    """One fault, however many cases and clauses it breaks.

    >>> cause = check_kernel(attend).causes[0]
    >>> cause.clause, cause.diagnosis, cause.case
    (<Clause.EMPTY_LSE: 'empty-lse'>, 'lse-plus-inf', 'q=3,kv=0,h=2,d=64,dtype=bf16')
    >>> Path("repro.py").write_text(cause.script)
    """

    backend: str  # the kernel's name
    clause: Clause  # the one that shows the fault best
    outcome: Outcome
    diagnosis: str | None  # an id such as "lse-plus-inf"; None for a call that did not return
    reason: str  # one line
    case: str  # the id of the smallest case that shows it
    worst_case: str | None  # that of the case with the largest error, if an error was measured
    error: float | None  # there, as a share of the right value
    message: str = field(repr=False)  # all that was seen on the smallest case
    script: str | None = field(repr=False)  # a program that makes the failing call, and fails
    verdicts: list[Verdict] = field(repr=False)  # the smallest case first

    @classmethod
    def of(cls, cause: Cause) -> "KernelCause":
        smallest = cause.smallest
        worst = cause.worst
        verdicts = [verdict for part in cause.parts for verdict in part.verdicts]
        said = abridged(one_line(title_of(smallest)), _SHORT_REASON)
        reason = f"`{smallest.clause}` {smallest.outcome} on {smallest.case}: {said}"
        if worst and worst.error:
            reason += f"; at worst {error_words(worst.error)}"
        return cls(
            backend=smallest.backend,
            clause=smallest.clause,
            outcome=smallest.outcome,
            diagnosis=smallest.diagnosis,
            reason=reason,
            case=smallest.case,
            worst_case=worst.case if worst else None,
            error=worst.error if worst else None,
            message=smallest.message,
            script=next((verdict.script for verdict in verdicts if verdict.script), None),
            verdicts=verdicts,
        )

    @property
    def cases(self) -> list[str]:
        return list(dict.fromkeys(verdict.case for verdict in self.verdicts))

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True, kw_only=True, repr=False)
class KernelResult:
    """The gate's ruling on a kernel. `str()` gives what the command line would print, and `bool()` gives `ok`."""

    exit_status: int  # as of the command line: 0 for green, 1 for red, and 2 for no verdict
    text: str
    causes: list[KernelCause] = field(default_factory=list)  # those that make it red, the gravest first
    known: list[KernelCause] = field(default_factory=list)  # those that the expectations excuse
    verdicts: list[Verdict] = field(default_factory=list)  # one for each clause on each case
    problems: list[str] = field(default_factory=list)  # why there is no verdict, or why it is red without a cause
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.exit_status == 0

    @property
    def reason(self) -> str:
        """Why it is not ok, in one line. Empty if it is."""
        if self.problems and (self.exit_status == 2 or not self.causes):
            return self.problems[0]
        return self.causes[0].reason if self.causes else ""

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        last_line = self.text.rpartition("\n")[2]
        return f"<KernelResult {last_line}{self.reason and f'; {self.reason}'}>"
