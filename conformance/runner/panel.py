"""The backends of a run: which were asked for, which can run here, and their workers."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from attn_conformance.backends import discovery
from attn_conformance.cases.words import InputError, unknown
from attn_conformance.judge.observation import Traits
from attn_conformance.reports.records import BackendInfo
from attn_conformance.runner.describe import Description
from attn_conformance.runner.supervisor import Worker, WorkerFailed


class Panel:
    def __init__(self, patterns: Sequence[str], timeout: float) -> None:
        """Each pattern is a name, a glob or a `.py` file; none means every backend."""
        self.workers: dict[str, Worker] = {}
        self.timeout = timeout
        self._threads = ThreadPoolExecutor(32)
        self.submit = self._threads.submit
        self._patterns = [pattern.strip() for pattern in patterns]
        try:
            self.described = self._describe()
        except BaseException:
            self.close()
            raise
        self.infos = [backend.info for backend in self.described]
        self.usable = [backend for backend in self.described if backend.info.absent is None]
        for source in self.workers.keys() - {backend.source for backend in self.usable}:
            self.workers[source].stop()

    def __enter__(self) -> "Panel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()
        self._threads.shutdown(cancel_futures=True)

    def require(self) -> None:
        """A name that was asked for must be able to run, and a glob must match something that can."""
        for pattern in self._patterns or ["*"]:
            asked = [backend.info for backend in self.described if _asks_for(pattern, backend)]
            absent = [info for info in asked if info.absent]
            if absent and (len(absent) == len(asked) or _is_file(pattern)):
                raise InputError(f"{absent[0].name} cannot run here: {absent[0].absent}")

    def _describe(self) -> list[Description]:
        files = [pattern for pattern in self._patterns if _is_file(pattern)]
        globs = [pattern for pattern in self._patterns if pattern not in files] if self._patterns else ["*"]
        for file in files:
            if not Path(file).is_file():
                raise InputError(f"{file}: no such kernel file")
        names = {source: [b.name for b in discovery.built_in(source)] for source in discovery.BUILT_IN if globs}
        known = [name for group in names.values() for name in group]
        sources = [source for source, group in names.items() if any(fnmatchcase(n, g) for n in group for g in globs)]
        if set(globs) - set(known):
            sources += discovery.entry_points()
        sources += [str(Path(file).resolve()) for file in files]
        self.workers = {source: Worker(source, self.timeout) for source in sources}
        described = [b for group in self._threads.map(self._describe_source, self.workers.values()) for b in group]
        for glob in globs:
            if not any(_asks_for(glob, backend) for backend in described):
                raise unknown("backend", glob, [*known, *(n for w in self.workers.values() for n in w.names)])
        seen: dict[str, str] = {}
        for backend in described:
            if seen.setdefault(backend.info.name, backend.source) != backend.source:
                raise InputError(f"{seen[backend.info.name]} and {backend.source} both define {backend.info.name!r}")
        return described

    def _describe_source(self, worker: Worker) -> list[Description]:
        source, patterns = worker.source, self._patterns or ["*"]
        try:
            worker.start()
        except WorkerFailed as failure:
            if _is_file(source):
                raise InputError(f"cannot load {source}: {failure}") from None
            return [_absent(source, source, f"cannot be loaded: {failure}")]
        described = []
        for name in worker.names:
            if _is_file(source) or any(fnmatchcase(name, pattern) for pattern in patterns):
                try:
                    described.append(worker.ask("describe", name))
                except WorkerFailed as failure:
                    described.append(_absent(name, source, f"importing its library failed: {failure}"))
        return described


def _absent(name: str, source: str, reason: str) -> Description:
    return Description(BackendInfo(name, source, absent=reason), Traits(name), source)


def _is_file(pattern: str) -> bool:
    return pattern.endswith(".py")


def _asks_for(pattern: str, backend: Description) -> bool:
    if _is_file(pattern):
        return backend.source == str(Path(pattern).resolve())
    # An entry point that did not load might have defined any name.
    return fnmatchcase(backend.info.name, pattern) or (backend.info.name == backend.source and "*" not in pattern)
