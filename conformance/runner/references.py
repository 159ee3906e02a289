"""Problems and their references, kept by a judging process for the next kernel that is given the same cases."""

import random
from collections.abc import Collection, Sequence
from typing import NamedTuple

from attn_conformance.cases import Case, tensors
from attn_conformance.cases.problem import Problem
from attn_conformance.judge import judge_all
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.findings import Findings
from attn_conformance.measure.sections import Section
from attn_conformance.reports.clauses import Clause
from attn_conformance.runner.resources import elements

_LARGEST_SHARE = 16  # no case may take more than one part in so many


class _KeptReference(NamedTuple):
    problem: Problem
    expected: dict[tuple[range, range], Expected]  # by the sequences and KV heads of each section


class References:
    def __init__(self, most_bytes: int = 0) -> None:
        self.most_bytes = most_bytes
        self.bytes = 0
        self._kept: dict[Case, _KeptReference] = {}
        self._chance = random.Random(0)

    def judge(self, case: Case, answers: Sequence[Answer], clauses: Collection[Clause]) -> list[Findings]:
        if _bytes(case) * _LARGEST_SHARE > self.most_bytes:
            return judge_all(tensors.build(case), answers, clauses)
        kept = self._kept.get(case) or self._keep(case)

        def expect(section: Section) -> Expected:
            place = (section.sequences, section.kv_heads)
            if place not in kept.expected:
                kept.expected[place] = Expected(section)
            return kept.expected[place]

        return judge_all(kept.problem, answers, clauses, expect=expect)

    def _keep(self, case: Case) -> _KeptReference:
        # Each run asks in the same order, so dropping the oldest would always drop the one that is needed next.
        while self.bytes + _bytes(case) > self.most_bytes:
            dropped = self._chance.choice(list(self._kept))
            del self._kept[dropped]
            self.bytes -= _bytes(dropped)
        self._kept[case] = _KeptReference(tensors.build(case), {})
        self.bytes += _bytes(case)
        return self._kept[case]


def _bytes(case: Case) -> int:
    """About: the inputs, and each result with its two budgets, in float64; the masks; and Python's own objects."""
    return 160 * elements(case) + 8 * case.scores + 2**15
