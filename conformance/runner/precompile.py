"""Compiles the variants that a run will need, side by side, before the first case."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from contextlib import suppress
from itertools import cycle

import psutil

from attn_conformance.cases import Case
from attn_conformance.runner import messages
from attn_conformance.runner.agenda import Agenda
from attn_conformance.runner.describe import Description
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.process import CORES
from attn_conformance.runner.resources import is_large
from attn_conformance.runner.supervisor import Worker, WorkerFailed

JOBS_VARIABLE = "ATTN_CONFORMANCE_COMPILE_JOBS"
_BYTES_PER_JOB = 6 * 2**30  # one FlashInfer module runs several nvcc processes
_GPU_BYTES_PER_JOB = 3 * 2**30  # a worker takes about 1 GiB; the rest is left for the cases
_BYTES_PER_SHARER = 2 * 2**30  # it starts no compiler, and gets no large case
_WARM_SECONDS = 3.0
_MOST_SHARING = 8
_SHAPES_PER_JOB = 16  # fewer shapes compile in the time that a worker takes to start

# A backend, and the cases that one of its variants serves, smallest first.
Variant = tuple[str, list[Case]]


def _jobs(worker: Worker, bytes_each: int = _BYTES_PER_JOB) -> int:
    given = os.environ.get(JOBS_VARIABLE, "")
    if given.isdecimal():
        return int(given)
    limits = [24, CORES, psutil.virtual_memory().available // bytes_each]
    free = worker.ask(messages.FreeGpuMemory())
    if free is not None:
        limits.append(free // _GPU_BYTES_PER_JOB)
    return min(limits)


def precompile(
    pool: Pool, cases: Iterable[Case], report: Callable[[str, int, int], None], agenda: Agenda | None = None
) -> None:
    """A variant's cases then go to the worker that compiled it: even a cached one can take seconds to load."""
    cases = list(cases)
    agenda = agenda or Agenda()
    for source, worker in pool.workers.items():
        names = [backend.info.name for backend in pool.usable if backend.source == source and backend.compiles]
        queue = deque[Variant]()
        for name in names:
            variants = worker.ask_adapter(messages.Variants(name, agenda.given_to(name, cases)))
            queue += [(name, group) for group in variants.values()]
        jobs = _jobs(worker) if len(queue) > 1 else 1
        if jobs > 1:
            _drain(pool, worker, queue, jobs, report)
        team = [worker]
        for backend in pool.usable:
            if backend.source == source and backend.compiles_each_shape:
                _share_shapes(pool, backend, agenda.given_to(backend.info.name, cases), team)


def _share_shapes(pool: Pool, backend: Description, cases: list[Case], team: list[Worker]) -> None:
    """Each shape is compiled when its first case comes, so the workers take the shapes in turn.

    The backends of one module share a team, which grows here as far as one of them needs.
    """
    main = team[0]
    shapes = dict[object, list[Case]]()
    for case in cases:
        if not (backend.capabilities.why_not(case) or is_large(case, on_gpu=False)):
            shapes.setdefault((case.q, case.kv, case.heads, case.kv_heads, case.d, case.dtype), []).append(case)
    jobs = min(_jobs(main, _BYTES_PER_SHARER), _MOST_SHARING, len(shapes) // _SHAPES_PER_JOB)
    team += [pool.add_helper(main) for _ in range(jobs - len(team))]
    for worker, alike in zip(cycle(team), shapes.values()):
        pool.assign(worker, backend.info.name, alike)


def _drain(pool: Pool, main: Worker, queue: deque[Variant], jobs: int, report: Callable[[str, int, int], None]) -> None:
    total = len(queue)
    start = time.monotonic()
    finished = list[str]()

    def work(worker: Worker) -> None:
        """A helper that cannot start, or finds no memory, leaves its cases to the main worker."""
        with suppress(IndexError, WorkerFailed):
            worker.start()
            while True:
                name, cases = queue.popleft()
                if worker.attempt(messages.Attempt(name, cases[0])).starved and worker is not main:
                    return
                pool.assign(worker, name, cases)
                finished.append(name)

    futures = [main.queue.submit(work, main)]
    try:
        while wait(futures, timeout=0.2).not_done:
            report("compiling", len(finished), total)
            # With a warm cache the one worker may be through before others could even import the library.
            spent = time.monotonic() - start
            left = spent * len(queue) / (len(finished) + 1)
            if len(futures) == 1 and spent > _WARM_SECONDS and left > 4 * _WARM_SECONDS:
                helpers = [pool.add_helper(main) for _ in range(min(jobs - 1, len(queue)))]
                futures += [helper.queue.submit(work, helper) for helper in helpers]
    finally:
        queue.clear()
