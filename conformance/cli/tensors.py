"""The command that judges the tensors in a file."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from attn_conformance.cases import features
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.direct import bad_inputs, dumps, file_entries, file_results
from attn_conformance.direct.judging import terms
from attn_conformance.direct.keywords import KEYWORDS, Given
from attn_conformance.direct.problems import read
from attn_conformance.direct.result import Result, Status
from attn_conformance.reports.text import one_line, say
from attn_conformance.settings import resolve


def check(arguments: Namespace) -> int:
    path = Path(arguments.file)
    entries = dumps.load(path)
    try:
        given, unused = _given(entries, arguments)
        given, result, notes = file_results.judged(_on("cuda" if torch.cuda.is_available() else "cpu", given))
        problem = read(_on("cpu", given))[0]
    except InputError as error:
        raise InputError(one_line(f"{path}: {error}")) from None
    if result is None and (bad := bad_inputs.BadInputs(problem).notes):
        result = Result(Status.BAD_INPUTS, terms(problem), notes=tuple(bad))
    if result is None and not arguments.backend:
        held = f"no entry is named like out among {file_entries.listed([*entries])}"
        raise InputError(one_line(f"{path}: {held}; choose with --name out=ENTRY, or run a kernel with --backend"))
    for note in (*notes, *[f"not used: {file_entries.listed(unused)}"] * bool(unused)):
        say(one_line(f"note: {note}"))
    if result is not None:
        say(f"{one_line(str(path))}: {result}")
    statuses = [result.status] if result is not None else []
    statuses += _replay(problem, path, arguments) if arguments.backend else []
    return 1 if Status.WRONG in statuses else 0 if set(statuses) == {Status.RIGHT} else 2


def _given(entries: dict[str, Any], arguments: Namespace) -> tuple[Given, list[str]]:
    """Flags override the file."""
    for pick in (pick for pick in arguments.name if "=" not in pick):
        raise InputError(f"--name takes NAME=ENTRY, such as q=query_states, not {pick!r}")
    flags = {name: x for name, x in vars(arguments).items() if name in (*KEYWORDS, "dtype") and x is not None}
    if "window" in flags:
        flags["window"] = features.BY_KEYWORD["window"].syntax.value("--window", flags["window"])
    picks = dict.fromkeys(flags, "") | dict(pick.split("=", 1) for pick in arguments.name)
    given, unused = file_entries.recognised(
        file_entries.under(arguments.under, entries) if arguments.under else entries, picks
    )
    given = {name: x for name, x in (given | flags).items() if x is not None}
    return file_results.in_dtype(given, dtype) if (dtype := given.pop("dtype", None)) is not None else given, unused


def _on(device: str, given: Given) -> Given:
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in given.items()}


def _replay(problem: Problem, path: Path, arguments: Namespace) -> list[Status]:
    from attn_conformance.direct.replay import Replayer
    from attn_conformance.runner.pool import Pool

    settings = resolve(vars(arguments), Path.cwd())
    statuses = []
    with Pool(arguments.backend, settings.timeout) as pool:
        pool.require()
        for backend in pool.usable:
            replay = Replayer(backend, pool.workers[backend.source])
            name = one_line(backend.info.name)
            try:
                run = replay.run(replay.adapted(problem))
            except InputError as error:
                say(one_line(f"{name}: not run; {error}"))
                continue
            statuses.append(run.result.status)
            say(f"{name}: {run.result}")
            if run.result.status == Status.WRONG:
                say("\n".join(f"  {one_line(line)}" for line in replay.shrink(run, Path(settings.out) / path.stem)))
    return statuses or [Status.UNPROVEN]
