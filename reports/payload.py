"""The data behind the page's filters and panels, packed small. `page/data.js` unpacks it."""

import base64
import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from attn_conformance.reports.causes import case_of, size_of
from attn_conformance.reports.changes import SORTS, Upgrade
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.conventions import fixup_words
from attn_conformance.reports.findings import TIERS, Finding
from attn_conformance.reports.issue import issue_text
from attn_conformance.reports.marks import LOOKS, NOT_RUN, Bucket, Mark, mark_of
from attn_conformance.reports.model_needs import model_needs
from attn_conformance.reports.records import Verdict
from attn_conformance.reports.rows import Row
from attn_conformance.reports.text import web_link
from attn_conformance.reports.traits import WORDS, traits_of

# Every verdict is counted and can be searched for, but only a bucket's smallest cases keep their own message.
DETAILED_CASES = 100
MAX_MESSAGE = 2000

# In the order of `Clause`, which is that of the page's columns.
CLAUSES = {
    Clause.EMPTY_OUTPUT: "The output of a row with no visible key is exactly 0.",
    Clause.EMPTY_LSE: "The log-sum-exp of a row with no visible key is exactly -inf (with a sink: the sink's logit).",
    Clause.EMPTY_GRAD: "With empty rows or unseen keys every gradient is finite, and theirs are exactly 0.",
    Clause.OUTPUT: "The output is within the error budget of a float64 reference.",
    Clause.LSE: "The log-sum-exp is within the error budget of a float64 reference.",
    Clause.GRAD: "dQ, dK and dV are within the error budget of a float64 reference.",
    Clause.LSE_GRAD: "A gradient sent into a differentiable LSE reaches Q and K, as ring attention needs.",
    Clause.LEARNED_GRAD: "The gradient of a bias or of sinks is within the error budget of a float64 reference.",
    Clause.MASK: "The kernel attends to exactly the keys asked for: causal, window and mask are not ignored.",
    Clause.DROPOUT: "Dropout follows torch's generator, has the right rate, and differs between heads and sequences.",
    Clause.CACHE: "A call that appends writes the new keys and values to the cache, and changes nothing else there.",
    Clause.MERGE: "KV split in parts, some empty, and merged by the kernel's LSE equals one pass.",
    Clause.ISOLATION: "Nothing depends on storage that the call does not own, and inputs come back unchanged.",
    Clause.COMPLETES: "The call returns: no crash, hang or exception on a supported case.",
    Clause.BOUNDS: "The kernel reads and writes nothing before or past its inputs, results and scratch.",
    Clause.STREAM: "Called on a side stream, the kernel does its work there.",
    Clause.GRAPH: "Captured in a CUDA graph and replayed with other values and lengths, the kernel is right.",
    Clause.DETERMINISTIC: "Where it is claimed, the same call gives the same bits, forward and backward.",
    Clause.BATCH_INVARIANT: "Where it is claimed, a request's bits do not depend on the batch that it is in.",
    Clause.DECODE_INVARIANT: "Measured, and never required: a token gets the same bits in decode as in prefill.",
}

Places = dict[tuple[str, str], int]


def pack(rows: Sequence[Row], findings: Sequence[Finding], upgrades: Sequence[Upgrade]) -> str:
    """Deflated JSON in base64, which also leaves nothing for an HTML parser to act on."""
    pairs = {(verdict.case, verdict.family) for row in rows for verdict in row.verdicts}
    cases = sorted(pairs, key=lambda pair: (size_of(pair[0]), pair[1]))
    places = {pair: place for place, pair in enumerate(cases)}
    faults = {id(cause): finding.id for finding in findings for _, cause in finding.sightings}
    data = {
        "looks": {mark: look._asdict() for mark, look in [*LOOKS.items(), ("none", NOT_RUN)]},
        "clauses": CLAUSES,
        "traits": WORDS,
        "tiers": TIERS,
        "sorts": [sort._asdict() for sort in SORTS],
        "models": model_needs(),
        "cases": [(case, family or "other", case_of(case).dtype, sorted(traits_of(case))) for case, family in cases],
        "rows": [_row(row, places, faults) for row in rows],
        "findings": [_finding(finding) for finding in findings],
        "upgrades": [_upgrade(upgrade, places) for upgrade in upgrades],
    }
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(zlib.compress(text.encode())).decode()


def _finding(finding: Finding) -> dict[str, Any]:
    known = finding.smallest.known
    return {
        "id": finding.id,
        "mark": finding.mark,
        "tier": finding.tier,
        "title": _clipped(finding.title),
        "trigger": finding.trigger,
        "cases": len({verdict.case for verdict in finding.verdicts}),
        "link": known and web_link(known.link),
    }


def _upgrade(upgrade: Upgrade, places: Places) -> dict[str, Any]:
    shifts = [
        {
            "sort": SORTS.index(shift.sort),
            "mark": mark_of(shift.verdicts[0]),
            "outcome": shift.verdicts[0].outcome,
            "steps": _steps(sorted({places[verdict.case, verdict.family] for verdict in shift.verdicts})),
        }
        for shift in upgrade.shifts
    ]
    return {"row": upgrade.new.key, "shifts": shifts}


def _steps(positions: list[int]) -> list[int]:
    return [after - before for before, after in pairwise([0, *positions])]


def _row(row: Row, places: Places, faults: dict[int, str]) -> dict[str, Any]:
    buckets = [_bucket(row, bucket, places, faults) for bucket in row.buckets]
    return {**asdict(row.info), "key": row.key, "date": row.date, "labels": row.labels, "buckets": buckets}


def _bucket(row: Row, bucket: Bucket, places: Places, faults: dict[int, str]) -> dict[str, Any]:
    verdicts = bucket.verdicts
    first = bucket.smallest
    positions = [places[verdict.case, verdict.family] for verdict in verdicts]
    data: dict[str, Any] = {
        "clause": bucket.clause,
        "mark": bucket.mark,
        "outcome": first.outcome,
        "steps": _steps(positions),
    }
    if bucket.mark == Mark.PASS:
        if any(verdict.ratio is not None for verdict in verdicts):
            data["ratios"] = [_hundredths(verdict.ratio) for verdict in verdicts]
    elif bucket.cause:
        pictured = next((verdict for verdict in verdicts if verdict.picture and verdict.picture.shows_a_fault), None)
        scripted = next((verdict for verdict in verdicts if verdict.script), None)
        data |= {
            "fault": faults[id(bucket.cause)],
            "perhaps": bucket.perhaps,
            "diagnosis": first.diagnosis,
            "others": [] if bucket.perhaps else [c for c in bucket.cause.clauses if c != bucket.clause],
            "known": first.known and {"reason": first.known.reason, "link": web_link(first.known.link)},
            "details": [_detail(verdict) for verdict in verdicts[:DETAILED_CASES]],
            "picture": pictured and pictured.picture and {**asdict(pictured.picture), "case": pictured.case},
            "script": scripted and {"text": _script(scripted), "case": scripted.case},
            "issue": _issue(row, bucket),  # next to the script that it repeats, so that it deflates well
        }
    elif bucket.mark == Mark.VARIES:
        data |= {"reason": _clipped(first.explanation), "example": (first.case, _clipped(first.message))}
    else:
        data["reason"] = _clipped(first.message)
    return data


def _issue(row: Row, bucket: Bucket) -> dict[str, str] | None:
    """A cause's issue text, if this is the bucket of the verdict that the text is about."""
    cause = bucket.cause
    if cause is None or bucket.mark == Mark.ERROR:  # the suite's own fault is not for a kernel's maintainers
        return None
    told = next((verdict for verdict in cause.verdicts if verdict.script), cause.smallest)
    if not any(verdict is told for verdict in bucket.verdicts):
        return None
    alongside = (verdict for other in row.buckets if other.clause == bucket.clause for verdict in other.verdicts)
    text = issue_text(cause, row.info, row.run.header, alongside)
    return {"text": text.replace((told.script or "").rstrip(), _script(told).rstrip(), 1), "case": told.case}


def _script(verdict: Verdict) -> str:
    """A script is headed by the diagnosis, which was made before the failure was matched with a known deviation."""
    script = verdict.script or ""
    if verdict.known and verdict.diagnosis == "unexplained" and verdict.explanation:
        return script.replace(verdict.explanation, f"a known deviation ({verdict.known.kind})", 1)
    return script


def _detail(verdict: Verdict) -> dict[str, Any]:
    element = verdict.element
    detail = {
        "message": _clipped(verdict.message),
        "explanation": _clipped(verdict.explanation),
        "element": element and (element.where, element.expected, element.actual),
        "follows": verdict.follows,
        "fixup": verdict.fixup and fixup_words(verdict.fixup),
    }
    return {key: value for key, value in detail.items() if value}


def _hundredths(ratio: float | None) -> int | None:
    return round(ratio * 100) if ratio is not None and math.isfinite(ratio * 100) else None


def _clipped(text: str) -> str:
    """Keeps both ends: a traceback says what happened on its last line."""
    half = MAX_MESSAGE // 2
    return text if len(text) <= MAX_MESSAGE else f"{text[:half]} … {text[-half:]}"
