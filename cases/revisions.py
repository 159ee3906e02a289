"""What each revision of the suite changed.

A lock records the revision that it was accepted at, and the gate excuses exactly the differences that later revisions
can explain. `gate/upgrades.py` says what each word excuses.
"""

REVISIONS: dict[int, tuple[str, ...]] = {
    1: ("corpus", "budget", "element-budget", "diagnoses"),
    2: ("corpus", "budget", "diagnoses", "refusals", "adapters", "repeats", "spot-checks"),
    3: ("corpus", "budget", "diagnoses"),
}
REVISION = max(REVISIONS)
_ADDED_AT_2 = {
    "torch-auto": "cpu-math cpu-flash math flash efficient cudnn",
    "flash-attn": "2-deterministic 2-varlen-paged 3-kvcache 3-paged 4-paged",
    "flashinfer": "paged-fixed-fa2 paged-auto paged-hnd-fa2 decode-tensor-cores mla-fa3 sinks cascade xqa",
    "xformers": "flash-gappy",
    "ort-gqa": "append append-cuda-flash append-cuda-efficient",
    "cudnn": "dense ragged paged",
    "vllm": "fa3-paged fa3-paged-graph fa3-varlen fa3-mla flashmla flashmla-sparse cuda-merge",
    "vllm-triton": "unified unified-split mla merge",
    "sglang-triton": "extend decode mla prefill merge",
}
# A glob in a user's command can pick these up, and an older lock has never seen them.
ADDED_BACKENDS = {f"{library}-{row}": 2 for library, rows in _ADDED_AT_2.items() for row in rows.split()}


def changed_between(earlier: int, later: int) -> frozenset[str]:
    return frozenset(what for revision, whats in REVISIONS.items() if earlier < revision <= later for what in whats)
