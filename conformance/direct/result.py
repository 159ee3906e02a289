"""`Result`: what became of one check of a user's tensors, and how it reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from attn_conformance.cases.compat import StrEnum
from attn_conformance.measure.findings import Findings
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BROKEN, Verdict
from attn_conformance.reports.text import one_line


class Status(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    BAD_INPUTS = "bad-inputs"
    OVERFLOW = "overflow"
    UNPROVEN = "unproven"


_HEADLINES = {
    Status.RIGHT: "the kernel is right",
    Status.WRONG: "the kernel is wrong",
    Status.BAD_INPUTS: "the inputs were already bad",
    Status.OVERFLOW: "the right answer does not fit the dtype",
    Status.UNPROVEN: "no error shows, but not all is proved",
}


@dataclass(frozen=True, repr=False)
class Result:
    """It is true if it is `ok`, and prints as a report."""

    status: Status
    call: str  # its shapes and keywords, in the terms of a case id
    findings: Findings = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def verdicts(self) -> Mapping[Clause, Verdict]:
        """For each clause that was judged, by its name, such as `verdicts["output"]`."""
        return {clause: finding.verdict("", self.call, clause) for clause, finding in self.findings.items()}

    @property
    def ok(self) -> bool:
        """Whether the inputs could be judged, and no clause failed."""
        return self.status in (Status.RIGHT, Status.UNPROVEN)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def failures(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts.values() if verdict.outcome in BROKEN]

    @property
    def ratio(self) -> float:
        """The worst finite error of any element, over its budget. The limit is 2."""
        return max((verdict.ratio or 0.0 for verdict in self.verdicts.values()), default=0.0)

    def __repr__(self) -> str:
        lines = [line for verdict in self.failures for line in _lines(verdict)]
        if passed := [verdict for verdict in self.verdicts.values() if verdict.outcome not in BROKEN]:
            lines.append("; ".join(map(_pass, passed)))
        return "\n  ".join([f"{_HEADLINES[self.status]} on {self.call}", *lines, *map(one_line, self.notes)])


def _lines(verdict: Verdict) -> list[str]:
    follows = f"; follows from `{verdict.follows}`" if verdict.follows else ""
    cause = [f"  diagnosis: {verdict.explanation} [{verdict.diagnosis}]{follows}"] if verdict.diagnosis else []
    return [f"`{verdict.clause}` {verdict.outcome}: {one_line(verdict.message)}", *cause]


def _pass(verdict: Verdict) -> str:
    used = "" if verdict.ratio is None else f" (worst error {verdict.ratio:.2g} x budget)"
    return f"`{verdict.clause}` {verdict.outcome}{used}{verdict.message and f', but {verdict.message}'}"
