"""What the judge finds on one clause. None of it holds a tensor, so it travels between processes cheaply."""

from dataclasses import dataclass
from typing import NamedTuple

from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Element, Outcome, Picture, Reason, Verdict


class Diagnosis(NamedTuple):
    id: str
    sentence: str
    follows: Clause | None = None


@dataclass(frozen=True)
class Lead:
    """Where a repro script is to look: one element of a result, or the RMS error of a row or of the whole."""

    step: str
    result: str = ""
    index: tuple[int, ...] = ()  # token, head and column; fewer stand for an RMS
    tolerance: float = 0.0
    which: tuple[int, ...] = ()  # of a step with several calls: the keys probed, or the number of the part
    sequences: range = range(0)  # what the script's reference must cover
    kv_heads: range = range(0)
    sample: int | None = None  # that of the problem


@dataclass(frozen=True)
class Finding:
    outcome: Outcome
    message: str = ""
    ratio: float | None = None
    element: Element | None = None
    diagnosis: Diagnosis | None = None
    fixup: str | None = None
    picture: Picture | None = None
    lead: Lead | None = None
    lse_dtype: str | None = None
    where: str = ""  # in words: where the errors lie
    reason: Reason | None = None
    error: float | None = None  # these three are as in `Verdict`
    catches: float | None = None
    measured: float | None = None

    def verdict(self, backend: str, case: str, clause: Clause, family: str = "") -> Verdict:
        """Without its picture, which only some verdicts keep."""
        cause, explanation, follows = self.diagnosis or (None, "", None)
        if cause == "unexplained" and self.where:
            explanation += f"; {self.where}"
        return Verdict(
            backend=backend,
            case=case,
            clause=clause,
            outcome=self.outcome,
            diagnosis=cause,
            family=family,
            message=self.message,
            explanation=explanation,
            ratio=self.ratio,
            element=self.element,
            follows=follows,
            fixup=self.fixup,
            lse_dtype=self.lse_dtype,
            reason=self.reason,
            error=self.error,
            catches=self.catches,
            measured=self.measured,
        )


Findings = dict[Clause, Finding]
