"""Families are written as products of pieces of case ids."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product

from attn_conformance.cases.fields import USUAL_HEAD_DIMS

Pieces = str | Iterable[str]
Family = Callable[[], Iterator[str]]

MAIN = tuple(f"d={d},dtype={dtype}" for dtype, d in USUAL_HEAD_DIMS.items())
# These see fewer options.
OTHER = ("d=64,dtype=bf16", "d=128,dtype=fp16", "d=64,dtype=fp32", "d=128,dtype=fp32")
CAUSAL = ("causal=br", "causal=tl")
EITHER = ("", "causal=br")
ALIGNED = ("", "align=tl")
TILES = (16, 32, 64, 128, 256, 512)
LATENT = "d=576,dv=512,latent=1"
RAGGED = "q=5+70+1+33,kv=9+70+130+40"


def cross(*axes: Pieces, formats: Pieces = MAIN) -> Iterator[str]:
    """An id for each way to take one piece of each axis. An axis may be one piece, and there are 2 heads by default."""
    choices = [[axis] if isinstance(axis, str) else list(axis) for axis in (*axes, formats)]
    for pieces in product(*choices):
        text = ",".join(filter(None, pieces))
        yield text if ",h=" in f",{text}" else f"{text},h=2"


def shapes(*sizes: tuple[int, int]) -> list[str]:
    return [f"q={q},kv={kv}" for q, kv in sizes]


def each(key: str, *values: object) -> list[str]:
    return [f"{key}={value}" for value in values]
