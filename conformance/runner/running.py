"""Runs a plan's cases on a session, for the command line and for `check_kernel`."""

from collections.abc import Callable, Container, Iterable

from attn_conformance.reports.records import Closing, Verdict
from attn_conformance.runner.compile_order import schedule
from attn_conformance.runner.plan import Plan
from attn_conformance.runner.recorder import Stopwatch
from attn_conformance.runner.session import Session


def run_plan(
    session: Session,
    plan: Plan,
    record: Callable[[list[Verdict]], object],
    *,
    fail_fast: bool = False,
    done: Container[str] = (),
    unscripted: Iterable[Verdict] = (),
    progress: Callable[[str, int, int, str], object] = lambda stage, done, total, note: None,
) -> Closing:
    """Gives `record` the verdicts of each case. The cases whose ids are in `done` are left out.

    `unscripted` are failures among those, which are to get their scripts.
    """
    planned = session.agenda.with_stand_ins(plan.cases.items())
    todo = {case: family for case, family in planned.items() if case.id not in done}
    todo = schedule(session.pool, session.agenda, todo, failures_first=fail_fast)
    session.announce(todo)
    stopwatch = Stopwatch()
    for number, (case, family) in enumerate(todo.items()):
        if len(session.abandoned) == len(session.backends):
            break
        progress("cases", number, len(todo), f"at {case.id:.100}")
        verdicts = stopwatch.stamp(session.judge(case, family))
        record(verdicts)
        if fail_fast and session.gate.sort(verdicts, session.pool.infos, plan.clauses).red:
            session.stop_running_ahead()
            return finish(session, plan, record, stopped_at=case.id)
    else:
        progress("cases", len(todo), len(todo), "")
    return finish(session, plan, record, unscripted=unscripted)


def finish(
    session: Session,
    plan: Plan,
    record: Callable[[list[Verdict]], object],
    *,
    stopped_at: str | None = None,
    unscripted: Iterable[Verdict] = (),
) -> Closing:
    """Gives `record` the scripts."""
    record(session.scripts(of_known=plan.scripts_known_faults, stopped=stopped_at is not None))
    record(session.recall(unscripted, of_known=plan.scripts_known_faults))
    return session.closing(len(plan.cases), stopped_at)
