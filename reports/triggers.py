"""What the cases of a fault have in common. The page, the text of an issue and the joining of causes all ask here."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.clauses import Clause, Group
from attn_conformance.reports.text import plural
from attn_conformance.reports.traits import WORDS, traits_of

EMPTY_ROW = "a query that sees no key"
_MOST_NAMED = 3
# Something is not named if that many cases, picked at random, would share it more often than this.
_CHANCE = 0.05


class Trigger(NamedTuple):
    words: list[str]
    failed: int  # cases
    alike: int  # judged cases that have all the words, the failed ones included

    def __str__(self) -> str:
        if not self.words:
            return self._without_words()
        *others, last = self.words
        listed = f"{', '.join(others)} and {last}" if others else last
        return f"Seen only with {listed}: on {self.failed:,} of {plural(self.alike, 'such case')}."

    def _without_words(self) -> str:
        judged = plural(self.alike, "case")
        if self.failed == self.alike:
            return f"Seen on all that was judged: {judged}."
        return f"Seen on {self.failed:,} of {judged} judged. No option or shape sets those apart."


def traits_shared_by(cases: Collection[str]) -> frozenset[str]:
    return frozenset.intersection(*map(traits_of, cases))


def trigger_of(
    failed: Collection[str], passed: Collection[str], description: str, clauses: Collection[Clause]
) -> Trigger:
    """The few things that every failed case has, and that best set those cases apart from the passed ones.

    One that the fault's `description` speaks of is named even if the cases are too few to single it out.
    `clauses` are those that the fault starts in.
    """
    shared = frozenset.intersection(*map(_words_of, failed))
    if WORDS["no-keys"] in shared:
        shared -= {WORDS["q>kv"]}  # which follows from it
    candidates = [words for words in WORDS.values() if words in shared]
    candidates += sorted(shared.difference(candidates))
    named = [words for words in candidates if words.removeprefix("a ") in description][:_MOST_NAMED]
    alike = [case for case in map(_words_of, passed) if case.issuperset(named)]
    while candidates and alike and len(named) < _MOST_NAMED:
        best = min(candidates, key=lambda words: sum(words in case for case in alike))
        left = [case for case in alike if best in case]
        if (len(left) / len(alike)) ** len(failed) > _CHANCE:
            break
        named.append(best)
        alike = left
    chosen = [words for words in candidates if words in named]
    if all(map(_needs_an_empty_row, clauses)):
        chosen.insert(0, EMPTY_ROW)
    return Trigger(chosen, len(failed), len(failed) + len(alike))


def _needs_an_empty_row(clause: Clause) -> bool:
    """Of the gradients, such a clause also speaks of keys that no query sees."""
    return clause.declared.group == Group.EMPTY_ROWS and "backward" not in clause.declared.needs


@lru_cache(maxsize=2**16)
def _words_of(case_id: str) -> frozenset[str]:
    case = case_of(case_id)
    return frozenset({*(WORDS[trait] for trait in traits_of(case_id)), f"head dim {case.d}", case.dtype})
