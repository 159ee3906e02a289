"""Appends verdicts to the results file as they come, so that a killed run loses at most its current case."""

import fcntl
import os
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path

from attn_conformance.cases.words import InputError
from attn_conformance.reports import results
from attn_conformance.reports.files import write_atomically
from attn_conformance.reports.records import Closing, Header, Verdict


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def finished_verdicts(folder: Path, header: Header) -> list[Verdict]:
    """From an earlier attempt at the same run, the verdicts of the cases that every backend finished."""
    path = folder / results.FILE_NAME
    if not path.exists() or not path.stat().st_size:
        return []
    earlier = results.read(path)
    for name in ("command", "revision", "profile", "filters", "shard", "backends"):
        if getattr(earlier.header, name) != getattr(header, name):
            raise InputError(f"cannot resume {path}: that run differs in its {name}; leave out --resume to start over")
    usable, backends = {backend.name for backend in header.backends if not backend.absent}, defaultdict(set)
    for verdict in earlier.verdicts:
        backends[verdict.case].add(verdict.backend)
    if earlier.closing is None and backends:
        backends.popitem()  # the last case may have been cut short
    return [verdict for verdict in earlier.verdicts if backends[verdict.case] == usable]


class Recorder:
    def __init__(self, folder: Path, header: Header, resume: bool = False) -> None:
        self.path = folder / results.FILE_NAME
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._folder = os.open(folder, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"cannot use {folder} for results: {error.strerror}") from None
        try:
            try:
                fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another run is writing to {folder}; give this one its own --out") from None
            kept = finished_verdicts(folder, header) if resume else []
            write_atomically({self.path: results.encode(header) + "".join(map(results.encode, kept))})
            (folder / "index.html").unlink(missing_ok=True)  # it shows the run that was just replaced
            self._file = self.path.open("ab", buffering=0)
        except BaseException:
            os.close(self._folder)
            raise
        self.done = {verdict.case for verdict in kept}

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()
        os.close(self._folder)

    def add(self, verdicts: Iterable[Verdict]) -> None:
        self.add_lines("".join(map(results.encode, verdicts)))

    def add_lines(self, lines: str) -> None:
        data = lines.encode()
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}; make room, then use --resume") from None

    def finish(self, cases: int, abandoned: dict[str, str]) -> None:
        self.add_lines(results.encode(Closing(now(), cases, abandoned)))
