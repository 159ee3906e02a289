"""Planted faults in the loop over tiles of keys: it stops a tile early, or it forgets to rescale."""

from dataclasses import replace

import torch

from planted.declare import Design
from planted.fault import Fault
from planted.tiled import Style

FIRST_TRY = Design("scale causal", ("fp16",), "bhsd", "tl", gqa=False, lse=False, backward=False)
WITH_LSE = Design("scale causal window", ("bf16",), style=Style((64, 128), round_p=True))
SMALL = replace(FIRST_TRY, dtypes=("fp32",), style=Style((32, 32)))
DROPPED = "last-tile-dropped"
UNRESCALED = "rescale-missing"

FULL_TILES_ONLY = {"tiles": lambda tiles, s: [keys for keys in tiles if keys.stop - keys.start == s.style.tile[1]]}
ONE_TILE_SHORT = {"tiles": lambda tiles, s: tiles[:-1]}
DIVIDES_BY_ZERO = {"divisor": lambda x, s: x.masked_fill(s.total == 0, 0)}
STALE_VALUES = {"decay": lambda x, s: torch.ones_like(x)}
STALE_WEIGHTS = {"total_decay": lambda x, s: torch.ones_like(x)}
BACKWARDS = {"tiles": lambda tiles, s: tiles[::-1]}


def _several_tiles(s):
    return s.sk > s.style.tile[1]


# fmt: off
IN_THE_LOOP = [
    Fault("partial-tile-dropped", "output", DROPPED, FIRST_TRY, FULL_TILES_ONLY, _several_tiles),
    Fault("partial-tile-of-128-dropped", "mask", DROPPED, WITH_LSE, FULL_TILES_ONLY, _several_tiles,
          also=("lse-finite", "causal-off-by-one")),
    Fault("loop-one-tile-short", "output", DROPPED, SMALL, ONE_TILE_SHORT, lambda s: s.sk > 32 and not s.causal),
    Fault("diagonal-tile-dropped", "output", DROPPED, SMALL, ONE_TILE_SHORT | DIVIDES_BY_ZERO,
          lambda s: s.causal and min(s.sq, s.sk) > 32),
    Fault("backward-drops-partial-tile", "grad", DROPPED, WITH_LSE, {"backward_tiles": FULL_TILES_ONLY["tiles"]},
          _several_tiles),
    Fault("accumulator-not-rescaled", "output", UNRESCALED, FIRST_TRY, STALE_VALUES, _several_tiles),
    Fault("sum-not-rescaled", "output", UNRESCALED, WITH_LSE, STALE_WEIGHTS, _several_tiles),
    Fault("nothing-rescaled", "output", UNRESCALED, SMALL, STALE_VALUES | STALE_WEIGHTS, _several_tiles),
    Fault("backward-loop-not-rescaled", "output", UNRESCALED, WITH_LSE, STALE_VALUES | BACKWARDS, _several_tiles),
]
# fmt: on
