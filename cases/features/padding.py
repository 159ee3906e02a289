"""Features that put unused tokens beside each sequence. The counts repeat to fill the batch."""

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.syntax import LENGTHS, bounded


def _padding(key: str, words: str) -> Feature:
    def check(case: Fields) -> None:
        bounded(key, getattr(case, key), 0, 2**20)
        bounded(f"{key} over the whole batch", [sum(case.for_each(getattr(case, key)))], 0, 2**24)

    def drawn(draw: Draw) -> tuple[int, ...] | None:
        return (draw.length(300), draw.length(300)) if draw.now_and_then(key, 40) else None

    return Feature(key, LENGTHS, check=check, draw=drawn, words={key: words})


GAPS = _padding("gaps", "gaps between packed keys")  # after each sequence of packed K and V
QUERY_GAPS = _padding("qgaps", "gaps between packed queries")  # after each sequence of packed Q
LEFT_PADDING = _padding("leftpad", "left padding")  # before each sequence's keys, in a cache without pages
