"""Looks for planted faults in the corpus, and scores the diagnoses."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from attn_conformance.cases import Case, corpus, families
from attn_conformance.cases.tailoring import Wanted
from attn_conformance.reports.records import Verdict
from attn_conformance.runner.fitting import fit_backend
from planted.declare import Design, declare
from planted.fault import Fault
from planted.harness import failures, run_all, why_not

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


@cache
def _stand_ins(design: Design, profile: str) -> dict[Case, list[Case]]:
    """For each case that such a kernel does not take, those that a run of the profile gives it in its place."""
    tiers = [[Wanted(*each) for each in tier.items()] for tier in corpus.tiers_holding(corpus.select(profile))]
    fit = fit_backend(declare("sound", design), tiers, may_call=False, fatal=(), announce=lambda case: None)
    wanted = [each.case for tier in tiers for each in tier]
    stand_ins = defaultdict(list)
    for fitted in fit.tailored.fitted:
        stand_ins[wanted[fitted.origin]].append(fitted.case)
    return dict(stand_ins)


def cases_for(fault: Fault, case: Case, profile: str) -> list[Case]:
    """The cases that a run gives the fault's kernel for this one, if the fault may show on them."""
    cases = _stand_ins(fault.design, profile).get(case, []) if why_not(fault.kernel, case) else [case]
    return [each for each in cases if each.reuse != "graph" and fault.may_show(each)]


def hunt(faults: Iterable[Fault], cases: dict[Case, str], enough: int) -> list[Record]:
    """Runs each fault until it has an example and `enough` failing cases."""
    records = [Record(fault) for fault in faults]
    for_gpus = corpus.select("deep", families.FOR_GPUS)
    for case, profile in cases.items():
        unsettled = [record for record in records if not (record.example and record.failing >= enough)]
        if not unsettled:
            break
        if case in for_gpus:
            continue
        due = defaultdict(list)
        for record in unsettled:
            # The deep cases are slow, so only faults that are still at large get them.
            if not (record.example and profile == "deep"):
                for given in cases_for(record.fault, case, profile):
                    due[given].append(record)
        for given, on_it in due.items():
            for record, verdicts in zip(on_it, run_all([each.fault.kernel for each in on_it], given), strict=True):
                record.add(profile, given, failures(verdicts))
    return records
