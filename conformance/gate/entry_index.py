"""Finds the entries that speak of a verdict without trying them all."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import product

from attn_conformance.cases.selector import terms
from attn_conformance.gate.expectations import Entry
from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.records import Verdict


class Index:
    """Files each selector under the term that the fewest others need. A case then looks under its own terms."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = list(entries)
        self._places: dict[str, dict[str, list[int]]] = defaultdict(dict)  # by clause, then term; "" is any case
        uses = Counter(term for entry in self.entries for selector in entry.cases for term in selector.required)
        for place, entry in enumerate(self.entries):
            rarest = {min(selector.required, key=uses.__getitem__, default="") for selector in entry.cases}
            for term, clause in product(rarest or {""}, entry.clauses):
                self._places[clause].setdefault(term, []).append(place)

    def selecting(self, verdict: Verdict) -> Iterator[Entry]:
        return (entry for entry in self._candidates(verdict) if entry.selects(verdict))

    def covering(self, verdict: Verdict) -> Iterator[Entry]:
        return (entry for entry in self._candidates(verdict) if entry.covers(verdict))

    def _candidates(self, verdict: Verdict) -> Iterator[Entry]:
        """In the order of the file."""
        if filed := self._places.get(verdict.clause):
            lists = [filed[term] for term in ("", *terms(case_of(verdict.case))) if term in filed]
            yield from (self.entries[place] for place in merge(*lists))
