"""Appends verdicts to the results file as they come, so that a killed run keeps the cases that it has judged."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from attn_conformance.cases.user_input import InputError
from attn_conformance.gate.stale_files import held
from attn_conformance.reports import results
from attn_conformance.reports.files import write_atomically
from attn_conformance.reports.records import DECLINED, Closing, Header, Verdict
from attn_conformance.reports.text import plural
from attn_conformance.runner.smallest import awaiting_scripts


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class Attempt(NamedTuple):
    """An earlier attempt at the same run."""

    run: results.Run
    kept: list[Verdict]  # of the cases that each backend given them finished

    def unscripted_failures(self, *, all_scripts: bool) -> list[Verdict]:
        """Of the verdicts that are kept, those that it had yet to give a script.

        An attempt that finished has all that it was asked for, but `all_scripts` may ask for more.
        """
        if self.run.is_whole and not all_scripts:
            return []
        return awaiting_scripts(self.kept)


def earlier_attempt(folder: Path, header: Header, takers: Mapping[str, set[str]]) -> Attempt | None:
    """None if the folder holds no finished case.

    `takers` has, by id, the backends that are given each fitted case. Any other case has a verdict of every backend.
    """
    path = folder / results.FILE_NAME
    if not path.exists() or not path.stat().st_size:
        return None
    earlier = results.read(path)
    for name in ("command", "revision", "profile", "filters", "shard", "backends", "model"):
        if getattr(earlier.header, name) != getattr(header, name):
            raise InputError(f"cannot resume {path}: that run differs in its {name}; leave out --resume to start over")
    usable = {backend.name for backend in header.backends if not backend.absent}
    backends = defaultdict(set)
    for verdict in earlier.verdicts:
        backends[verdict.case].add(verdict.backend)
    if earlier.closing is None and backends:
        backends.popitem()  # the last case may have been cut short
    kept = [verdict for verdict in earlier.verdicts if backends[verdict.case] == takers.get(verdict.case, usable)]
    return Attempt(earlier, kept) if kept else None


def _kept_note(cases: int, header: Header, *, is_whole: bool) -> str:
    source = f"from an earlier run, started at {header.started}"
    if not is_whole:
        return f"--resume kept the old results of {plural(cases, 'case')} {source}"
    return f"nothing was run: --resume found the run already finished, so these are old results {source}"


class Stopwatch:
    def __init__(self) -> None:
        self._since = time.monotonic()

    def stamp(self, verdicts: list[Verdict]) -> list[Verdict]:
        """Notes the time since the last case. Backends run side by side, so those that ran the case share it."""
        since = self._since
        self._since = time.monotonic()
        # A verdict that replaces one on an earlier case comes after its backend's own.
        first = {v.backend: v for v in reversed(verdicts) if v.outcome not in DECLINED}
        share = round((self._since - since) / max(len(first), 1), 4)
        return [replace(v, seconds=share) if first.get(v.backend) is v else v for v in verdicts]


class Recorder:
    def __init__(
        self,
        folder: Path,
        header: Header,
        resume: bool = False,
        takers: Mapping[str, set[str]] = {},
        *,
        all_scripts: bool = False,
    ) -> None:
        self.path = folder / results.FILE_NAME
        self.notes = []
        with ExitStack() as resources:
            resources.enter_context(held(folder))
            attempt = earlier_attempt(folder, header, takers) if resume else None
            kept = attempt.kept if attempt else []
            self.done = {verdict.case for verdict in kept}
            self.unscripted = attempt.unscripted_failures(all_scripts=all_scripts) if attempt else []
            if attempt:
                earlier = attempt.run
                header = replace(header, started=earlier.header.started)
                is_whole = not earlier.partial and len(kept) == len(earlier.verdicts) and not self.unscripted
                self.notes.append(_kept_note(len(self.done), header, is_whole=is_whole))
            write_atomically({self.path: results.encode(header) + "".join(map(results.encode, kept))})
            self._file = resources.enter_context(self.path.open("ab", buffering=0))
            self._resources = resources.pop_all()

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def add(self, verdicts: Iterable[Verdict]) -> None:
        self.add_lines("".join(map(results.encode, verdicts)))

    def add_lines(self, lines: str) -> None:
        data = lines.encode()
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}; make room, then use --resume") from None

    def finish(self, closing: Closing) -> None:
        self.add_lines(results.encode(closing))
