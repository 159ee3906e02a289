"""What widens a backend's budget. A kernel that gains an allowance can get worse and still pass every check."""

from collections.abc import Collection, Iterable

from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.records import BackendInfo, Verdict

RECORDED_SINCE = 2  # the first revision whose results and locks hold them


def allowances(backend: BackendInfo, verdicts: Iterable[Verdict]) -> set[str]:
    """Such as `precision=scores16`, or `lse=bf16 on dtype=bf16`."""
    found = {f"lse={v.lse_dtype} on dtype={case_of(v.case).dtype}" for v in verdicts if v.lse_dtype}
    if backend.precision not in ("", "fp32"):
        found.add(f"precision={backend.precision}")
    return found


def gained(before: Collection[str], backend: BackendInfo, verdicts: Iterable[Verdict]) -> str:
    """In words, or empty. An LSE that goes from bf16 to fp16 gains nothing, since fp16 is the finer."""
    now = sorted(allowances(backend, verdicts))
    return ", ".join(each for each in now if each not in before and each.replace("lse=fp16", "lse=bf16") not in before)
