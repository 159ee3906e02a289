"""What a backend's own view says, beside the cards of its faults."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from attn_conformance.reports.choosing.answers import Answers, RowAnswers
from attn_conformance.reports.choosing.needs import PROPERTIES, words_for
from attn_conformance.reports.clauses import SPOT_CHECKS, Clause
from attn_conformance.reports.marks import NO_EVIDENCE, Mark
from attn_conformance.reports.rows import Row

PASSED, FAILED, DECLINED, UNTESTED = STANDINGS = (
    "Passed cases with",
    "Failed every case with",
    "Lacks or declines",
    "Not tested with",
)


class Support(NamedTuple):
    need: str
    words: str
    detail: str


def support_of(own: RowAnswers, needs: Sequence[str]) -> dict[str, list[Support]]:
    """By standing. A merge op has none, since these are needs of attention."""
    if own.row.only_merges:
        return {}
    found: dict[str, list[Support]] = {standing: [] for standing in STANDINGS}
    for need in needs:
        if need in PROPERTIES:
            continue
        tally = own.evidence.tally(need)
        if tally.judged:
            found[PASSED if tally.right else FAILED].append(Support(need, words_for(need), str(tally)))
        else:
            reason = own.evidence.why_declined(need)
            found[DECLINED if reason else UNTESTED].append(Support(need, words_for(need), reason or ""))
    return {standing: supports for standing, supports in found.items() if supports}


def spot_checks_of(row: Row) -> dict[Clause, dict[Mark, int]]:
    """The cases of each mark, worst first. Those that were not judged count only if none was."""
    found = {}
    for clause in SPOT_CHECKS:
        counts = Counter[Mark]()
        for bucket in row.buckets:
            if bucket.clause == clause:
                counts[bucket.mark] += len(bucket.verdicts)
        judged = [mark for mark in Mark if counts[mark] and mark not in NO_EVIDENCE]
        found[clause] = {mark: counts[mark] for mark in judged or counts}
    return found


def relatives_of(row: Row, answers: Answers) -> dict[str, list[tuple[str, str]]]:
    """The other rows that a reader may want, by heading, each as its key and a label."""
    library = row.info.library
    found = defaultdict(list)
    for each in answers.rows:
        other = each.row
        if other is row or other.info.library != library:
            continue
        version = "" if other.info.version == row.info.version else f" {other.info.version}"
        if other.info.name == row.info.name and other.model:
            found["Its runs of models"].append((other.key, other.model + (version and f" on{version}")))
        elif other.info.name == row.info.name:
            found["Other runs of it"].append((other.key, other.key.partition("@")[2].replace("@", ", ")))
        elif each.is_offered:
            found[f"Other rows of {library}"].append((other.key, other.info.name + version))
    return dict(sorted(found.items()))
