"""What each revision of the suite changed.

A lock records the revision that it was accepted at, and the gate excuses exactly the differences that later revisions
can explain. `gate/upgrades.py` says what each word excuses.
"""

REVISIONS: dict[int, tuple[str, ...]] = {
    1: ("corpus", "budget", "element-budget", "diagnoses"),
    2: ("corpus", "budget", "diagnoses", "refusals", "adapters", "repeats", "spot-checks"),
}
REVISION = max(REVISIONS)
# A glob in a user's command can pick these up, and an older lock has never seen them.
ADDED_BACKENDS = {"flash-attn-2-deterministic": 2, "flashinfer-paged-fixed-fa2": 2}


def changed_between(earlier: int, later: int) -> frozenset[str]:
    return frozenset(what for revision, whats in REVISIONS.items() if earlier < revision <= later for what in whats)
