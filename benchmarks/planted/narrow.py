"""The planted faults in narrow domains, like those of real kernels, that are drawn at random."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache, partial
from typing import Any

from hypothesis import HealthCheck, Phase, given, seed, settings

from attn_conformance.backends.base import Backend
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import Case, aims, corpus, families, strategies
from attn_conformance.cases.corpus import Selection
from attn_conformance.cases.drafts import cost
from attn_conformance.cases.fitting import Fitter
from attn_conformance.cases.moves import Lost
from attn_conformance.cases.tailoring import Wanted
from attn_conformance.reports.records import Verdict
from attn_conformance.runner.fitting import fit_backend
from attn_conformance.runner.plan import Plan
from attn_conformance.settings import Settings
from planted.declare import Design
from planted.faults import FAMILIES, FAULTS
from planted.harness import failures, run, run_all, why_not

_HEAD_DIMS = (32, 64, 80, 96, 128, 256)
_HEADS = ((1, 1), (4, 4), (8, 1), (8, 2), (12, 12), (14, 2), (16, 8))
_SEARCH_LIMIT = 2**20  # elements of a stretched case
_CHEAP = 2**16  # in scores: smaller cases take about as long
_ONE_TRY = 2**18  # a larger case counts as several tries
_DRAWS = 100
_FAMILY_OF = {fault.name: family for family, faults in FAMILIES.items() for fault in faults}


def draw_domain(design: Design, rng: random.Random) -> dict[str, Any]:
    """Options of `@kernel`: one dtype and one head dim, and each further limit by chance."""
    options: dict[str, Any] = {
        "dtypes": (rng.choice(design.dtypes),),
        "head_dims": (rng.choice(design.head_dims or _HEAD_DIMS),),
    }
    if rng.random() < 0.4:
        options["heads"] = (rng.choice([pair for pair in _HEADS if design.gqa or pair[0] == pair[1]]),)
    if rng.random() < 0.4:
        options["length_multiple"] = rng.choice((16, 64, 128))
    if rng.random() < 0.4:
        options["self_attention"] = True
    if rng.random() < 0.3 and "causal" in design.keywords.split():
        options["always_causal"] = True
    if rng.random() < 0.2:
        options["max_length"] = rng.choice((512, 2048))
    return options


@dataclass
class Outcome:
    cases: int  # that the profile gives such a kernel
    caught: list[str] = field(default_factory=list)
    missed: dict[str, Case] = field(default_factory=dict)  # each with a case on which it shows
    hidden: list[str] = field(default_factory=list)  # the wider search did not show these either
    twin_runs: int = 0
    false_alarms: list[Verdict] = field(default_factory=list)
    seconds: float = 0  # of processor time


@dataclass(frozen=True)
class Trial:
    """Faults of one design in one domain. They are run side by side, so that they share each reference."""

    faults: tuple[str, ...]
    domain: dict[str, Any]
    _: KW_ONLY
    profile: str = "standard"
    search: int = 0  # tries in each pass of the search for a case that shows a fault; with 0, there is no search
    twin_cases: int = 0  # the sound twin gets this many, and each case that catches a fault

    def __str__(self) -> str:
        design = FAULTS[self.faults[0]].design
        limits = ", ".join(f"{name}={value}" for name, value in self.domain.items())
        return f"{design.layout} ({design.keywords:.60}) with {limits or 'no further limit'}"

    def run(self) -> Outcome:
        start = time.process_time()
        chase = _Chase(self.faults, self.domain)
        cases = cases_for(chase.twin, self.profile)
        outcome = Outcome(len(cases))
        if self.search and self.profile == "standard":
            self._chase_those_that_show(chase, cases, outcome)
        else:
            outcome.caught = list(chase.through(cases, self.faults))
            at_large = [name for name in self.faults if name not in outcome.caught]
            if at_large and self.profile == "gate":
                outcome.missed = chase.through(cases_for(chase.twin, "standard"), at_large)
        outcome.hidden = [name for name in self.faults if name not in outcome.caught and name not in outcome.missed]
        for case in _in_drawn_order(cases)[: self.twin_cases]:
            chase.twin_passes(case)
        outcome.twin_runs = len(chase.twin_failures)
        outcome.false_alarms = [verdict for failed in chase.twin_failures.values() for verdict in failed]
        outcome.seconds = time.process_time() - start
        return outcome

    def _chase_those_that_show(self, chase: "_Chase", cases: Selection, outcome: Outcome) -> None:
        """Only a fault that is known to show gets every case. That can lose a catch, and cannot lose a miss."""
        outcome.caught = list(chase.through(cases, self.faults, most=self.search))
        at_large = [name for name in self.faults if name not in outcome.caught]
        if not at_large:
            return
        shown = chase.through(_others_in_domain(chase.twin, cases), at_large, most=self.search)
        outcome.caught += chase.through(cases, list(shown))
        outcome.missed = {name: case for name, case in shown.items() if name not in outcome.caught}


class _Chase:
    def __init__(self, names: Sequence[str], domain: dict[str, Any]) -> None:
        self.twin = replace(FAULTS[names[0]].mended, **domain)
        self.twin_failures: dict[Case, list[Verdict]] = {}
        self._kernels = {name: replace(FAULTS[name].kernel, **domain) for name in names}
        self._tried: set[tuple[str, Case]] = set()

    def through(self, cases: Selection, names: Sequence[str], most: float = math.inf) -> dict[str, Case]:
        """The faults that show, each with its case. Each tries `most` of its own family, and then `most` others."""
        ordered = _in_drawn_order(cases)
        shown: dict[str, Case] = {}
        for in_own_family in (True, False):
            left = {name: most for name in names if name not in shown}
            for case in ordered:
                waiting = [name for name in left if left[name] > 0 and name not in shown]
                of_this_pass = [name for name in waiting if (_FAMILY_OF[name] == cases[case]) == in_own_family]
                due = [name for name in of_this_pass if (name, case) not in self._tried and FAULTS[name].applies(case)]
                for name in due:
                    self._tried.add((name, case))
                    left[name] -= max(1, cost(case) / _ONE_TRY)
                shown |= dict.fromkeys(self._showing(case, due), case)
        return shown

    def _showing(self, case: Case, due: list[str]) -> list[str]:
        if not due:
            return []
        verdicts = run_all([self._kernels[name] for name in due], case)
        failing = [name for name, own in zip(due, verdicts, strict=True) if failures(own)]
        return failing if failing and self.twin_passes(case) else []

    def twin_passes(self, case: Case) -> bool:
        if case not in self.twin_failures:
            self.twin_failures[case] = failures(run(self.twin, case))
        return not self.twin_failures[case]


def _in_drawn_order(cases: Iterable[Case]) -> list[Case]:
    """A shuffle in which cheap cases tend to come first. It is the same on every machine."""

    def turn(case: Case) -> float:
        return max(cost(case), _CHEAP) * random.Random(case.id).expovariate(1)

    return sorted(cases, key=turn)


@cache
def _tiers(profile: str) -> Sequence[Sequence[Wanted]]:
    return Plan.of(Settings(profile=profile)).tiers


def cases_for(kernel: Backend, profile: str) -> Selection:
    """What a run of the profile gives the kernel."""
    tiers = _tiers(profile)
    fit = fit_backend(
        kernel, tiers, may_call=False, fatal=(), announce=lambda case: None, few_variants=profile == "gate"
    )
    left_out = fit.tailored.replaced | fit.tailored.declined.keys()
    wanted = [each for tier in tiers for each in tier]
    given = {case: family for place, (case, family) in enumerate(wanted) if place not in left_out}
    for each in fit.tailored.fitted:
        given.setdefault(each.case, wanted[each.origin].family)
    return given


def _others_in_domain(kernel: Kernel, given: Selection) -> Selection:
    """The fuzzer's draws, and each case of `deep` moved to the domain, even if it loses its aim or is like another."""
    fitter = Fitter(kernel.capabilities, partial(why_not, kernel))
    found: Selection = {}
    for case, family in corpus.select("deep").items():
        if family not in families.FOR_GPUS:
            with suppress(Lost):
                found.setdefault(fitter.fit(case, aims.ANYTHING), family)
    for case in _random_cases(kernel, _DRAWS):
        found.setdefault(case, "generated")
    return {case: family for case, family in found.items() if case not in given}


def _random_cases(kernel: Kernel, count: int) -> Iterable[Case]:
    drawn = []

    @seed(0)
    @settings(max_examples=count, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(strategies.cases(kernel.capabilities, limit=_SEARCH_LIMIT))
    def collect(case: Case) -> None:
        drawn.append(case)

    collect()
    return [case for case in dict.fromkeys(drawn) if not why_not(kernel, case)]


def by_design(names: Sequence[str]) -> dict[Design, tuple[str, ...]]:
    groups = defaultdict(list)
    for name in names:
        groups[FAULTS[name].design].append(name)
    return {design: tuple(alike) for design, alike in groups.items()}
