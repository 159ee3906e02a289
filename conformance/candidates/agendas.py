"""Keeps the cases that were fitted to a candidate, for the next one that takes just the same."""

from collections.abc import Hashable
from typing import NamedTuple

from attn_conformance.reports.records import FamilyAims
from attn_conformance.runner.agenda import Agenda, ask_to_fit, draw_up
from attn_conformance.runner.plan import Plan
from attn_conformance.runner.pool import Pool

_MOST_KEPT = 8


class _KeptAgenda(NamedTuple):
    plan: Plan  # held, so that its id stays its own
    agenda: Agenda
    aims: tuple[FamilyAims, ...]


class Agendas:
    def __init__(self) -> None:
        self._kept: dict[Hashable, _KeptAgenda] = {}  # the one used last comes last

    def draw_up(self, plan: Plan, pool: Pool) -> Agenda:
        """As `agenda.draw_up`. Each candidate is still asked what it takes."""
        if not plan.tiers or len(pool.usable) != 1:
            return draw_up(plan, pool)
        (backend,) = pool.usable
        name = backend.info.name
        fit = ask_to_fit(pool.workers[backend.source], [name])[name]
        if fit.likeness is None:
            return draw_up(plan, pool)

        key = (id(plan), name, fit.likeness)
        if kept := self._kept.pop(key, None):
            pool.note(name, fit.domain, compiles=fit.compiles, declares=fit.declares, aims=kept.aims)
        else:
            agenda = draw_up(plan, pool)
            (fitted,) = pool.usable
            if fitted.learnt != fit.domain:  # it declines at random
                return agenda
            kept = _KeptAgenda(plan, agenda, fitted.info.aims)
        self._kept[key] = kept
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return kept.agenda
