"""One check, as a host runs it: the same plan, session and gate as on the command line."""

import importlib
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from attn_conformance.candidates.agendas import Agendas
from attn_conformance.candidates.first_look import first_look
from attn_conformance.candidates.hosts import IN_A_WORKER, Order
from attn_conformance.candidates.result import KernelCause, KernelResult
from attn_conformance.cases.user_input import InputError
from attn_conformance.gate import stale_files, summary
from attn_conformance.gate.conclusion import conclude
from attn_conformance.gate.ruling import Gate, Standing
from attn_conformance.reports import results
from attn_conformance.reports.across_backends import distinct
from attn_conformance.reports.files import write_atomically
from attn_conformance.reports.records import BackendInfo, Closing, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.reports.terminal import backends_text
from attn_conformance.reports.text import one_line
from attn_conformance.runner.hints import hints
from attn_conformance.runner.plan import Plan
from attn_conformance.runner.pool import CannotLoad, Pool
from attn_conformance.runner.recorder import Recorder
from attn_conformance.runner.reserve import Reserve
from attn_conformance.runner.running import finish, run_plan
from attn_conformance.runner.session import Session
from attn_conformance.settings import Settings

# A candidate may hang wherever its code runs, so loading and compiling also have a limit, of so many timeouts.
_PATIENCE = 10
_LEAST_PATIENCE = 20.0  # seconds


class Checker:
    def __init__(self, folder: Path) -> None:
        """`folder` is the host's own, and ends with it."""
        self._folder = folder
        self._reserve = Reserve()
        self._agendas = Agendas()

    def release(self) -> None:
        self._reserve.release()

    def check(self, order: Order) -> KernelResult:
        _move_in(order)
        settings = order.settings
        if settings.out:
            stale_files.discard(settings)
        plan = _plan(settings)
        gate = Gate(settings)
        with ExitStack() as resources:
            if order.parcel:
                settings = replace(settings, backend=(self._write_parcel(order, resources),))
            patience = max(_LEAST_PATIENCE, _PATIENCE * settings.timeout)
            try:
                pool = Pool(settings.backend, settings.timeout, reserve=self._reserve, patience=patience)
            except CannotLoad as error:
                return _no_verdict(f"cannot load {order.called}: {error.cause}")
            resources.enter_context(pool)
            self._reserve.blanks.on_gpu = any(backend.info.arch.startswith(("sm", "gfx")) for backend in pool.usable)
            try:
                pool.require()
                agenda = self._agendas.draw_up(plan, pool)
            except InputError as error:
                return _no_verdict(str(error))
            session = Session(pool, gate, plan.clauses, plan.named, agenda=agenda)
            run = _run(session, plan, settings)
            notes = list(hints(session, session.red, stopped=settings.fail_fast))
            return _result(run, gate, settings, order, notes=notes)

    def restock(self) -> None:
        """Between checks, so that the next finds its workers started."""
        os.chdir(self._folder)  # the caller's may be removed
        self._reserve.blanks.stock()

    def _write_parcel(self, order: Order, resources: ExitStack) -> str:
        """Among the results, if there are any, so that the commands which they name find it."""
        assert order.parcel
        folder = Path(order.settings.out or self._folder)
        path = folder / order.parcel.file_name
        with stale_files.held(folder):
            write_atomically({path: order.parcel.text})
        if not order.settings.out:
            resources.callback(path.unlink)
        return str(path)


def _move_in(order: Order) -> None:
    """Workers take their surroundings from this process, and are to have the caller's."""
    os.chdir(order.folder)
    sys.path[:] = order.path
    os.environ.clear()
    os.environ.update(order.environment)
    os.environ[IN_A_WORKER] = "1"
    importlib.invalidate_caches()


def _plan(settings: Settings) -> Plan:
    reads_a_file = settings.cases or settings.model
    if reads_a_file:
        return Plan.of(settings)
    return _kept_plan(
        Settings(profile=settings.profile, case=settings.case, family=settings.family, clause=settings.clause)
    )


@lru_cache(maxsize=8)
def _kept_plan(settings: Settings) -> Plan:
    plan = Plan.of(settings)
    for tier in plan.tiers:
        for wanted in tier:
            _ = wanted.case.features  # a case keeps them, so each worker is sent them and need not work them out
    return plan


def _run(session: Session, plan: Plan, settings: Settings) -> Run:
    header = plan.header(session.pool.infos, teams=session.pool.teams)
    if settings.out:
        with Recorder(Path(settings.out), header) as recorder:
            recorder.finish(_judge(session, plan, recorder.add, fail_fast=settings.fail_fast))
        return results.read(settings.out)
    verdicts: list[Verdict] = []
    closing = _judge(session, plan, verdicts.extend, fail_fast=settings.fail_fast)
    # As in a results file, a later verdict takes the place of an earlier one on the same check.
    latest = {(verdict.backend, verdict.case, verdict.clause): verdict for verdict in verdicts}
    return Run(header, list(latest.values()), closing)


def _judge(session: Session, plan: Plan, record: Callable[[list[Verdict]], object], *, fail_fast: bool) -> Closing:
    if not fail_fast:
        return run_plan(session, plan, record)
    done, red = first_look(session, plan, record)
    if red:
        return finish(session, plan, record, stopped_at=red)
    return run_plan(session, plan, record, fail_fast=True, done=done)


def _result(run: Run, gate: Gate, settings: Settings, order: Order, *, notes: list[str]) -> KernelResult:
    ruling = gate.rule(run, settings.backend)
    ruling.notes += notes
    if settings.out:
        text, _ = conclude(settings, gate, notes, order.verbose)
    else:
        # A parcel's file ends with the check, so no command could name it.
        replay = summary.as_python if order.parcel else summary.as_commands
        text = summary.text(ruling, run, [backends_text([run], order.verbose)], order.verbose, replay=replay)
    return KernelResult(
        exit_status=ruling.exit_status,
        text=text,
        causes=_causes(ruling.red, run.header.backends),
        known=_causes(ruling.verdicts[Standing.KNOWN], run.header.backends),
        verdicts=run.verdicts,
        problems=[*ruling.refusals, *ruling.problems],
        notes=ruling.notes,
    )


def _causes(verdicts: list[Verdict], backends: Iterable[BackendInfo]) -> list[KernelCause]:
    faults = distinct(verdicts, backends)
    return [KernelCause.of(cause) for fault in faults for cause in (fault.cause, *fault.elsewhere)]


def _no_verdict(problem: str) -> KernelResult:
    """For a candidate that cannot be started. That is not the caller's mistake, who may have hundreds more."""
    text = f"error: {one_line(problem)}\nNO VERDICT: 0 cases judged"
    return KernelResult(exit_status=2, text=text, problems=[problem])
