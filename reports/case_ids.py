"""Verdicts name their case by its id, and many name the same one, so each id is parsed once."""

from functools import cache, lru_cache

from attn_conformance.cases import corpus
from attn_conformance.cases.case import Case


@lru_cache(maxsize=2**16)
def case_of(case_id: str) -> Case:
    return Case.parse(case_id)


@lru_cache(maxsize=2**16)
def size_of(case_id: str) -> tuple[int, int, int, str]:
    return case_of(case_id).size


@cache
def corpus_ids() -> frozenset[str]:
    return frozenset(case.id for case in corpus.select("deep"))
