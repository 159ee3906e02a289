"""The data behind the page's filters and panels, packed small. `page/data.js` unpacks it."""

import base64
import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from attn_conformance.reports.case_ids import case_of, size_of
from attn_conformance.reports.causes import worst_of
from attn_conformance.reports.changes import SORTS, Upgrade
from attn_conformance.reports.choosing.answers import Answers
from attn_conformance.reports.choosing.packing import packed_answers
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.conventions import fixup_words
from attn_conformance.reports.error_sizes import error_words
from attn_conformance.reports.findings import TIERS, SeenFault, Sighting
from attn_conformance.reports.issue import UNTRIED, issue_text
from attn_conformance.reports.known_words import known_facts, sent_words
from attn_conformance.reports.marks import LOOKS, NOT_RUN, Bucket, Mark, mark_of
from attn_conformance.reports.records import Known, Verdict
from attn_conformance.reports.releases import with_library
from attn_conformance.reports.rows import Row
from attn_conformance.reports.text import abridged, web_link
from attn_conformance.reports.traits import WORDS, traits_of

# Every verdict is counted and can be searched for, but only a bucket's smallest cases keep their own message.
DETAILED_CASES = 100
MAX_MESSAGE = 2000

Places = dict[tuple[str, str], int]


def pack(rows: Sequence[Row], findings: Sequence[SeenFault], upgrades: Sequence[Upgrade], answers: Answers) -> str:
    """Deflated JSON in base64, which also leaves nothing for an HTML parser to act on."""
    pairs = {(verdict.case, verdict.family) for row in rows for verdict in row.verdicts}
    cases = sorted(pairs, key=lambda pair: (size_of(pair[0]), pair[1]))
    places = {pair: place for place, pair in enumerate(cases)}
    faults = {id(cause): finding for finding in findings for _, cause in finding.sightings}
    data = {
        "looks": {mark: look._asdict() for mark, look in [*LOOKS.items(), ("none", NOT_RUN)]},
        "clauses": {clause: asdict(clause.declared) for clause in Clause},
        "traits": WORDS,
        "tiers": TIERS,
        "sorts": [sort._asdict() for sort in SORTS],
        "answers": packed_answers(answers, upgrades),
        "cases": _in_columns([_case(case, family) for case, family in cases]),
        "rows": [_row(row) for row in rows],
        "buckets": _packed_buckets([_bucket(row, bucket, places, faults) for row in rows for bucket in row.buckets]),
        "findings": [_finding(finding) for finding in findings],
        "upgrades": [_upgrade(upgrade, places) for upgrade in upgrades],
    }
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(zlib.compress(text.encode(), level=9)).decode()


def _finding(finding: SeenFault) -> dict[str, Any]:
    known = finding.smallest.known
    return {
        "id": finding.id,
        "tier": finding.tier,
        "title": _abridged(finding.title),
        "trigger": finding.trigger,
        "cases": len({verdict.case for verdict in finding.verdicts}),
        "reason": known and known.title and _abridged(known.reason),
        "sent": known and sent_words(known),
    }


def _upgrade(upgrade: Upgrade, places: Places) -> dict[str, Any]:
    shifts = [
        {
            "sort": SORTS.index(shift.sort),
            "mark": mark_of(shift.verdicts[0]),
            "outcome": shift.verdicts[0].outcome,
            "clause": " ".join(sorted({verdict.clause for verdict in shift.verdicts})),
            "title": _abridged(shift.title),
            "model": upgrade.new.model,
            "steps": _steps(sorted({places[verdict.case, verdict.family] for verdict in shift.verdicts})),
        }
        for shift in upgrade.shifts
    ]
    return {"row": upgrade.new.key, "shifts": shifts}


def _steps(positions: list[int]) -> list[int]:
    return [after - before for before, after in pairwise([0, *positions])]


def _row(row: Row) -> dict[str, Any]:
    info = row.info
    own = {"key": row.key, "date": row.date, "labels": row.labels, "model": row.model, "buckets": len(row.buckets)}
    own |= {"measured": row.measured_error, "onlyMerges": row.only_merges}
    return asdict(info) | own | {"underneath": info.what_is_underneath, "source": info.source}


def _case(case: str, family: str) -> dict[str, Any]:
    return {"id": case, "family": family or "other", "dtype": case_of(case).dtype, "traits": sorted(traits_of(case))}


def _packed_buckets(buckets: list[dict[str, Any]]) -> dict[str, Any]:
    """Details and the paragraphs of texts recur across buckets, so each bucket keeps only how many are its own."""
    pieces = []
    for bucket in buckets:
        if "details" in bucket:
            pieces += bucket["details"]
            bucket["details"] = len(bucket["details"])
        for document in filter(None, (bucket.get("script"), bucket.get("issue"))):
            paragraphs = document["text"].split("\n\n")
            pieces += paragraphs
            document["text"] = len(paragraphs)
    return {"columns": _in_columns(buckets), "pieces": _each_once(pieces)}


def _in_columns(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Deflate looks back only 32 KB. So like values are put side by side, and those that recur are held once."""
    names = dict.fromkeys(name for record in records for name in record)
    return {name: _each_once([record.get(name) for record in records]) for name in names}


def _each_once(values: list[Any]) -> dict[str, list[Any]]:
    """The distinct values, and a pick for each of `values`: 0 for the next new one, and n for the nth again."""
    numbers: dict[str, int] = {}
    distinct = []
    picks = []
    for value in values:
        key = repr(value)
        picks.append(numbers.get(key, 0))
        if key not in numbers:
            distinct.append(value)
            numbers[key] = len(distinct)
    return {"distinct": distinct, "picks": picks}


def _bucket(row: Row, bucket: Bucket, places: Places, faults: dict[int, SeenFault]) -> dict[str, Any]:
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
        unscripted = next((verdict for verdict in verdicts if verdict.trial and not verdict.script), None)
        data |= {
            "fault": faults[id(bucket.cause)].id,
            "perhaps": bucket.perhaps,
            "diagnosis": first.diagnosis,
            "others": [] if bucket.perhaps else [c for c in bucket.cause.clauses if c != bucket.clause],
            "known": first.known and _known(first.known, row.info.library),
            "details": [_detail(verdict) for verdict in verdicts[:DETAILED_CASES]],
            "picture": pictured and pictured.picture and {**asdict(pictured.picture), "case": pictured.case},
            "worst": _worst(verdicts),
            "script": scripted and _script_and_trial(scripted),
            "unscripted": unscripted and {"case": unscripted.case, "trial": unscripted.trial},
            "issue": _issue(row, bucket, faults[id(bucket.cause)]),
        }
    elif bucket.mark == Mark.VARIES:
        data |= {"reason": _abridged(first.explanation), "example": (first.case, _abridged(first.message))}
    else:
        data["reason"] = _abridged(first.message)
    return data


def _known(known: Known, library: str) -> dict[str, Any]:
    return {
        "headline": known.headline,
        "facts": known_facts(known, library),
        "link": web_link(known.link),
        "fixedIn": known.fixed and with_library(known.fixed, library),
    }


def _worst(verdicts: list[Verdict]) -> dict[str, Any] | None:
    worst = worst_of(verdicts)
    if worst is None or not worst.error:
        return None
    return {"size": worst.error, "words": error_words(worst.error), "case": worst.case}


def _issue(row: Row, bucket: Bucket, fault: SeenFault) -> dict[str, str] | None:
    """A cause's issue text, if this is the bucket of the verdict that the text is about."""
    cause = bucket.cause
    if cause is None or bucket.mark == Mark.ERROR:  # the suite's own fault is not for a kernel's maintainers
        return None
    example = cause.example
    if not any(verdict is example for verdict in bucket.verdicts):
        return None
    # A run of a model or of `gate` spares known faults their scripts, which another run of the same code may have.
    alike = [Sighting(row, cause), *(each for each in fault.sightings if each.row.release == row.release)]
    row, cause = next((each for each in alike if each.cause.example.script), alike[0])
    told = cause.example
    alongside = (verdict for other in row.buckets if other.clause == told.clause for verdict in other.verdicts)
    text = issue_text(cause, row.info, row.run.header, alongside)
    return {"text": text.replace((told.script or "").rstrip(), _script(told).rstrip(), 1), "case": told.case}


def _script_and_trial(verdict: Verdict) -> dict[str, str]:
    return {"text": _script(verdict), "case": verdict.case, "trial": verdict.trial or UNTRIED}


def _script(verdict: Verdict) -> str:
    """A script is headed by the diagnosis, which was made before the failure was matched with a known deviation."""
    script = verdict.script or ""
    if verdict.known and verdict.diagnosis == "unexplained" and verdict.explanation:
        return script.replace(verdict.explanation, f"a known deviation ({verdict.known.kind})", 1)
    return script


def _detail(verdict: Verdict) -> dict[str, Any]:
    element = verdict.element
    detail = {
        "message": _abridged(verdict.message),
        "explanation": _abridged(verdict.explanation),
        "element": element and (element.where, element.expected, element.actual),
        "error": verdict.error and error_words(verdict.error),
        "follows": verdict.follows,
        "fixup": verdict.fixup and fixup_words(verdict.fixup),
    }
    return {key: value for key, value in detail.items() if value}


def _hundredths(ratio: float | None) -> int | None:
    return round(ratio * 100) if ratio is not None and math.isfinite(ratio * 100) else None


def _abridged(text: str) -> str:
    return abridged(text, MAX_MESSAGE)
