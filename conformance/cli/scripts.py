"""The `repro` command: a script that shows a failure, alone or in the text of an issue."""

import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from dataclasses import replace
from functools import cache
from pathlib import Path

from attn_conformance.cases import Case, corpus
from attn_conformance.cases.user_input import InputError, one_of
from attn_conformance.gate.ruling import Gate
from attn_conformance.reports.causes import Cause, causes_of
from attn_conformance.reports.clauses import SPOT_CHECKS, Clause
from attn_conformance.reports.issue import issue_text, needs_of
from attn_conformance.reports.records import DIED, Outcome, Verdict
from attn_conformance.reports.text import one_line, say
from attn_conformance.runner import messages
from attn_conformance.runner.plan import Plan
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.process import COMPILE_SECONDS
from attn_conformance.runner.progress import Progress
from attn_conformance.runner.session import Session
from attn_conformance.runner.supervisor import WorkerFailed
from attn_conformance.settings import Settings, resolve
from attn_conformance.shrink import smallest

_SHRINK_SECONDS = 120


def repro(arguments: Namespace) -> int:
    case = corpus.named(arguments.case_id)
    clause = arguments.clause_id and Clause(one_of("clause", arguments.clause_id, Clause))
    with Pool(arguments.backend, resolve(vars(arguments), Path.cwd()).timeout) as pool:
        if len(pool.described) > 1:
            raise InputError(f"repro takes one backend, not {', '.join(info.name for info in pool.infos)}")
        (backend,) = pool.described
        session = _session(pool, clause, standalone=arguments.issue)
        verdicts = session.judge(case, "") if pool.usable else []
        failure = _first_cause(session.scripts(), clause)
        if failure and not failure.script:
            raise InputError(f"{backend.info.name} fails `{failure.clause}` on that case. {failure.trial}")
        if failure:
            print(_issue(pool, failure) if arguments.issue else failure.script, end="")
            return 0

        info = backend.info
        why = f"cannot run here ({info.absent})" if info.absent else "does not fail that here"
        try:
            script = pool.workers[backend.source].ask(messages.Script(info.name, case, None, clause))
        except WorkerFailed as error:
            raise InputError(str(error)) from None
        if arguments.issue:
            errors = dict.fromkeys(verdict.message for verdict in verdicts if verdict.outcome == Outcome.ERROR)
            if errors:
                why = ": ".join(["cannot be judged", *errors])
            raise InputError(f"no issue to write: {info.name} {why}")
        print(script, end="")
        say(f"{info.name} {why}, so the script checks whole results at their widest budget", file=sys.stderr)
    return 0


def _first_cause(failures: list[Verdict], clause: Clause | None) -> Verdict | None:
    """The first failure with a script, and if there is a choice, one that follows from no other."""
    if clause:
        failures = [verdict for verdict in failures if verdict.clause == clause]
    return min(failures, key=lambda verdict: (not verdict.script, verdict.follows is not None), default=None)


def _session(pool: Pool, clause: Clause | None, *, standalone: bool) -> Session:
    clauses = [clause] if clause in SPOT_CHECKS else []
    return Session(pool, Gate(Settings(no_known=True)), clauses, standalone_scripts=standalone)


def _issue(pool: Pool, failure: Verdict) -> str:
    (backend,) = pool.infos
    seen = list[Verdict]()
    least = Gate(Settings()).label(_shrunk(pool, failure, seen), backend)
    pool.close()  # the script needs the device's memory
    if least.script and not needs_of(least.script):  # any other has been tried with what it needs
        least = replace(least, trial=_trial(least.script))
    text = issue_text(Cause([least]), backend, Plan.for_fuzzing(0).header(pool.infos), seen)
    origin = "" if least.case == failure.case else f"\nThe case was shrunk from `{failure.case}`.\n"
    return text + origin


def _shrunk(pool: Pool, failure: Verdict, seen: list[Verdict]) -> Verdict:
    """The same fault on the smallest case that is found in time. Adds every verdict on the way to `seen`."""
    deadline = time.monotonic() + _SHRINK_SECONDS
    sessions: dict[str, Session] = {}  # of the cases that have the fault
    family = "" if failure.clause in SPOT_CHECKS else "fuzz"  # which gets no spot checks

    @cache
    def fails(case: Case) -> bool:
        left = deadline - time.monotonic()
        if left <= 0:
            return False
        progress("shrinking, seconds", int(_SHRINK_SECONDS - left), _SHRINK_SECONDS, f"at {case.id:.100}")
        # A session of its own, since one gives up on a kernel that fails case after case.
        session = _session(pool, failure.clause, standalone=True)
        verdicts = session.judge(case, family)
        seen.extend(verdicts)
        if any(_same_fault(verdict, failure) for verdict in verdicts):
            sessions[case.id] = session
        return case.id in sessions

    with Progress() as progress:
        least = smallest(Case.parse(failure.case), fails)
    scripted = sessions[least.id].scripts() if least.id != failure.case else []
    return next((verdict for verdict in scripted if verdict.script and _same_fault(verdict, failure)), failure)


def _same_fault(verdict: Verdict, failure: Verdict) -> bool:
    """A smaller case may raise for another reason, such as a head dim that the kernel lacks."""
    same_kind = verdict.failure_kind == failure.failure_kind
    return same_kind and (verdict.outcome not in DIED or len(causes_of([failure, verdict])) == 1)


def _trial(script: str) -> str:
    """What the script does when it is run as a maintainer will run it: in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "repro.py").write_text(script, encoding="utf-8")
        command = [sys.executable, "repro.py"]
        try:
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=COMPILE_SECONDS
            )
        except subprocess.TimeoutExpired:
            return f"Run in an empty folder, the script had not ended after {COMPILE_SECONDS:.0f} seconds."
    if not done.returncode:
        return "Run in an empty folder, the script passed. The fault may come and go, or need an earlier call."
    ending = f"exit status {done.returncode}" if done.returncode > 0 else f"signal {-done.returncode}"
    printed = (done.stderr or done.stdout).replace(f"{folder}/", "")
    output = "\n".join(one_line(line)[:300] for line in printed.splitlines()[-6:]).strip()
    sentence = f"Run in an empty folder, the script ended with {ending}"
    return f"{sentence}: {output}" if output else f"{sentence}."
