"""What a kernel does with an empty row, and what makes its LSE safe to merge, read off its verdicts."""

import math
from collections import Counter
from typing import NamedTuple

from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.marks import NO_EVIDENCE, Bucket, Mark
from attn_conformance.reports.records import BROKEN, NONE_IS_ENOUGH, Outcome, Verdict
from attn_conformance.reports.rows import Row

# What the contract asks for, and what to call a value that has no better name.
EMPTY = {
    Clause.EMPTY_OUTPUT: ("0", "not 0"),
    Clause.EMPTY_LSE: ("-inf", "not -inf"),
    Clause.EMPTY_GRAD: ("finite", "wrong"),
}
_VALUES = {"lse-plus-inf": "+inf", "nan": "NaN", "mean-of-v": "mean of V", "uninitialised": "uninitialised"}
_ENDINGS = {Outcome.CRASH: "crashes", Outcome.TIMEOUT: "hangs", Outcome.RAISED: "raises", Outcome.UNSTABLE: "unstable"}


class Behaviour(NamedTuple):
    value: str
    when: str  # "" unless all of its cases share a trait
    mark: Mark
    cases: int


class Advice(NamedTuple):
    text: str
    tone: str  # "good", "fix", "bad", "ends" or "none"
    cases: int = 0  # the failed merges that it stands for


def behaviours(row: Row, clause: Clause) -> list[Behaviour]:
    """Each thing that the kernel was seen to return for an empty row, commonest first."""
    seen: dict[str, tuple[Mark, list[str]]] = {}
    for bucket in row.buckets:
        if bucket.clause == clause and bucket.mark not in (*NO_EVIDENCE, Mark.ERROR):
            cases = [verdict.case for verdict in bucket.verdicts]
            if clause == Clause.EMPTY_LSE and bucket.mark == Mark.PASS:
                cases = [case for case in cases if not case_of(case).sinks]  # their LSE is the sink's logit
        elif clause == Clause.EMPTY_OUTPUT and _dies_without_keys(bucket):
            cases = [verdict.case for verdict in bucket.verdicts]
        else:
            continue
        if cases:
            _, so_far = seen.setdefault(_value(bucket, row.info.lse_base), (bucket.mark, []))
            so_far += cases
    found = (Behaviour(value, _when(cases), mark, len(set(cases))) for value, (mark, cases) in seen.items())
    return sorted(found, key=lambda behaviour: -behaviour.cases)


def merge_fixup(row: Row) -> list[Advice]:
    """What to do to the kernel's LSE before merging partial results, in order."""
    judged = [b for b in row.buckets if b.clause == Clause.MERGE and b.mark not in NO_EVIDENCE]
    if judged and row.only_merges:
        return [Advice(f"takes LSE in base {row.info.lse_base}", "none")]
    advice = [Advice("multiply by ln 2", "fix")] if row.info.lse_base == "2" else []
    if not judged:
        return [*advice, Advice("not tested" if row.has_lse else "no LSE", "none")]
    failed = [verdict for bucket in judged if bucket.mark != Mark.PASS for verdict in bucket.verdicts]
    fixups = Counter(verdict.fixup for verdict in failed if verdict.fixup)
    for text in sorted(fixups, key=lambda text: (text == NONE_IS_ENOUGH, text)):
        advice.append(Advice(fixup_words(text), "bad" if text == NONE_IS_ENOUGH else "fix", fixups[text]))
    if not advice and any(bucket.mark == Mark.PASS for bucket in judged):
        # With a wrong LSE on empty rows, the merges that passed cannot have had such a row in a part.
        unsafe = any(b.clause == Clause.EMPTY_LSE and b.smallest.outcome == Outcome.FAIL for b in row.buckets)
        advice.append(Advice("untested on empty rows", "none") if unsafe else Advice("none needed", "good"))
    # No fix-up can be tried on a part that gave no LSE.
    endings = Counter(_ending(verdict) for verdict in failed if not verdict.fixup)
    return advice + [Advice(text, "ends", cases) for text, cases in sorted(endings.items())]


def fixup_words(fixup: str) -> str:
    """The results' own "none is enough" could be read as "none is needed"."""
    return "no fix-up helps" if fixup == NONE_IS_ENOUGH else fixup


def _ending(verdict: Verdict) -> str:
    where = " at Sk = 0" if 0 in (case_of(verdict.case).parts or ()) else ""
    return _ENDINGS.get(verdict.outcome, "fails") + where


def _dies_without_keys(bucket: Bucket) -> bool:
    """A call that never returns has no verdict on its empty rows, yet that is what the kernel does with them."""
    return (
        bucket.clause == Clause.COMPLETES
        and bucket.smallest.outcome in BROKEN - {Outcome.FAIL}
        and all(0 in case_of(verdict.case).kv for verdict in bucket.verdicts)
    )


def _value(bucket: Bucket, lse_base: str | None) -> str:
    first = bucket.smallest
    if first.outcome in _ENDINGS:
        return _ENDINGS[first.outcome]
    right, wrong = EMPTY[bucket.clause]
    if first.outcome == Outcome.PASS:
        return right
    if first.diagnosis in _VALUES:
        return _VALUES[first.diagnosis]
    if first.diagnosis == "lse-finite":
        return _sentinel([verdict.element.actual for verdict in bucket.verdicts if verdict.element], lse_base)
    return wrong


def _sentinel(actuals: list[str], lse_base: str | None) -> str:
    """A finite LSE as the kernel returned it. Verdicts hold it in base e."""
    try:
        values = sorted(float(actual) / (math.log(2) if lse_base == "2" else 1) + 0.0 for actual in actuals)
        usual = values[len(values) // 2]
    except (ValueError, IndexError):
        return "finite"
    if values[0] == values[-1]:
        return f"{usual:.5g}"
    share = sum(math.isclose(value, usual, rel_tol=0.01) for value in values) / len(values)
    if share < 0.9:
        return "finite"
    near = f"near {float(f'{usual:.2g}'):g}"
    return near if share == 1 else f"mostly {near}"


def _when(case_ids: list[str]) -> str:
    cases = [case_of(case) for case in case_ids]
    if all(0 in case.kv for case in cases):
        return "at Sk = 0"
    return "with sinks" if all(case.sinks for case in cases) else ""
