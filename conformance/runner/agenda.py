"""Which backend is given which case: a plan's cases, each followed by the fitted cases that stand in for it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from attn_conformance.cases import Case, corpus
from attn_conformance.cases.tailoring import Tailored, Wanted
from attn_conformance.cases.user_input import InputError
from attn_conformance.reports.records import FamilyAims, Outcome
from attn_conformance.runner import messages
from attn_conformance.runner.fitting import Fit
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.supervisor import Worker, WorkerFailed

if TYPE_CHECKING:
    from attn_conformance.runner.plan import Plan

_MOST_DEATHS = 3


@dataclass
class Turn:
    """What happens at one case. A backend that is in neither `takers` nor `declined` gets no verdict on it."""

    family: str
    takers: list[str] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)  # with the reason
    from_smoke: set[str] = field(default_factory=set)  # for these it stands in for a case of `smoke`


@dataclass
class Agenda:
    """A case that was asked for by its id has no turn here: it goes to every backend as it is."""

    turns: dict[Case, Turn] = field(default_factory=dict)
    stand_ins: dict[Case, list[Case]] = field(default_factory=dict)  # each fitted case is under just one of the plan's
    few_variants: bool = False  # as the profile `gate` asks

    def with_stand_ins(self, cases: Iterable[tuple[Case, str]]) -> dict[Case, str]:
        """The cases to judge, in order and with their families, for these of the plan's."""
        ordered = {}
        for case, family in cases:
            ordered[case] = family
            for fitted in self.stand_ins.get(case, ()):
                ordered[fitted] = self.turns[fitted].family
        return ordered

    def fitted_takers(self) -> dict[str, set[str]]:
        """By id, the backends that are given each fitted case."""
        return {case.id: set(self.turns[case].takers) for fitted in self.stand_ins.values() for case in fitted}

    def given_to(self, name: str, cases: Iterable[Case]) -> list[Case]:
        return [case for case in cases if case not in self.turns or name in self.turns[case].takers]


def draw_up(plan: "Plan", pool: Pool) -> Agenda:
    """Fits the plan to each backend of the pool, and adds to the backends' records what that showed."""
    agenda = Agenda(few_variants=plan.profile == corpus.GATE)
    if not plan.tiers:
        return agenda
    wanted = [each for tier in plan.tiers for each in tier]
    # Every shard plans the whole run, so that they agree on where each fitted case belongs.
    chosen = {place: case for place, (case, _) in enumerate(wanted) if case in plan.unsharded}
    turns = {place: Turn(plan.unsharded[case]) for place, case in chosen.items()}
    agenda.turns = {chosen[place]: turn for place, turn in turns.items() if chosen[place] not in plan.named}

    for name, fit in _fit_all(pool, plan, agenda.few_variants).items():
        declined = fit.tailored.declined
        for place, turn in turns.items():
            if place in declined:
                turn.declined[name] = declined[place]
            elif place not in fit.tailored.replaced:
                turn.takers.append(name)
        for place, case, tier in fit.tailored.fitted:
            if place in chosen and case not in plan.named:
                _add_stand_in(agenda, name, case, origin=chosen[place], family=turns[place].family)
                if tier == 0 and plan.profile:
                    agenda.turns[case].from_smoke.add(name)
        families = {place: turn.family for place, turn in turns.items()}
        pool.note(name, fit.domain, compiles=fit.compiles, declares=fit.declares, aims=_aims(families, fit.tailored))
    return agenda


def _add_stand_in(agenda: Agenda, name: str, case: Case, *, origin: Case, family: str) -> None:
    if case not in agenda.turns:
        agenda.turns[case] = Turn(family)
        agenda.stand_ins.setdefault(origin, []).append(case)
    turn = agenda.turns[case]
    if name not in turn.takers and name not in turn.declined:
        turn.takers.append(name)


def _aims(families: dict[int, str], tailored: Tailored) -> tuple[FamilyAims, ...]:
    totals = Counter(families.values())
    reasons: dict[str, Counter[str]] = defaultdict(Counter)
    for place, reason in tailored.lost.items():
        if place in families:
            reasons[families[place]][reason] += 1
    aims = []
    for family, total in totals.items():
        lost = reasons[family]
        each = FamilyAims(family, total, total - lost.total())
        aims.append(replace(each, why_lost=lost.most_common(1)[0][0]) if lost else each)
    return tuple(aims)


def _fit_all(pool: Pool, plan: "Plan", few_variants: bool) -> dict[str, Fit]:
    answers = []
    for source, worker in pool.workers.items():
        if names := [backend.info.name for backend in pool.usable if backend.source == source]:
            answers.append(worker.queue.submit(ask_to_fit, worker, names, plan.tiers, few_variants))
    return {name: fit for answer in answers for name, fit in answer.result().items()}


def ask_to_fit(
    worker: Worker, names: Sequence[str], tiers: Sequence[Sequence[Wanted]] = (), few_variants: bool = False
) -> dict[str, Fit]:
    """A kernel may crash or hang on a probe. It is then taken to accept that case, and the search starts again."""
    fits: dict[str, Fit] = {}
    fatal: dict[str, list[str]] = defaultdict(list)
    not_called: set[str] = set()
    probe: list[str] = []  # the id of the case that is being tried, if one is

    def hear(note: messages.Note) -> None:
        if isinstance(note, messages.Began):
            probe[:] = [] if note.step == messages.FITTING else [note.step]
        elif isinstance(note, messages.FitFound):
            fits[note.name] = note.fit

    while waiting := [name for name in names if name not in fits]:
        probe.clear()
        try:
            worker.ask(messages.FitTo(waiting, tiers, dict(fatal), not_called, few_variants), hear)
        except WorkerFailed as failure:
            name = next(name for name in waiting if name not in fits)
            if not probe:  # so the fault is in `declines` or another of its options
                raise InputError(f"{name} cannot be tested: {failure}") from None
            worker.stop()
            fatal[name] += probe
            if failure.stop.outcome == Outcome.TIMEOUT or len(fatal[name]) >= _MOST_DEATHS:
                not_called.add(name)
    return fits
