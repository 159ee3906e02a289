"""A dropped last tile and a missing rescale are named, whatever the tile size."""

import pytest
from planted import tiles
from planted.declare import Design, declare
from planted.harness import failures, run
from planted.tiled import Style


def named(hooks, tile, case):
    found = failures(run(declare("k", Design(layout="varlen", style=Style(tile, round_p=True)), hooks), case))
    return {verdict.diagnosis for verdict in found if verdict.clause in ("output", "mask", "lse", "grad")}


CASES = [
    "q=5,kv=300,h=2,d=32,dtype=fp32",
    "q=1,kv=1100,h=4/2,d=64,dtype=bf16,causal=br,sinks=1",
    "q=3+9,kv=290+333,h=2,d=32,dtype=fp16,softcap=5",
]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("tile", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("hooks", [tiles.FULL_TILES_ONLY, tiles.ONE_TILE_SHORT])
def test_a_dropped_last_tile(hooks, tile, case):
    assert named(hooks, (64, tile), case) == {tiles.DROPPED}


@pytest.mark.parametrize("tile", [(32, 32), (128, 64), (64, 128)])
@pytest.mark.parametrize("divides", [{}, tiles.DIVIDES_BY_ZERO])
def test_a_dropped_diagonal_tile(tile, divides):
    assert named(tiles.ONE_TILE_SHORT | divides, tile, "q=200,kv=200,h=1,d=32,dtype=fp16,causal=br") == {tiles.DROPPED}


@pytest.mark.parametrize("case", [*CASES, "q=200,kv=200,h=1,d=32,dtype=bf16,causal=br,window=150:"])
@pytest.mark.parametrize("tile", [16, 64, 128])
@pytest.mark.parametrize(
    "hooks",
    [tiles.STALE_VALUES, tiles.STALE_WEIGHTS, tiles.STALE_VALUES | tiles.STALE_WEIGHTS | tiles.BACKWARDS],
    ids=["values", "weights", "both, backwards"],
)
def test_a_missing_rescale(hooks, tile, case):
    assert named(hooks, (64, tile), case) == {tiles.UNRESCALED}


@pytest.mark.parametrize(
    "hooks",
    [
        {"tiles": lambda tiles, s: tiles[1:]},
        {"tiles": lambda tiles, s: tiles[:2] + tiles[3:]},
        {"decay": lambda x, s: x * 0.7},
        {"out": lambda x, s: x * 1.5},
    ],
    ids=["first tile", "a middle tile", "a wrong rescale", "a factor"],
)
def test_other_slips_get_neither_name(hooks):
    assert named(hooks, (64, 64), CASES[0]) == {"unexplained"}
