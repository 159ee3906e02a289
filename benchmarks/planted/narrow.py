"""The planted faults in narrow domains, like those of real kernels, that are drawn at random."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hypothesis import HealthCheck, Phase, given, seed, settings

from attn_conformance.backends.base import Backend
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import Case, strategies
from attn_conformance.reports.records import Verdict
from attn_conformance.runner.fitting import fit_backend
from attn_conformance.runner.plan import Plan
from attn_conformance.settings import Settings
from planted.declare import Design
from planted.faults import FAULTS
from planted.harness import failures, run_all, why_not

_HEAD_DIMS = (32, 64, 80, 96, 128, 256)
_HEADS = ((1, 1), (4, 4), (8, 1), (8, 2), (12, 12), (14, 2), (16, 8))
_SEARCH_LIMIT = 2**20  # elements of a stretched case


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
    cases: int
    caught: list[str] = field(default_factory=list)
    missed: dict[str, Case] = field(default_factory=dict)  # each with a case on which it shows
    false_alarms: list[Verdict] = field(default_factory=list)


@dataclass(frozen=True)
class Trial:
    """Faults of one design in one domain. They are run side by side, so that they share each reference."""

    faults: tuple[str, ...]
    domain: dict[str, Any]
    search: int = 0  # random cases on which a fault that was missed is tried
    profile: str = "standard"
    with_twin: bool = True

    def __str__(self) -> str:
        design = FAULTS[self.faults[0]].design
        limits = ", ".join(f"{name}={value}" for name, value in self.domain.items())
        return f"{design.layout} ({design.keywords:.60}) with {limits}"

    def run(self) -> Outcome:
        twin = replace(FAULTS[self.faults[0]].mended, **self.domain)
        at_large = {name: replace(FAULTS[name].kernel, **self.domain) for name in self.faults}
        cases = _cheapest_first(cases_for(twin, self.profile))
        outcome = Outcome(len(cases))
        for case in cases:
            sound, shown = _try(case, at_large, twin if self.with_twin else None)
            outcome.false_alarms += sound
            outcome.caught += shown
        if at_large:
            wider = cases_for(twin, "standard") if self.profile == "gate" else _random_cases(twin, self.search)
            for case in _cheapest_first(wider):
                outcome.missed |= dict.fromkeys(_try(case, at_large)[1], case)
        return outcome


def _cheapest_first(cases: Iterable[Case]) -> list[Case]:
    return sorted(cases, key=lambda case: (case.scores, case.id))


def _try(case: Case, at_large: dict[str, Kernel], twin: Kernel | None = None) -> tuple[list[Verdict], list[str]]:
    """The twin's failures, and the faults that show. Those leave `at_large`."""
    due = [name for name in at_large if FAULTS[name].may_show(case)]
    kernels = [at_large[name] for name in due]
    if twin:
        kernels.append(twin)
    found = [failures(verdicts) for verdicts in run_all(kernels, case)] if kernels else []
    shown = [name for name, failed in zip(due, found, strict=False) if failed]
    for name in shown:
        del at_large[name]
    return found[-1] if twin else [], shown


def cases_for(kernel: Backend, profile: str) -> list[Case]:
    """What a run of the profile gives the kernel."""
    tiers = Plan.of(Settings(profile=profile)).tiers
    fit = fit_backend(
        kernel, tiers, may_call=False, fatal=(), announce=lambda case: None, few_variants=profile == "gate"
    )
    left_out = fit.tailored.replaced | fit.tailored.declined.keys()
    wanted = [each.case for tier in tiers for each in tier]
    taken = [case for place, case in enumerate(wanted) if place not in left_out]
    return list(dict.fromkeys([*taken, *(each.case for each in fit.tailored.fitted)]))


def _random_cases(kernel: Kernel, count: int) -> Iterable[Case]:
    drawn = []
    if not count:
        return drawn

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
