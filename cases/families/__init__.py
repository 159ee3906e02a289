"""The families of the corpus, by name, and what each aims at.

Case ids are public: an id always builds the same tensors. Any change to the corpus needs a new `corpus.REVISION`.
"""

from attn_conformance.cases import aims
from attn_conformance.cases.aims import Aim
from attn_conformance.cases.families import (
    addresses,
    crossings,
    deep,
    edges,
    formats,
    serving,
    sizes,
    training,
    variants,
)
from attn_conformance.cases.families.edges import FEATURES, PLAIN, REPORTS
from attn_conformance.cases.families.pieces import Family
from attn_conformance.cases.families.smoke import SMOKE

__all__ = ["DEEP", "FEATURES", "FOR_GPUS", "PLAIN", "REPORTS", "SMOKE", "STANDARD", "aim_of"]

_LARGE = 2**24 + 2**21  # in scores: room for a square of just over 4,096 tokens
_ON_A_GPU = 2**28

_STANDARD: dict[Family, Aim] = {
    edges.reports: Aim((aims.empty_rows,)),
    edges.ordinary: aims.PLAIN,
    edges.empty_rows: Aim((aims.empty_rows,)),
    edges.zero_lengths: Aim((aims.no_keys, aims.no_queries)),
    edges.windows: aims.PLAIN,
    edges.alignment: Aim((aims.off_diagonal, aims.causal)),
    edges.extreme_logits: aims.PLAIN,
    edges.tile_edges: Aim((aims.longest,)),
    edges.split_kv: Aim((aims.long_keys,)),
    edges.merge: aims.PLAIN,
    edges.paging: aims.PLAIN,
    edges.latent: Aim((aims.own_value_dim,), tells_apart=(aims.no_keys, aims.no_queries)),
    edges.gqa: Aim((aims.grouped,), tells_apart=(aims.group,)),
    edges.modifiers: aims.PLAIN,
    edges.layouts: aims.PLAIN,
    edges.odd_parameters: Aim((aims.rare_head_dim,)),
    edges.backward: Aim(tells_apart=(aims.longest,)),
    edges.pairs: Aim((aims.causal, aims.grouped, aims.batched, aims.ragged, aims.decode, aims.own_value_dim)),
    edges.paths: aims.PLAIN,
    edges.chunks: aims.PLAIN,
    sizes.head_groups: Aim((aims.group,)),
    sizes.many_heads: Aim((aims.many_heads,), tells_apart=(aims.group,), cost=2**22),
    sizes.head_dims: Aim((aims.rare_head_dim,)),
    sizes.large_batches: Aim((aims.large_batch,), cost=2**23),
    sizes.serving_steps: Aim((aims.mixed_step,)),
    sizes.long_keys: Aim((aims.long_keys,)),
    sizes.long_queries: Aim((aims.long_queries,), tells_apart=(aims.query_bits,), cost=_LARGE),
    sizes.waves: Aim((aims.several_waves,), cost=_LARGE),
    sizes.full_size: Aim(tells_apart=(aims.large_batch, aims.several_waves), cost=_ON_A_GPU),
    serving.fp8: Aim(tells_apart=(aims.empty_rows,)),
    serving.append: aims.PLAIN,
    serving.placement: aims.PLAIN,
    serving.structured_masks: aims.PLAIN,
    serving.top_k: Aim(tells_apart=(aims.no_keys,)),
    training.dropout: Aim(tells_apart=(aims.empty_rows,)),
    training.learned: aims.PLAIN,
    sizes.races: Aim(cost=_ON_A_GPU),
    sizes.draft_windows: Aim((aims.off_diagonal,)),
    edges.low_logits: Aim(tells_apart=(aims.partial_tile,)),
    serving.poison: aims.PLAIN,
    edges.mask_ranks: aims.PLAIN,
    edges.flat_values: aims.PLAIN,
    addresses.strides: Aim((addresses.path,)),
    addresses.idle_lanes: Aim((addresses.path, aims.rare_head_dim)),
    addresses.one_query_tiles: Aim((addresses.fills_a_tile, aims.window_hides)),
    addresses.far_pages: Aim((addresses.path,)),
    variants.mods: Aim(tells_apart=(aims.longest,)),
    formats.stored_formats: Aim((aims.kind_of_format,), tells_apart=(aims.empty_rows, aims.long_keys)),
    formats.mixed_dtypes: Aim((aims.kind_of_format,)),
    crossings.crossings: Aim(tells_apart=(aims.group,), any_options=True),
}
_DEEP: dict[Family, Aim] = {
    deep.reuse: aims.PLAIN,
    deep.index_overflow: Aim((aims.longest,)),
    deep.huge: Aim((aims.longest, aims.large_batch), cost=_ON_A_GPU),
}


def _name(family: Family) -> str:
    return family.__name__.replace("_", "-")


STANDARD = {_name(family): family for family in _STANDARD}
DEEP = {_name(family): family for family in _DEEP}
# These would take a CPU many minutes, so kernels that run there are not given them.
FOR_GPUS = {_name(family): family for family in (sizes.full_size, sizes.races, addresses.far_pages, deep.huge)}
_AIMS = {_name(family): aim for family, aim in (_STANDARD | _DEEP).items()} | {"generated": aims.ANYTHING}


def aim_of(family: str) -> Aim:
    """Any other family is a model's."""
    if family.endswith("/edges"):
        return aims.OF_LAYER
    return _AIMS.get(family, aims.OF_MODEL)
