"""`Result`: what became of one check of a user's tensors, and how it reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from attn_conformance.cases.compat import StrEnum
from attn_conformance.measure.findings import Findings
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BROKEN, UNBOUNDED, Outcome, Verdict
from attn_conformance.reports.text import one_line


class Status(StrEnum):
    """From the best to the worst. The three in the middle are the ways of not being judged."""

    RIGHT = "right"
    UNPROVEN = "unproven"
    OVERFLOW = "overflow"
    BAD_INPUTS = "bad-inputs"
    WRONG = "wrong"

    @property
    def gravity(self) -> int:
        return list(Status).index(self)

    @property
    def exit_status(self) -> int:
        return {Status.RIGHT: 0, Status.WRONG: 1}.get(self, 2)


_HEADLINES = {
    Status.RIGHT: "the kernel is right",
    Status.UNPROVEN: "the kernel could not be judged in full",
    Status.OVERFLOW: "the right answer does not fit the dtype",
    Status.BAD_INPUTS: "the inputs were already bad",
    Status.WRONG: "the kernel is wrong",
}
_ADVICE = {
    Status.OVERFLOW: "not judged: the results that overflow; scale the inputs or dout down, or take a wider dtype",
    Status.BAD_INPUTS: "not judged: the results that these inputs reach; look for the fault in what made them",
}


@dataclass(frozen=True, repr=False)
class Result:
    """It is true if it is `ok`, and prints as a report.

    >>> result = check_attention(2 * out, q, k, v)
    >>> result.ok, str(result.status), str(result.verdicts["output"].outcome)
    (False, 'wrong', 'fail')
    """

    status: Status
    call: str  # its shapes and keywords, in the terms of a case id
    findings: Findings = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    layer: str = ""  # its name in the model, where a model was watched

    @property
    def verdicts(self) -> Mapping[Clause, Verdict]:
        """For each clause that the call exercises, by its name, such as `verdicts["output"]`."""
        return {clause: finding.verdict("", self.call, clause) for clause, finding in self.findings.items()}

    @property
    def ok(self) -> bool:
        """Whether every result was judged, and is right."""
        return self.status == Status.RIGHT

    def __bool__(self) -> bool:
        return self.ok

    @property
    def failures(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts.values() if verdict.outcome in BROKEN]

    @property
    def ratio(self) -> float:
        """The worst finite error of any element, over its budget. The limit is 2."""
        return max((verdict.ratio or 0.0 for verdict in self.verdicts.values()), default=0.0)

    def with_notes(self, *notes: str) -> "Result":
        return replace(self, notes=(*self.notes, *notes))

    def leaving_unjudged(self, what: str) -> "Result":
        """`what` names a result that was not judged, and says what to do. A failure elsewhere still stands."""
        status = Status.UNPROVEN if self.ok else self.status
        return replace(self, status=status).with_notes(f"not judged: {what}")

    def __repr__(self) -> str:
        place = f" in {one_line(self.layer)}" if self.layer else ""
        lines = [f"{_HEADLINES[self.status]}{place} on {self.call}"]
        for verdict in self.failures:
            lines += _failure_lines(verdict)
        passes = []
        for verdict in self.verdicts.values():
            if verdict.outcome == Outcome.PASS:
                passes.append(_pass_words(verdict))
            elif verdict.outcome not in BROKEN:
                lines.append(f"`{verdict.clause}` was not judged: {one_line(verdict.message)}")
        if passes:
            lines.append("; ".join(passes))
        lines += map(one_line, self.notes)
        if self.status in _ADVICE:
            lines.append(_ADVICE[self.status])
        return "\n  ".join(lines)


def _percent(share: float) -> str:
    return f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def _failure_lines(verdict: Verdict) -> list[str]:
    lines = [f"`{verdict.clause}` {verdict.outcome}: {one_line(verdict.message)}"]
    if verdict.error is not None and verdict.error < UNBOUNDED:  # of a NaN, the message says all
        lines.append(f"  size: the worst row is off by {_percent(verdict.error)} of the right value")
    if verdict.measured is not None and verdict.measured < UNBOUNDED:
        lines.append(f"  measured error: {_percent(verdict.measured)} RMS")
    if verdict.diagnosis:
        follows = f"; follows from `{verdict.follows}`" if verdict.follows else ""
        lines.append(f"  diagnosis: {verdict.explanation} [{verdict.diagnosis}]{follows}")
    return lines


def _pass_words(verdict: Verdict) -> str:
    figures = []
    if verdict.measured is not None:
        figures.append(f"measured error {_percent(verdict.measured)} RMS")
    if verdict.ratio is not None:
        figures.append(f"worst error {verdict.ratio:.2g} x budget")
    if verdict.catches:
        figures.append(f"an error of {_percent(verdict.catches)} would have failed")
    words = f"`{verdict.clause}` pass"
    if figures:
        words += f" ({', '.join(figures)})"
    if verdict.message:
        words += f", but {verdict.message}"
    return words
