"""The ids that a verdict's diagnosis can have."""

from itertools import product

from attn_conformance.cases import features

# Each feature names the ways of getting it wrong; these belong to none.
DIAGNOSES = (
    *(diagnosis for feature in features.ALL for diagnosis in feature.diagnoses),
    "gqa-order", "input-modified", "lse-base-2", "lse-finite", "lse-grad-dropped", "lse-layout", "lse-plus-inf",
    "mean-of-v", "nan", "narrow-scores", "other-request", "stale-state", "unexplained", "uninitialised",
    "unowned-storage", "zeros", "last-tile-dropped", "rescale-missing", "int8-rounding", "padding-attended",
)  # fmt: skip


def overrun_id(access: str, side: str, tensor: str) -> str:
    return f"{access}-{side}-{tensor.replace('_', '-')}"


_INDICES = "cu_seqlens_q cu_seqlens_k kv_lens block_table cache_leftpad seqused_q seqused_k"
_TENSORS = f"q k v dout out lse dq dk dv scratch k_new v_new {_INDICES}"
READS_PAST_INDICES = frozenset(overrun_id("reads", "past", name) for name in _INDICES.split())
SPOT_DIAGNOSES = (
    "overrun", "race", "wrong-stream", "not-in-graph", "baked-length", "forward-varies", "backward-varies",
    "batch-dependent", "decode-differs", "repeat-wrong", "batch-wrong", "decode-wrong",
)  # fmt: skip
OVERRUNS = tuple(
    overrun_id(*each)
    for each in product(("reads", "writes"), ("before", "past"), (*_TENSORS.split(), *features.BY_KEYWORD))
)
