"""What a case asks of a kernel, in the words that the page searches by, chooses by and describes a trigger with."""

from functools import lru_cache

from attn_conformance.cases.features.views import ODD_VIEWS
from attn_conformance.cases.selector import terms
from attn_conformance.reports.case_ids import case_of

# The traits that can make up a trigger. Of two that explain as much, the earlier is named.
WORDS = {
    "window": "a window",
    "chunk": "chunked attention",
    "softcap": "a softcap",
    "alibi": "ALiBi",
    "sinks": "sinks",
    "mask": "a boolean mask",
    "bias": "a bias",
    "mask_mod": "a mask_mod",
    "score_mod": "a score_mod",
    "extension": "an option of its own",
    "topk": "lists of keys",
    "dropout": "dropout",
    "learned": "a bias or sinks that require grad",
    "fp8": "fp8 KV",
    "fp8-q": "fp8 Q",
    "fp8-out": "fp8 output",
    "e5m2": "e5m2",
    "head_scales": "an fp8 scale for each head",
    "kv_format": "K and V in a stored format",
    "bias_dtype": "a bias in another dtype",
    "sinks_dtype": "sinks in 16 bits",
    "append": "new keys to append",
    "rotary": "rotary embedding",
    "gaps": "gaps between packed keys",
    "qgaps": "gaps between packed queries",
    "leftpad": "left padding",
    "shared": "pages shared between requests",
    "table": "other entries in the unused part of the block table",
    "latent": "V taken from K",
    "scale<=0": "a scale of 0 or less",
    "extreme": "logits of size 1e4 or more",
    "no-keys": "a sequence or part with no keys",
    "no-queries": "a sequence with no queries",
    "unaligned": "an unaligned tensor",
    "inner": "a last stride other than 1",
    "broadcast": "a broadcast tensor",
    "far": "offsets past 2^31",
    "views": "strided views",
    "poison": "NaN, inf or huge values in other requests",
    "splits": "a forced split count",
    "graph": "a CUDA graph",
    "causal": "causal masking",
    "noncausal": "no causal masking",
    "q>kv": "more queries than keys",
    "q<kv": "fewer queries than keys",
    "decode": "one query a sequence",
    "prefill": "other than one query a sequence",
    "q>128": "more than 128 queries",
    "page": "paged KV",
    "ragged": "a ragged batch",
    "batch": "several sequences",
    "gqa": "grouped KV heads",
    "dv": "V with a head dim of its own",
    "parts": "KV split in parts",
}
_ODD = frozenset({"scale<=0", "extreme", "no-queries", "poison", "far", *ODD_VIEWS})
# Every case has some of these, so a few cases share them by chance.
SHAPE_TRAITS = frozenset(
    {"causal", "noncausal", "q>kv", "q<kv", "q>128", "decode", "prefill", "ragged", "batch", "gqa", "dv"}
)


@lru_cache(maxsize=2**16)
def traits_of(case_id: str) -> frozenset[str]:
    return terms(case_of(case_id)).intersection(WORDS)


def is_everyday(case_id: str) -> bool:
    """Whether a model could send this call. One empty sequence in a batch is padding; a call of nothing else is odd."""
    case = case_of(case_id)
    return _ODD.isdisjoint(traits_of(case_id)) and any(case.kv) and 0 not in (case.parts or ())
