"""Under `fail_fast`, judges a few telling cases one at a time, before the workers run ahead on all the rest.

Most wrong kernels fail on one of them, and work begun ahead would only take the cores from confirming that.
"""

from collections.abc import Callable

from attn_conformance.cases import Case
from attn_conformance.reports.records import Verdict
from attn_conformance.runner.plan import Plan
from attn_conformance.runner.resources import elements
from attn_conformance.runner.session import Session

_MOST_CASES = 4
_MOST_ELEMENTS = 2**16


def first_look(session: Session, plan: Plan, record: Callable[[list[Verdict]], object]) -> tuple[set[str], str | None]:
    """Gives the ids of the cases that it judged, and that of the red one at which it stopped, if any."""
    done: set[str] = set()
    if any(backend.compiles for backend in session.backends.values()):  # its variants should start side by side
        return done, None
    planned = session.agenda.with_stand_ins(plan.cases.items())
    turns = session.agenda.turns
    for case in _telling([case for case in planned if case in turns and turns[case].takers]):
        session.announce({case: planned[case]})
        verdicts = session.judge(case, planned[case])
        record(verdicts)
        done.add(case.id)
        if session.gate.sort(verdicts, session.pool.infos, plan.clauses).red:
            return done, case.id
    return done, None


def _telling(cases: list[Case]) -> list[Case]:
    """Each has the most traits that those before it lack, and is the smallest of its equals."""
    cheap = [case for case in cases if elements(case) <= _MOST_ELEMENTS and not case.optional]
    cheap.sort(key=elements)
    traits = {case: _traits(case) for case in cheap if max(case.kv) > 1}
    chosen: list[Case] = []
    seen: set[str] = set()
    while traits and len(chosen) < _MOST_CASES:
        best = max(traits, key=lambda case: len(traits[case] - seen))
        seen |= traits.pop(best)
        chosen.append(best)
    return chosen


def _traits(case: Case) -> set[str]:
    facts = {
        "several tiles": max(case.kv) > 128,
        "not square": case.q != case.kv,
        "ordinary logits": case.logits is None and case.values == "normal",
        "extreme logits": case.logits is not None,
    }
    return {*case.features, case.dtype, *(name for name, holds in facts.items() if holds)}
