"""The backends of a run: which were asked for, which can run here, and their workers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from attn_conformance.backends import discovery
from attn_conformance.cases import Capabilities, Case
from attn_conformance.cases.user_input import InputError, one_of, unknown
from attn_conformance.reports.records import BackendInfo, Compiled
from attn_conformance.runner import messages, sanitizer
from attn_conformance.runner.describe import Description
from attn_conformance.runner.lanes import Lane
from attn_conformance.runner.process import COMPILE_SECONDS, CORES, Launcher
from attn_conformance.runner.reserve import JUDGES, Reserve
from attn_conformance.runner.supervisor import Worker, WorkerFailed
from attn_conformance.runner.worker import Role
from attn_conformance.settings import split_backend

_MAX_SPARES = 4
_SANITIZER_SLOWS = 20
_GUARDS_SLOW = 3
_SCRIPT_SECONDS = 120


class CannotLoad(InputError):
    def __init__(self, file: str, cause: str) -> None:
        super().__init__(f"cannot load {file}: {cause}")
        self.cause = cause


class _Choice(NamedTuple):
    """One value of `--backend`."""

    file: str  # empty for the built-in backends and those of entry points
    names: str  # a name or a glob

    @classmethod
    def parse(cls, pattern: str) -> "_Choice":
        file, names = split_backend(pattern)
        if file and not Path(file).is_file():
            raise InputError(f"{file}: no such kernel file")
        return cls(file and str(Path(file).resolve()), names)

    def picks(self, source: str, name: str) -> bool:
        in_reach = source == self.file if self.file else not _is_file(source)
        return in_reach and self._names(name)

    def among(self, described: list[Description]) -> list[Description]:
        in_reach = [backend for backend in described if not self.file or backend.source == self.file]
        named = [backend for backend in in_reach if self._names(backend.info.name)]
        if named or self.file:
            return named
        # A module that did not load stands under its own name, and might have defined any other.
        return [backend for backend in described if backend.info.name == backend.source]

    def _names(self, name: str) -> bool:
        return name == self.names or fnmatchcase(name, self.names)  # a name such as tile[64] is no glob of itself


class Pool:
    def __init__(
        self,
        patterns: Sequence[str],
        timeout: float,
        sanitize: str | None = None,
        *,
        reserve: Reserve | None = None,
        patience: float = COMPILE_SECONDS,
    ) -> None:
        """Each pattern is a name, a glob, `FILE.py` or `FILE.py:NAME`; none means every backend."""
        self.sanitize = sanitize and one_of("sanitizer", sanitize, sanitizer.CLAUSE_OF)
        self._sanitizer = tuple(sanitizer.command(self.sanitize)) if self.sanitize else ()
        self._watchers: dict[tuple[Worker, bool], Worker] = {}
        self.workers: dict[str, Worker] = {}  # by source
        self.helpers: list[Worker] = []
        self.helpers_started = False
        self._compiled: list[Compiled] = []
        self._reserve = reserve
        self._patience = patience
        self._own_judges = [] if reserve else [Worker(Launcher(""), timeout) for _ in range(JUDGES)]
        self.judges = reserve.judges if reserve else self._own_judges
        self.timeout = timeout
        self._clerks: dict[str, Worker] = {}
        self._blanks: list[Worker] = []
        self._lanes: dict[tuple[str, Case], Lane] = {}
        self._watched_lanes: dict[tuple[Lane, bool], Lane] = {}
        self._choices = [_Choice.parse(pattern.strip()) for pattern in patterns or ["*"]]
        try:
            self.described = self._describe()
        except BaseException:
            self.close()
            raise
        self.teams = [tuple(backend.info.name for backend in choice.among(self.usable)) for choice in self._choices]
        self._main_lanes = {backend.info.name: Lane([self.workers[backend.source]]) for backend in self.usable}
        for source, worker in self.workers.items():
            own = [backend.info for backend in self.usable if backend.source == source]
            worker.launcher.prepare = tuple(info.name for info in own)
            if any(info.arch != "cpu" for info in own):
                worker.launcher.spares = min(_MAX_SPARES, CORES // 4)
            if not own:
                worker.stop()

    @property
    def infos(self) -> list[BackendInfo]:
        return [backend.info for backend in self.described]

    @property
    def usable(self) -> list[Description]:
        return [backend for backend in self.described if backend.info.absent is None]

    def take_compiled(self) -> Compiled:
        """What the workers and the watchers have compiled since this was last asked."""
        total = Compiled()
        while self._compiled:
            total += self._compiled.pop()
        return total

    def note(self, name: str, domain: Capabilities, *, compiles: bool, **found: Any) -> None:
        """Keeps what planning has shown of a backend. `found` goes into its record."""
        for number, backend in enumerate(self.described):
            if backend.info.name == name:
                self.described[number] = replace(
                    backend, learnt=domain, compiles=compiles, info=replace(backend.info, **found)
                )

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in (
            *self.workers.values(),
            *self.helpers,
            *self._own_judges,
            *self._clerks.values(),
            *self._blanks,
            *self._watchers.values(),
        ):
            worker.launcher.close()
            worker.close(wait=False)
        if self._reserve:
            self._reserve.dismiss_judges()

    def _launcher(self, source: str, role: Role | None = None) -> Launcher:
        launcher = Launcher(source, role, self._reserve.blanks if self._reserve else None)
        launcher.patience = self._patience
        launcher.compiled = self._compiled
        return launcher

    def lane_for(self, name: str, case: Case) -> Lane:
        return self._lanes.get((name, case)) or self._main_lanes[name]

    def add_helper(self, worker: Worker, *, compilers: int | None = None) -> Worker:
        """One more worker for the same backends, which lasts as long as the run."""
        self.helpers.append(Worker(worker.launcher, self.timeout, compilers=compilers))
        return self.helpers[-1]

    def start_helpers(self) -> None:
        self.helpers_started = True
        for helper in self.helpers:
            helper.queue.submit(helper.start)

    def assign(self, team: Sequence[Worker], name: str, cases: Iterable[Case]) -> None:
        """All of `cases` go to one of `team`."""
        lane = Lane(team)
        self._lanes.update({(name, case): lane for case in cases})

    def clerk(self, backend: Description) -> Worker:
        """Gathers evidence, whose calls must neither wait for the cases nor come between them."""
        if backend.source not in self._clerks:
            self._clerks[backend.source] = Worker(self.workers[backend.source].launcher, self.timeout)
        return self._clerks[backend.source]

    def sanitizes(self, backend: Description) -> bool:
        return bool(self.sanitize) and backend.info.arch != "cpu"

    def watched_lane_for(self, backend: Description, case: Case) -> Lane:
        lane = self.lane_for(backend.info.name, case)
        key = lane, self.sanitizes(backend)
        if key not in self._watched_lanes:
            self._watched_lanes[key] = Lane([self._watcher(backend, own) for own in lane.team])
        return self._watched_lanes[key]

    def _watcher(self, backend: Description, own: Worker) -> Worker:
        """Calls the kernel under guard pages or a sanitizer. Each worker has one, so variants load side by side."""
        sanitized = self.sanitizes(backend)
        if (own, sanitized) not in self._watchers:
            role = Role(under=self._sanitizer) if sanitized else Role(guards=True)
            launcher = self._launcher(backend.source, role)
            launcher.surroundings = own.launcher.surroundings
            launcher.prepare = own.launcher.prepare
            slows = _SANITIZER_SLOWS if sanitized else _GUARDS_SLOW
            watcher = Worker(launcher, self.timeout * slows)
            watcher.queue.submit(watcher.start)
            self._watchers[own, sanitized] = watcher
        return self._watchers[own, sanitized]

    def free_memory(self, backend: Description) -> None:
        """Ends every process in which the backend's library has run. They must be idle."""
        for worker in (self.workers[backend.source], *self.helpers, self.clerk(backend), *self._watchers.values()):
            if worker.launcher.source == backend.source:
                worker.stop()

    def fresh(self, backend: Description) -> Worker:
        """A worker in which no kernel has run, for the caller to close."""
        launcher = self.workers[backend.source].launcher
        launcher.stock()
        return Worker(launcher, self.timeout)

    def blank(self, backend: Description) -> Worker:
        """A worker that has loaded nothing, in the surroundings of the backend's own, for the caller to close."""
        launcher = self._launcher("")
        launcher.surroundings = self.workers[backend.source].launcher.surroundings
        # Importing a library takes long, and so does starting under a sanitizer. A hang has a limit of its own.
        launcher.patience = min(self._patience, max(_SCRIPT_SECONDS, 2 * self.timeout))
        worker = Worker(launcher, self.timeout)
        self._blanks.append(worker)
        return worker

    def require(self) -> None:
        """A name that was asked for must be able to run, and a glob must match something that can."""
        for choice in self._choices:
            asked = [backend.info for backend in choice.among(self.described)]
            absent = [info for info in asked if info.absent]
            if absent and (len(absent) == len(asked) or choice.file):
                raise InputError(f"{absent[0].name} cannot run here: {absent[0].absent}")
        if self.sanitize and not any(map(self.sanitizes, self.usable)):
            raise InputError("--sanitize watches CUDA kernels, and none of these backends runs on a GPU")

    def _describe(self) -> list[Description]:
        """Starts a worker for each source that a choice may pick from, and asks each what it defines."""
        globs = [choice.names for choice in self._choices if not choice.file]
        sources = []
        built_in = []
        for source in discovery.BUILT_IN if globs else ():
            names = [backend.name for backend in discovery.built_in(source)]
            built_in += names
            named = any(fnmatchcase(name, glob) for name in names for glob in globs)
            if named or any(discovery.may_register(source, glob) for glob in globs):
                sources.append(source)
        if set(globs) - set(built_in):
            sources += discovery.entry_points()
        sources += [choice.file for choice in self._choices if choice.file]

        self.workers = {source: Worker(self._launcher(source), self.timeout) for source in sources}
        answers = [worker.queue.submit(self._describe_source, worker) for worker in self.workers.values()]
        described = [backend for answer in answers for backend in answer.result()]
        self._check_choices(described, built_in)
        _check_unique(described)
        return described

    def _check_choices(self, described: list[Description], built_in: list[str]) -> None:
        for choice in self._choices:
            if choice.among(described):
                continue
            if choice.file:
                defined = ", ".join(self.workers[choice.file].names)
                raise InputError(f"{choice.file} has no kernel named {choice.names!r}; it defines {defined}")
            self._blame_a_missing_engine(choice.names)
            loaded = [name for worker in self.workers.values() for name in worker.names]
            raise unknown("backend", choice.names, [*built_in, *loaded])

    def _blame_a_missing_engine(self, name: str) -> None:
        """An engine that does not import has no registry, so none of its rows has a name here."""
        for source, prefix in discovery.REGISTRIES.items():
            if name.startswith(prefix) and len(self.workers[source].names) == len(discovery.built_in(source)):
                why = self.workers[source].ask(messages.Describe(f"{prefix}auto")).info.absent
                raise InputError(f"{name} cannot run here: {why}")

    def _describe_source(self, worker: Worker) -> list[Description]:
        source = worker.launcher.source
        try:
            worker.start()
        except WorkerFailed as failure:
            if _is_file(source):
                raise CannotLoad(source, str(failure)) from None
            return [_absent(source, source, f"cannot be loaded: {failure}")]
        picked = [name for name in worker.names if any(choice.picks(source, name) for choice in self._choices)]
        unpicked = tuple(name for name in worker.names if name not in picked and _is_file(source))
        described = []
        for name in picked:
            try:
                backend = worker.ask(messages.Describe(name))
                described.append(replace(backend, info=replace(backend.info, unpicked=unpicked)))
            except WorkerFailed as failure:
                described.append(_absent(name, source, f"importing its library failed: {failure}"))
        return described


def _check_unique(described: list[Description]) -> None:
    sources: dict[str, str] = {}
    for backend in described:
        name = backend.info.name
        first = sources.setdefault(name, backend.source)
        if first != backend.source:
            raise InputError(f"{first} and {backend.source} both define {name!r}")


def _absent(name: str, source: str, reason: str) -> Description:
    return Description(BackendInfo(name, source, absent=reason), source)


def _is_file(pattern: str) -> bool:
    return pattern.endswith(".py")
