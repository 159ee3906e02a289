"""Orders a run's cases and shares them among workers, so that variants compile side by side and failures come early.

Nothing is compiled ahead. A worker compiles a variant at its first case, and goes on to that variant's other cases.
"""

import os
from collections.abc import Iterator, Mapping
from itertools import cycle

import psutil

from attn_conformance.cases import Case, corpus
from attn_conformance.runner import messages
from attn_conformance.runner.agenda import Agenda
from attn_conformance.runner.describe import Description
from attn_conformance.runner.plan import Plan
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.process import CORES
from attn_conformance.runner.resources import elements, is_large
from attn_conformance.runner.supervisor import Worker

JOBS_VARIABLE = "ATTN_CONFORMANCE_COMPILE_JOBS"
_BYTES_PER_JOB = 6 * 2**30  # one FlashInfer module runs several nvcc processes
_BYTES_PER_COMPILER = 4 * 2**30  # nvcc takes 2.6 GB on a kernel for Hopper, and the workers need room too
_GPU_BYTES_PER_JOB = 3 * 2**30  # a worker takes about 1 GiB; the rest is left for the cases
_BYTES_PER_SHARER = 2 * 2**30  # it starts no compiler, and gets no large case
_MOST_SHARING = 8
_SHAPES_PER_JOB = 16  # fewer shapes compile in the time that a worker takes to start
# A variant's share of the first pass, in elements, so that the scheduler's window reaches every worker.
_FIRST_PASS = 2**18

# The cases that each variant serves, smallest first, with the name of its backend.
Variants = list[tuple[str, list[Case]]]


def start_ahead(pool: Pool, plan: Plan, *, failures_first: bool) -> None:
    """Has the helpers' processes load their library while a whole profile is fitted, which takes about as long."""
    if failures_first or not plan.profile or plan.filters:
        return
    sources = {backend.source for backend in pool.usable if backend.compiles}
    for source in sources:
        main = pool.workers[source]
        main.launcher.stock(_jobs(main) // len(sources) - 1)


def schedule(pool: Pool, agenda: Agenda, cases: Mapping[Case, str], *, failures_first: bool) -> dict[Case, str]:
    """The cases in the order to judge them in. The order does not depend on the number of workers."""
    smoke = corpus.select("smoke")

    def is_likely(case: Case) -> bool:
        """Whether it is one of `smoke`, or stands for one. Those catch the most for their cost."""
        turn = agenda.turns.get(case)
        return case in smoke or bool(turn and turn.from_smoke)

    by_source = {source: _variants(pool, agenda, source, list(cases)) for source in pool.workers}
    first_pass: dict[Case, None] = {}
    for source, variants in by_source.items():
        # The variant that serves the most is the one that a change is likeliest to have broken.
        variants.sort(key=lambda variant: (-sum(map(is_likely, variant[1])), -len(variant[1])))
        for _, served in variants:
            served.sort(key=lambda case: not is_likely(case))
        share = len(variants) / max(1, sum(map(len, by_source.values())))
        _share_variants(pool, pool.workers[source], variants, share)
        _share_shapes(pool, agenda, source, list(cases))
    for place in range(max(map(len, by_source.values()), default=0)):
        for variants in by_source.values():
            if place < len(variants):
                first_pass |= dict.fromkeys(_first_cases(variants[place][1]))

    if not failures_first:  # where the first failure would end the run, the first variant gets the cores to itself
        pool.start_helpers()
    rest = sorted(cases, key=lambda case: not is_likely(case)) if failures_first else cases
    return {case: cases[case] for case in (*first_pass, *rest)}


def _variants(pool: Pool, agenda: Agenda, source: str, cases: list[Case]) -> Variants:
    variants = []
    for backend in pool.usable:
        name = backend.info.name
        if backend.source == source and backend.compiles:
            served = pool.workers[source].ask_adapter(messages.Variants(name, agenda.given_to(name, cases)))
            variants += [(name, group) for group in served.values()]
    return variants


def _first_cases(served: list[Case]) -> Iterator[Case]:
    """The smallest in any event, so that the variant is compiled in the first pass."""
    yield min(served, key=elements)
    room = _FIRST_PASS
    for case in served:
        if elements(case) <= room:
            room -= elements(case)
            yield case


def _jobs(worker: Worker, bytes_each: int = _BYTES_PER_JOB) -> int:
    given = os.environ.get(JOBS_VARIABLE, "")
    if given.isdecimal():
        return int(given)
    limits = [24, CORES, psutil.virtual_memory().available // bytes_each]
    free = worker.ask(messages.FreeGpuMemory())
    if free is not None:
        limits.append(free // _GPU_BYTES_PER_JOB)
    return min(limits)


def _share_variants(pool: Pool, main: Worker, variants: Variants, share: float) -> None:
    """All of a variant's cases go to one worker: even a cached one can take seconds to load.

    `share` is this library's part of the run's variants, and so of its workers.
    """
    if len(variants) < 2:
        return
    jobs = min(round(share * _jobs(main)), len(variants))
    # Left alone, each build starts a compiler for every core, and together they run the machine out of memory.
    compilers = min(2 * CORES, psutil.virtual_memory().available // _BYTES_PER_COMPILER)
    for_each = max(2, int(share * compilers) // max(1, jobs))
    team = [main, *(pool.add_helper(main, compilers=for_each) for _ in range(jobs - 1))]
    # The first variant is the main worker's, which has already started.
    for place, (name, served) in enumerate(variants):
        pool.assign([team[place]] if place < len(team) else team, name, served)


def _share_shapes(pool: Pool, agenda: Agenda, source: str, cases: list[Case]) -> None:
    """Some libraries compile each shape, so the workers take the shapes in turn. One module's backends share a team."""
    main = pool.workers[source]
    team = [main]
    for backend in pool.usable:
        if backend.source != source or not backend.compiles_each_shape:
            continue
        shapes = _by_shape(backend, agenda.given_to(backend.info.name, cases))
        jobs = min(_jobs(main, _BYTES_PER_SHARER), _MOST_SHARING, len(shapes) // _SHAPES_PER_JOB)
        team += [pool.add_helper(main) for _ in range(jobs - len(team))]
        for worker, alike in zip(cycle(team), shapes):
            pool.assign([worker], backend.info.name, alike)


def _by_shape(backend: Description, cases: list[Case]) -> list[list[Case]]:
    shapes = dict[object, list[Case]]()
    for case in cases:
        if not (backend.capabilities.why_not(case) or is_large(case, on_gpu=False)):
            shapes.setdefault((case.q, case.kv, case.heads, case.kv_heads, case.d, case.dtype), []).append(case)
    return list(shapes.values())
