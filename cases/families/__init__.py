"""The families of the corpus, by name.

Case ids are public: add cases, and never change or drop one. Any change to them needs a new `corpus.REVISION`.
"""

from attn_conformance.cases.families import deep, edges, kinds, serving, sizes, training
from attn_conformance.cases.families.edges import FEATURES, REPORTS
from attn_conformance.cases.families.pieces import Family
from attn_conformance.cases.families.smoke import SMOKE

__all__ = ["DEEP", "FEATURES", "FOR_GPUS", "REPORTS", "SMOKE", "STANDARD"]


def _named(*families: Family) -> dict[str, Family]:
    return {family.__name__.replace("_", "-"): family for family in families}


STANDARD = _named(
    edges.reports,
    edges.ordinary,
    edges.empty_rows,
    edges.zero_lengths,
    edges.windows,
    edges.alignment,
    edges.extreme_logits,
    edges.tile_edges,
    edges.split_kv,
    edges.merge,
    edges.paging,
    edges.latent,
    edges.gqa,
    edges.modifiers,
    edges.layouts,
    edges.odd_parameters,
    edges.backward,
    edges.pairs,
    edges.paths,
    edges.one_format,
    edges.chunks,
    sizes.head_groups,
    sizes.many_heads,
    sizes.head_dims,
    sizes.large_batches,
    sizes.serving_steps,
    sizes.long_keys,
    sizes.long_queries,
    sizes.waves,
    sizes.full_size,
    serving.fp8,
    serving.append,
    serving.placement,
    serving.structured_masks,
    serving.top_k,
    training.dropout,
    training.learned,
    kinds.kinds,
    sizes.races,
    sizes.draft_windows,
    edges.low_logits,
)
DEEP = _named(deep.reuse, deep.index_overflow, deep.huge)
# These would take a CPU many minutes, so kernels that run there are not given them.
FOR_GPUS = _named(sizes.full_size, sizes.races, deep.huge)
