"""The commands that call kernels."""

import math
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from attn_conformance.cases import Case, corpus
from attn_conformance.cases.files import read_text
from attn_conformance.cases.words import InputError, one_of
from attn_conformance.gate import outputs, summary
from attn_conformance.gate.publish import conclude
from attn_conformance.gate.ruling import Gate
from attn_conformance.reports.files import write_atomically
from attn_conformance.reports.records import BROKEN, Clause, Verdict
from attn_conformance.reports.text import one_line, say
from attn_conformance.repro import evidence
from attn_conformance.runner.hints import hints
from attn_conformance.runner.panel import Panel
from attn_conformance.runner.placement import expected_of
from attn_conformance.runner.plan import Plan
from attn_conformance.runner.precompile import precompile
from attn_conformance.runner.progress import Progress
from attn_conformance.runner.recorder import Recorder, Stopwatch
from attn_conformance.runner.session import Session
from attn_conformance.runner.supervisor import WorkerFailed
from attn_conformance.settings import Settings, resolve, seconds, split_backend


def backends(arguments: Namespace) -> int:
    settings = resolve(vars(arguments), Path.cwd())
    stored_files = [pattern for pattern in settings.backend if split_backend(pattern)[0]]
    with Panel(arguments.backend or ["*", *stored_files], settings.timeout) as panel:
        width = max(len(backend.info.name) for backend in panel.described)
        for info in sorted((backend.info for backend in panel.described), key=lambda info: bool(info.absent)):
            state = (
                f"absent  {info.absent}" if info.absent else f"usable  {info.library} {info.version} on {info.device}"
            )
            warnings = "".join(f"\n  warning: {one_line(warning)}" for warning in info.warnings)
            say(f"{one_line(info.name):{width}}  {state}{warnings}")
    return 0


def run(arguments: Namespace) -> int:
    with ExitStack() as resources:
        with outputs.afresh(vars(arguments)) as settings:
            plan, gate = Plan.of(settings), Gate(settings)
            panel = resources.enter_context(Panel(settings.backend, settings.timeout))
            panel.require()
            recorder = resources.enter_context(Recorder(Path(settings.out), plan.header(panel.infos), settings.resume))
        session = Session(panel, gate, plan.clauses)
        todo = {case: family for case, family in plan.cases.items() if case.id not in recorder.done}
        try:
            with Progress() as progress:
                precompile(panel, todo, progress)
                session.announce(todo)
                stopwatch = Stopwatch()
                for number, (case, family) in enumerate(todo.items(), 1):
                    if len(session.abandoned) < len(session.backends):
                        recorder.add(stopwatch.stamp(session.judge(case, family)))
                        progress("cases", number, len(todo))
            recorder.finish(len(plan.cases), session.abandoned)
        except KeyboardInterrupt:
            panel.close()
            conclude(settings, gate)
            raise
        text, status = conclude(settings, gate, [*hints(session, session.red), *recorder.notes])
    say(text)
    return status


def fuzz(arguments: Namespace) -> int:
    from attn_conformance import fuzz as fuzzing

    examples, seed, save = arguments.examples, arguments.seed, arguments.save and Path(arguments.save)
    with ExitStack() as resources:
        with outputs.afresh(vars(arguments) | {"resume": False}) as settings:
            limit = math.inf if examples and not arguments.seconds else seconds("--seconds", arguments.seconds or 60)
            if examples is not None and examples < 1:
                raise InputError(f"--examples takes a positive number, not {examples}")
            saved = corpus.read_cases(save) if save and save.exists() else []
            gate, out = Gate(settings, exact=False), Path(settings.out)
            panel = resources.enter_context(Panel(settings.backend, settings.timeout))
            panel.require()
            recorder = resources.enter_context(Recorder(out, Plan.for_fuzzing(seed).header(panel.infos, "fuzz")))
        session, stopwatch = Session(panel, gate), Stopwatch()

        def record(verdicts: list[Verdict]) -> None:
            recorder.add(stopwatch.stamp(verdicts))

        with Progress() as progress:
            fuzzers = fuzzing.fuzz(session, record, progress, seconds=limit, examples=examples, seed=seed)
        panel.close()  # after Ctrl-C, a worker may still be in a call
        recorder.finish(sum(fuzzer.judged for fuzzer in fuzzers), session.abandoned)
        found = [verdict for fuzzer in fuzzers for verdict in fuzzer.findings.values()]
        write_atomically({out / "findings.txt": _case_lines(found, [])})
        text, status = conclude(settings, gate, list(hints(session, session.red)))
    if save:
        before = read_text(save).rstrip("\n") + "\n" if save.exists() else ""
        write_atomically({save: before + _case_lines(found, saved)})
    known = summary.blocks((verdict for verdict in found if verdict.known), panel.infos, {})
    counts = "\n".join(f"{one_line(fuzzer.name)}: {fuzzer.judged:,} cases judged" for fuzzer in fuzzers)
    say(*filter(None, (known, counts, text)))
    return status


def _case_lines(found: list[Verdict], already: list[Case]) -> str:
    causes: dict[Case, list[str]] = {}
    for verdict in found:
        cause = f"{verdict.backend} {verdict.clause} {verdict.diagnosis or verdict.outcome}"
        causes.setdefault(Case.parse(verdict.case), []).append(cause)
    return corpus.cases_text((case, "; ".join(said)) for case, said in causes.items() if case not in already)


def repro(arguments: Namespace) -> int:
    case = corpus.named(arguments.case_id)
    clause = arguments.clause_id and Clause(one_of("clause", arguments.clause_id, Clause))
    with Panel(arguments.backend, resolve(vars(arguments), Path.cwd()).timeout) as panel:
        if len(panel.described) > 1:
            raise InputError(f"repro takes one backend, not {', '.join(info.name for info in panel.infos)}")
        (backend,), session = panel.described, Session(panel, Gate(Settings(no_known=True)))
        verdicts = session.judge(case, "") if panel.usable else []
        failures = [v for v in verdicts if v.outcome in BROKEN and v.script and clause in (None, v.clause)]
        if failures:
            print(min(failures, key=lambda verdict: verdict.follows is not None).script, end="")
            return 0
        why = f"cannot run here ({backend.info.absent})" if backend.info.absent else "does not fail that here"
        fault = evidence.whole_case(expected_of(case, panel.on_gpu), backend.traits, clause)
        try:
            print(panel.workers[backend.source].ask("script", backend.info.name, case, fault), end="")
        except WorkerFailed as failure:
            raise InputError(str(failure)) from None
        say(f"{backend.info.name} {why}, so the script checks whole results at their widest budget", file=sys.stderr)
    return 0
