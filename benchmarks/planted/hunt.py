"""Looks for planted faults in the corpus, and scores the diagnoses."""

import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from attn_conformance.cases import Case, corpus, families
from attn_conformance.reports.records import Verdict
from planted.fault import Fault
from planted.harness import failures, run_all

# These describe what came back rather than why, so they can be true of any fault.
SYMPTOMS = ("nan", "zeros")


@dataclass
class Record:
    """What the corpus showed of one fault."""

    fault: Fault
    profile: str | None = None  # the smallest that caught it
    failing: int = 0
    example: Case | None = None  # broke the expected clause, with the expected diagnosis if there is one
    verdicts: list[Verdict] = field(default_factory=list)

    def add(self, profile: str, case: Case, verdicts: list[Verdict]) -> None:
        if verdicts:
            self.profile = self.profile or profile
            self.failing += 1
            self.verdicts += verdicts
        if any(v.clause == self.fault.clause and self.fault.diagnosis in (None, v.diagnosis) for v in verdicts):
            self.example = min(self.example or case, case, key=lambda case: case.size)

    @property
    def given(self) -> Counter[str]:
        return Counter(verdict.diagnosis for verdict in self.verdicts)

    @property
    def wrong(self) -> list[Verdict]:
        true = {self.fault.diagnosis, *self.fault.also, *SYMPTOMS, "unexplained"}
        return [verdict for verdict in self.verdicts if verdict.diagnosis not in true]

    @property
    def named(self) -> bool:
        return self.fault.diagnosis in self.given and not self.wrong


def ordered(profiles: Iterable[str]) -> dict[Case, str]:
    """Each case with the first profile that has it, shuffled so that an early stop still samples every family."""
    cases: dict[Case, str] = {}
    for profile in profiles:
        for case in sorted(corpus.select(profile), key=lambda case: zlib.crc32(case.id.encode())):
            cases.setdefault(case, profile)
    return cases


def hunt(faults: Iterable[Fault], cases: dict[Case, str], enough: int) -> list[Record]:
    """Runs each fault until it has an example and `enough` failing cases."""
    records = [Record(fault) for fault in faults]
    for_gpus = corpus.select("deep", families.FOR_GPUS)
    for case, profile in cases.items():
        unsettled = [r for r in records if not (r.example and r.failing >= enough)]
        if not unsettled:
            break
        if case.reuse == "graph" or case in for_gpus:
            continue
        # The deep cases are slow, so only faults that are still at large get them.
        due = [r for r in unsettled if not (r.example and profile == "deep") and r.fault.may_show(case)]
        for record, verdicts in zip(due, due and run_all([record.fault.kernel for record in due], case), strict=True):
            record.add(profile, case, failures(verdicts))
    return records
