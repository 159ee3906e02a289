"""The commands that only read and write files."""

import sys
from argparse import Namespace
from pathlib import Path

from attn_conformance.cases.user_input import InputError
from attn_conformance.reports import results
from attn_conformance.reports.combine import combine
from attn_conformance.reports.text import one_line, say
from attn_conformance.settings import GATE_NAMES, Settings, resolve


def accept(arguments: Namespace) -> int:
    from attn_conformance.gate.accept import accept

    path = resolve(vars(arguments), Path.cwd()).expectations
    if path is None:
        raise InputError("accept needs --expectations FILE, the file to write")
    say(accept(combine([*map(results.read, arguments.results)]), Path(path)))
    return 0


def report(arguments: Namespace) -> int:
    from attn_conformance.gate import conclusion
    from attn_conformance.gate.ruling import Gate
    from attn_conformance.reports.export import write_report

    settings = resolve(vars(arguments), Path.cwd())
    if arguments.junit and Path(arguments.junit).is_file():  # it must not stand for a ruling that cannot be made
        Path(arguments.junit).unlink()
    given = [*map(results.read, arguments.results)]
    runs = combine(given)
    gate = Gate(settings) if any(getattr(arguments, name) for name in ("gate", *GATE_NAMES)) else None
    runs = [*map(gate.relabel, runs)] if gate else runs
    write_report(runs, Path(settings.out), deviations_of=(gate or Gate(Settings())).entries_for)
    ruled = [(gate.rule(run), run) for run in runs] if gate else []
    if gate:
        conclusion.write_ci_files(ruled, settings)
    say(conclusion.report_text(runs, ruled, Path(settings.out) / "index.html", arguments.verbose))
    for run in runs:
        if not run.is_whole and not gate:
            say(one_line(f"attn-conformance: {run.path} is partial: {run.why_not_whole}"), file=sys.stderr)
    # Joining shards is a CI step, where a missing or unfinished one must not pass unnoticed.
    joined = combine([run for run in given if run.header.shard])
    if any(run.partial or (run.stopped_early and not gate) for run in joined):
        return 2
    return max((ruling.exit_status for ruling, _ in ruled), default=0)


def diff(arguments: Namespace) -> int:
    from attn_conformance.reports.baseline import Move
    from attn_conformance.reports.changes import changes_text
    from attn_conformance.reports.diff import compare

    old = results.read(arguments.old)
    new = results.read(arguments.new)
    if not {verdict.backend for verdict in old.verdicts} & {verdict.backend for verdict in new.verdicts}:
        raise InputError("nothing was compared: the runs have no backend in common")
    difference = compare(old, new)
    say(changes_text(difference, old, new))
    if new.partial or (new.stopped_early and not difference.is_worse):
        raise InputError(f"{new.path} is partial: {new.why_not_whole}")
    if difference.is_worse:
        return 1
    if not old.is_whole and any(change.move == Move.UNSEEN for change in difference.changes):
        raise InputError(f"{old.path} is partial, and did not reach checks that fail now: {old.why_not_whole}")
    return 0


def init(arguments: Namespace) -> int:
    path = Path(arguments.path)
    if path.suffix != ".py":
        raise InputError(f"{path}: a kernel file must end in .py")
    if path.exists():
        raise InputError(f"{path} already exists; give another name")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text((Path(__file__).with_name("starters") / f"{arguments.layout}.py").read_text())
    say(f"wrote {path}; put your kernel in it, then: attn-conformance run --backend {path} --profile gate")
    return 0
