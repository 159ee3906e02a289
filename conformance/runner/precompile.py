"""Compiles the variants that a run will need, side by side, before the first case."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import wait

import psutil

from attn_conformance.cases import Case
from attn_conformance.runner.panel import Panel
from attn_conformance.runner.supervisor import Worker

JOBS_VARIABLE = "ATTN_CONFORMANCE_COMPILE_JOBS"
_BYTES_PER_JOB = 6 * 2**30  # one FlashInfer module runs several nvcc processes
_WARM_SECONDS = 3.0


def _jobs() -> int:
    given = os.environ.get(JOBS_VARIABLE, "")
    return (
        int(given)
        if given.isdecimal()
        else min(os.cpu_count() or 1, psutil.virtual_memory().available // _BYTES_PER_JOB, 24)
    )


def precompile(panel: Panel, cases: Iterable[Case], report: Callable[[str, int, int], None]) -> None:
    """The libraries' own disk caches carry the results over to the workers that judge."""
    cases = list(cases)
    for source, worker in panel.workers.items():
        names = [backend.info.name for backend in panel.usable if backend.source == source and backend.compiles]
        queue = deque((name, case) for name in names if _jobs() > 1 for case in worker.ask("variants", name, cases))
        if len(queue) > 1:
            _drain(panel, worker, queue, report)


def _drain(panel: Panel, main: Worker, queue: deque[tuple[str, Case]], report: Callable[[str, int, int], None]) -> None:
    total, finished = len(queue), [time.monotonic()]

    def work(worker: Worker) -> None:
        while queue:
            try:
                name, case = queue.popleft()
            except IndexError:
                return
            worker.observe("observe", name, case, (), {})
            finished.append(time.monotonic())

    futures, helpers = [panel.submit(work, main)], list[Worker]()
    try:
        while wait(futures, timeout=0.2).not_done:
            report("compiling", len(finished) - 1, total)
            # With a warm cache the one worker is through before others could even import the library.
            if not helpers and time.monotonic() - finished[-1] > _WARM_SECONDS:
                helpers = [Worker(main.source, main.timeout) for _ in range(min(_jobs() - 1, len(queue)))]
                futures += [panel.submit(work, helper) for helper in helpers]
    finally:
        queue.clear()
        for helper in helpers:
            helper.close()
