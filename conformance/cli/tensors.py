"""The command that judges the tensors in a file."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from attn_conformance.cases import features
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.direct import dumps, file_entries, file_results
from attn_conformance.direct.bad_inputs import BadInputs
from attn_conformance.direct.file_entries import SortedEntries
from attn_conformance.direct.judging import terms
from attn_conformance.direct.keywords import KEYWORDS, RESULTS, Given
from attn_conformance.direct.problems import read
from attn_conformance.direct.result import Result, Status
from attn_conformance.direct.translation import Translation
from attn_conformance.direct.unreadable import nan_failure
from attn_conformance.reports.text import one_line, say
from attn_conformance.settings import resolve


def check(arguments: Namespace) -> int:
    path = Path(arguments.file)
    entries = dumps.load(path)
    try:
        result, problem = _judge_file(entries, arguments)
    except InputError as error:
        raise InputError(one_line(f"{path}: {error}")) from None
    statuses = []
    if result is not None:
        say(f"{one_line(str(path))}: {result}")
        statuses.append(result.status)
    if arguments.backend and problem is not None:
        statuses += _replay(problem, path, arguments)
    return max(statuses, key=lambda status: status.gravity, default=Status.UNPROVEN).exit_status


def _judge_file(entries: dict[str, Any], arguments: Namespace) -> tuple[Result | None, Problem | None]:
    """The result if the file holds an output, and the problem if it can be told."""
    flags = _flags(arguments)
    if arguments.under:
        entries = file_entries.under(arguments.under, entries)
    found = file_entries.sort_entries(entries, picks=_picks(arguments), ignored=arguments.ignore, settled=flags)
    if found.not_understood:
        return _failure_despite_unknown_entries(found, entries), None

    stored_dtype = found.arguments.pop("dtype", None)
    dtype = flags.pop("dtype", stored_dtype)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    call = found.arguments if dtype is None else file_results.in_dtype(found.arguments, dtype)
    translation = Translation(_on(device, call), flags)
    given, result, notes = file_results.judged(translation.given, translation.doubts)
    problem, _ = read(_on("cpu", given))

    if result is None:
        result = _without_an_output(problem, given, entries, replays=bool(arguments.backend))
    elif not arguments.backend:  # a replay has a use for dout
        result = file_results.with_unused_loss_noted(result, given)
    if found.unused:
        notes.append(f"not used: {file_entries.listed(found.unused)}")
    for note in notes:
        say(one_line(f"note: {note}"))
    return result, problem


def _flags(arguments: Namespace) -> dict[str, Any]:
    """The keywords that the command line gives. They override the file's."""
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    flags = {name: value for name, value in given.items() if name in (*KEYWORDS, "dtype")}
    if "window" in flags:
        flags["window"] = features.BY_KEYWORD["window"].syntax.value("--window", flags["window"])
    return flags


def _picks(arguments: Namespace) -> dict[str, str]:
    picks = {}
    for pick in arguments.name:
        name, equals, entry = pick.partition("=")
        if not equals:
            raise InputError(f"--name takes NAME=ENTRY, such as q=query_states, not {pick!r}")
        picks[name] = entry
    return picks


def _failure_despite_unknown_entries(found: SortedEntries, entries: dict[str, Any]) -> Result:
    """Only NaN is wrong whatever those entries mean. Otherwise they stop the check."""
    why = f"what {file_entries.listed(found.not_understood)} means is not known, and it could change the answer"
    others = [value for name, value in found.arguments.items() if name not in RESULTS]
    others += [entries[entry] for entry in found.not_understood]
    failure = nan_failure(found.arguments, other_arguments=others, why_unreadable=why)
    if failure is None:
        advice = "say what an entry is with --name NAME=ENTRY, or that it does not matter with --ignore ENTRY"
        raise InputError(f"not judged: {why}; {advice}")
    return failure


def _without_an_output(problem: Problem, given: Given, entries: dict[str, Any], *, replays: bool) -> Result | None:
    if bad_inputs := BadInputs(problem).notes:
        return Result(Status.BAD_INPUTS, terms(problem), notes=tuple(bad_inputs))
    missing = f"no entry is named like out among {file_entries.listed(entries)}; choose with --name out=ENTRY"
    if not replays:
        raise InputError(f"{missing}, or run a kernel with --backend")
    for name in RESULTS:
        if name in given:
            raise InputError(f"{name} cannot be judged: {missing}, or leave it out with --name {name}=")
    return None


def _on(device: str, given: Given) -> Given:
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in given.items()}


def _replay(problem: Problem, path: Path, arguments: Namespace) -> list[Status]:
    from attn_conformance.direct.replay import Replayer
    from attn_conformance.runner.pool import Pool

    settings = resolve(vars(arguments), Path.cwd())
    statuses = []
    with Pool(arguments.backend, settings.timeout) as pool:
        pool.require()
        for backend in pool.usable:
            replayer = Replayer(backend, pool)
            name = one_line(backend.info.name)
            try:
                rerun = replayer.first_run(problem)
            except InputError as error:
                say(one_line(f"{name}: not run; {error}. It was not judged; to do without it, narrow --backend"))
                statuses.append(Status.UNPROVEN)
                continue
            statuses.append(rerun.result.status)
            say(f"{name}: {rerun.result}")
            if rerun.result.status == Status.WRONG:
                for line in replayer.shrink(rerun, Path(settings.out) / path.stem):
                    say(f"  {one_line(line)}")
    return statuses or [Status.UNPROVEN]
