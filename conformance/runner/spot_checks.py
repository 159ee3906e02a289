"""Which cases get the spot checks. It depends on the case alone, so that shards and resumed runs agree."""

import zlib
from collections.abc import Collection
from functools import cache

from attn_conformance.cases import Case, corpus
from attn_conformance.reports.clauses import SPOT_CHECKS, Clause
from attn_conformance.runner.describe import Description
from attn_conformance.runner.resources import elements, is_large

_ONE_IN = 32


class SpotChecks:
    def __init__(self, clauses: Collection[Clause] = (), named: Collection[Case] = ()) -> None:
        """`clauses` are those that the run is limited to, and `named` the cases that were asked for by id."""
        self._clauses = clauses
        self._named = named

    def of(self, case: Case, family: str, backend: Description) -> tuple[Clause, ...]:
        on_gpu = backend.info.arch != "cpu"
        if "far" in case.views or family == "fuzz":  # the fuzzer would shrink towards other verdicts
            return ()
        if self._clauses:
            return tuple(clause for clause in SPOT_CHECKS if clause in self._clauses)
        if elements(case) > 2**24 or case.scores > 2**27 if on_gpu else is_large(case, on_gpu=False):
            return ()
        if family not in corpus.FAMILIES or case in self._named or _in_sample(case):
            return SPOT_CHECKS
        # On a GPU's host, another worker does this one while the case's own goes on.
        return (Clause.BOUNDS,) if on_gpu and elements(case) <= 2**22 and case.scores <= 2**24 else ()


def _in_sample(case: Case) -> bool:
    return bool(case.reuse) or case in _smoke() or zlib.crc32(case.id.encode()) % _ONE_IN == 0


@cache
def _smoke() -> corpus.Selection:
    return corpus.select("smoke")
