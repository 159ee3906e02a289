"""The commands that call kernels."""

import math
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from attn_conformance.cases import Case, corpus
from attn_conformance.cases.files import read_text
from attn_conformance.cases.user_input import InputError
from attn_conformance.gate import stale_files, summary
from attn_conformance.gate.conclusion import conclude
from attn_conformance.gate.ruling import Gate
from attn_conformance.reports.files import write_atomically
from attn_conformance.reports.records import Verdict
from attn_conformance.reports.text import one_line, say
from attn_conformance.runner.agenda import draw_up
from attn_conformance.runner.compile_order import start_ahead
from attn_conformance.runner.hints import hints
from attn_conformance.runner.plan import Plan
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.progress import Progress
from attn_conformance.runner.recorder import Recorder, Stopwatch
from attn_conformance.runner.running import run_plan
from attn_conformance.runner.session import Session
from attn_conformance.settings import resolve, seconds, split_backend


def backends(arguments: Namespace) -> int:
    settings = resolve(vars(arguments), Path.cwd())
    stored_files = [pattern for pattern in settings.backend if split_backend(pattern)[0]]
    with Pool(arguments.backend or ["*", *stored_files], settings.timeout) as pool:
        width = max(len(backend.info.name) for backend in pool.described)
        for info in sorted((backend.info for backend in pool.described), key=lambda info: bool(info.absent)):
            state = f"usable  {info.library} {info.version} on {info.device}"
            if info.absent:
                state = f"absent  {info.absent}"
            say(f"{one_line(info.name):{width}}  {state}")
            for warning in info.warnings:
                say(f"  warning: {one_line(warning)}")
    return 0


def run(arguments: Namespace) -> int:
    with ExitStack() as resources:
        with stale_files.afresh(vars(arguments)) as settings:
            plan = Plan.of(settings)
            gate = Gate(settings)
            pool = resources.enter_context(Pool(settings.backend, settings.timeout, settings.sanitize))
            pool.require()
            start_ahead(pool, plan, failures_first=settings.fail_fast)
            agenda = draw_up(plan, pool)
            header = plan.header(pool.infos, teams=pool.teams)
            recorder = resources.enter_context(
                Recorder(
                    Path(settings.out),
                    header,
                    settings.resume,
                    agenda.fitted_takers(),
                    all_scripts=settings.all_scripts,
                )
            )
        session = Session(pool, gate, plan.clauses, plan.named, agenda=agenda)
        try:
            with Progress() as progress:
                closing = run_plan(
                    session,
                    plan,
                    recorder.add,
                    fail_fast=settings.fail_fast,
                    done=recorder.done,
                    unscripted=recorder.unscripted,
                    progress=progress,
                )
            recorder.finish(closing)
        except KeyboardInterrupt:
            pool.close()
            conclude(settings, gate)
            raise
        text, status = conclude(settings, gate, [*hints(session, session.red), *recorder.notes], arguments.verbose)
    say(text)
    return status


def fuzz(arguments: Namespace) -> int:
    from attn_conformance import fuzz as fuzzing

    examples = arguments.examples
    seed = arguments.seed
    save = arguments.save and Path(arguments.save)
    with ExitStack() as resources:
        with stale_files.afresh(vars(arguments) | {"resume": False}) as settings:
            limit = _time_limit(arguments)
            given = [*map(corpus.named, arguments.shrink or ())]
            saved = corpus.read_cases(save) if save and save.exists() else []
            gate = Gate(settings, exact=False)
            out = Path(settings.out)
            pool = resources.enter_context(Pool(settings.backend, settings.timeout))
            pool.require()
            header = Plan.for_fuzzing(seed).header(pool.infos, "fuzz")
            recorder = resources.enter_context(Recorder(out, header))
        session = Session(pool, gate)
        stopwatch = Stopwatch()

        def record(verdicts: list[Verdict]) -> None:
            recorder.add(stopwatch.stamp(verdicts))

        with Progress() as progress:
            if given:
                fuzzers = fuzzing.shrink_cases(session, record, progress, given)
            else:
                fuzzers = fuzzing.fuzz(session, record, progress, seconds=limit, examples=examples, seed=seed)
        recorder.add(session.scripts())
        pool.close()  # after Ctrl-C, a worker may still be in a call
        recorder.finish(session.closing(sum(fuzzer.judged for fuzzer in fuzzers)))
        found = [verdict for fuzzer in fuzzers for verdict in fuzzer.findings.values()]
        write_atomically({out / "findings.txt": _case_lines(found, [])})
        text, status = conclude(settings, gate, list(hints(session, session.red)), arguments.verbose)
    if save:
        before = read_text(save).rstrip("\n") + "\n" if save.exists() else ""
        write_atomically({save: before + _case_lines(found, saved)})
    # A search is made for its smallest cases, so even the known causes get their blocks.
    known = "" if arguments.verbose else summary.blocks((v for v in found if v.known), pool.infos, {})
    counts = "\n".join(f"{one_line(fuzzer.name)}: {fuzzer.judged:,} cases judged" for fuzzer in fuzzers)
    say(*filter(None, (known, counts, text)))
    return status


def _time_limit(arguments: Namespace) -> float:
    """The seconds that a search may take. It also checks the options that bound one."""
    examples = arguments.examples
    if examples is not None and examples < 1:
        raise InputError(f"--examples takes a positive number, not {examples}")
    if arguments.shrink and (examples or arguments.seconds):
        raise InputError("--shrink makes no search, so it takes neither --seconds nor --examples")
    if examples and not arguments.seconds:
        return math.inf
    return seconds("--seconds", arguments.seconds or 60)


def _case_lines(found: list[Verdict], already: list[Case]) -> str:
    causes: dict[Case, list[str]] = {}
    for verdict in found:
        cause = f"{verdict.backend} {verdict.clause} {verdict.diagnosis or verdict.outcome}"
        causes.setdefault(Case.parse(verdict.case), []).append(cause)
    return corpus.cases_text((case, "; ".join(said)) for case, said in causes.items() if case not in already)
