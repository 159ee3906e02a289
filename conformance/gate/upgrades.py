"""Which differences from an older record the suite's own revisions explain. All others are the kernel's doing."""

from collections.abc import Collection

from attn_conformance.cases import revisions
from attn_conformance.gate import lock
from attn_conformance.reports.causes import case_of
from attn_conformance.reports.clauses import SPOT_CHECKS, Clause
from attn_conformance.reports.records import DECLINED, BackendInfo, Outcome, Verdict

_ELEMENT_LIMIT = 2  # the judge's, which cannot be imported without torch
_MANY_LOGITS, _TIGHTENED = 2**22, 1.25  # revision 2 can leave a small term out of the budget of a case this large


def explain_failure(changed: Collection[str], verdict: Verdict, backend: BackendInfo, before: lock.Outcomes) -> bool:
    """Whether a kernel that gave `before` on this case could, unchanged, give this failure or error now."""
    if "spot-checks" in changed and verdict.clause in SPOT_CHECKS:
        return True
    if not before:
        return "corpus" in changed and lock.case_key(verdict.case) in lock.corpus_ids()
    was = before.get(verdict.clause, "").partition("/")[0]
    if "adapters" in changed and backend.built_in and was in DECLINED:
        return True
    if verdict.outcome in (Outcome.RAISED, Outcome.ERROR):
        # A refusal of the backward pass was recorded on the gradients' clauses, and its death is on `completes`.
        refused = was == Outcome.REFUSED or (verdict.clause == Clause.COMPLETES and Outcome.REFUSED in before.values())
        return "refusals" in changed and refused
    if verdict.outcome not in (Outcome.FAIL, Outcome.UNSTABLE):
        return False
    if was == verdict.outcome:
        return "diagnoses" in changed and verdict.diagnosis != "nan"  # every revision can tell a NaN
    if was not in ("", Outcome.PASS):
        return False
    if verdict.clause == Clause.ISOLATION and case_of(verdict.case).reuse == "repeat":
        return "repeats" in changed and not (verdict.element and verdict.element.where.startswith(("out", "lse")))
    # A NaN or an inexact zero has no ratio, and fails under any budget. So does an element outside an unchanged one.
    if verdict.ratio is None:
        return False
    limit = _ELEMENT_LIMIT * (_TIGHTENED if case_of(verdict.case).scores >= _MANY_LOGITS else 1)
    return "element-budget" in changed or ("budget" in changed and verdict.ratio <= limit)


def explain_decline(changed: Collection[str], verdict: Verdict, backend: BackendInfo) -> bool:
    """An adapter says `unsupported` itself. A refusal comes from the library."""
    return "adapters" in changed and backend.built_in and verdict.outcome == Outcome.UNSUPPORTED


def explain_backend(backend: BackendInfo, accepted_at: int) -> bool:
    """Whether a built-in backend is newer than the lock."""
    return backend.built_in and revisions.ADDED_BACKENDS.get(backend.name, 0) > accepted_at
