"""Which cases get the spot checks. It depends on the case and backend alone, so shards and resumed runs agree."""

import zlib
from collections.abc import Collection
from functools import cache

from attn_conformance.cases import Case, corpus
from attn_conformance.clauses import WATCHED
from attn_conformance.measure.sightings import AtGuards
from attn_conformance.reports.clauses import PROPERTIES, SPOT_CHECKS, Clause
from attn_conformance.runner.describe import Description
from attn_conformance.runner.resources import elements, is_large

_ONE_IN = 32


class SpotChecks:
    def __init__(self, clauses: Collection[Clause] = (), named: Collection[Case] = ()) -> None:
        """`clauses` are those that the run is limited to, and `named` the cases that were asked for by id."""
        self._clauses = clauses
        self._named = named

    def of(self, case: Case, family: str, backend: Description, *, from_smoke: bool = False) -> tuple[Clause, ...]:
        """`from_smoke` says that the case was fitted to the backend from one of `smoke`, all of which get them."""
        chosen = self._chosen(case, family, backend, from_smoke)
        if backend.ranks:  # guards, streams and graphs belong to a process, and its ranks run in others
            return tuple(clause for clause in chosen if clause in PROPERTIES)
        return chosen

    def _chosen(self, case: Case, family: str, backend: Description, from_smoke: bool) -> tuple[Clause, ...]:
        on_gpu = backend.info.arch != "cpu"
        if case.reaches_far or family == "fuzz":  # the fuzzer would shrink towards other verdicts
            return ()
        if self._clauses:
            return tuple(clause for clause in SPOT_CHECKS if clause in self._clauses)
        if _too_costly(case, on_gpu=on_gpu):
            return ()
        if family not in corpus.FAMILIES or case in self._named or from_smoke or _in_sample(case):
            return SPOT_CHECKS
        if on_gpu and elements(case) <= 2**22 and case.scores <= 2**24:
            # A GPU's host has cores to spare, so a watcher does this one while the case's own worker goes on.
            return (WATCHED[AtGuards.tool],)
        return ()


def _too_costly(case: Case, *, on_gpu: bool) -> bool:
    if on_gpu:
        return elements(case) > 2**24 or case.scores > 2**27
    return is_large(case, on_gpu=False)


def _in_sample(case: Case) -> bool:
    return bool(case.reuse) or case in _smoke() or zlib.crc32(case.id.encode()) % _ONE_IN == 0


@cache
def _smoke() -> corpus.Selection:
    return corpus.select("smoke")
