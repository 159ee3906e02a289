"""What a reader can ask of a kernel, and the lines that answer it."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from attn_conformance.reports.clauses import Clause

Needs = frozenset[str]

# Each is asked about on its own, since no call is both.
PHASES = {"prefill": "prefill", "decode": "decode"}
RESULTS = {"lse": "the LSE", "backward": "backward"}
PROPERTIES = {Clause.DETERMINISTIC.value: "determinism", Clause.BATCH_INVARIANT.value: "batch invariance"}
# A caller meets these only by asking for them. Paging is not one: a paged kernel runs every case on pages.
OPTIONS = {
    "window": "a window",
    "sinks": "sinks",
    "fp8": "fp8 KV",
    "softcap": "a softcap",
    "alibi": "ALiBi",
    "chunk": "chunks",
    "mask": "a boolean mask",
    "bias": "a bias",
    "fp8-q": "fp8 Q",
    "append": "appending",
    "topk": "top-k",
    "dropout": "dropout",
    "mask_mod": "a mask_mod",
    "score_mod": "a score_mod",
}
# A model settles these, and the dtype and the head dim.
FEATURES = {"page": "paged KV", "causal": "causal masking", "gqa": "GQA", "ragged": "ragged batches", "latent": "MLA"}
FEATURES |= OPTIONS
WORDS = PHASES | RESULTS | PROPERTIES | FEATURES


def words_for(need: str) -> str:
    """Beside `WORDS`, a need is a term such as `dtype=bf16`, `d=128` or `group=7`."""
    key, _, value = need.partition("=")
    return WORDS.get(need) or {"d": f"head dim {value}", "group": f"groups of {value} heads"}.get(key, value)


def asked_by(clause: Clause) -> Needs:
    """What a reader must need for a failure of this clause to matter to them."""
    return frozenset([clause.value] if clause.declared.is_property else clause.declared.needs)


class Rank(IntEnum):
    """A backend is listed under the highest rank of the lines that it shows."""

    SAFE = 0
    CAVEAT = 1
    PARTLY = 2
    FAULTY = 3
    UNTESTED = 4
    DECLINED = 5


HEADINGS = {
    Rank.SAFE: "Right on your needs, with no known fault that a model would meet",
    Rank.CAVEAT: "Right on your needs, with something to allow for",
    Rank.PARTLY: "Right on a part of the model, and not judged on the rest",
    Rank.FAULTY: "Has a fault that bears on your needs",
    Rank.UNTESTED: "Not tested with your needs",
    Rank.DECLINED: "Lacks or declines one of your needs",
}


class When(NamedTuple):
    """Holds if the reader has all of `needs`, and none of `without`."""

    needs: Needs = frozenset()
    without: Needs = frozenset()

    @classmethod
    def of(cls, *needs: str, without: Iterable[str] = ()) -> "When":
        return cls(frozenset(needs), frozenset(without))


class FaultNote(NamedTuple):
    mark: str
    card: tuple[str, str] | None  # the key of a row that shows it, and the id of its card
    detail: str
    link: str | None
    is_unusual: bool  # no model sends its input


@dataclass(frozen=True)
class Line:
    """It is shown if one of `when` holds, and the two conditions on the reader's needs as a whole do."""

    text: str
    rank: Rank
    when: tuple[When, ...] = (When(),)
    only_within: tuple[Needs, ...] | None = None  # if given, the needs must all lie in one of these sets
    unless_within: tuple[Needs, ...] = ()  # they must not all lie in any of these
    fault: FaultNote | None = None
