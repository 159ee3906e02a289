"""How a kernel finds a key in its cache. Each way of walking the cache works its addresses out anew."""

from collections.abc import Hashable, Iterator

from attn_conformance.cases import aims
from attn_conformance.cases.families.pieces import LATENT, MAIN, cross, each, shapes
from attn_conformance.cases.fields import Fields

# Engines have a kernel for decoding and one for prompts, with paths for a lone request, groups and pages of one key.
_STEPS = ["q=1+1,kv=70+33", "q=5+20,kv=47+90,causal=br", "q=1,kv=70"]
_HEADS = each("h", "2", "4/2")
_PAGES = each("page", 1, 16)


def path(case: Fields) -> Hashable:
    """A fact that fitting keeps, whatever its value."""
    group = aims.group(case)
    return aims.phase(case), group > 1, group > 16, case.kv_heads > 1, aims.batched(case)


def strides() -> Iterator[str]:
    """No stride of K is that of V, and none of Q is that of the output."""
    yield from cross(_STEPS, _HEADS, _PAGES, formats="d=192,dv=128,dtype=bf16")
    yield from cross(_STEPS, _HEADS, "views=permuted+packed+padded+strided", formats=MAIN[0])


def idle_lanes() -> Iterator[str]:
    """A tile is wider than a head dim that is no power of two, and taller than the last heads of a large group."""
    yield from cross(_STEPS[:2], _HEADS, "poison=queries", formats="d=72,dtype=fp16")
    yield from cross(_STEPS[:2], "h=40/2", formats=MAIN[0])


def fills_a_tile(case: Fields) -> bool:
    return aims.group(case) % 16 == 0


def one_query_tiles() -> Iterator[str]:
    """A group fills a tile, so a fault at the edge of a tile cannot hide one at the edge of a window."""
    sizes = shapes((1, 19), (4, 22), (3, 35), (5, 9), (8, 8), (20, 20), (20, 38), (17, 64), (33, 33), (40, 106))
    yield from cross(sizes, "b=2,h=16/1,window=2:2", ["", "freed=1"], formats=MAIN[1])
    yield from cross("q=5,kv=2,b=2,h=16/1,causal=br", formats=MAIN[1])  # whole tiles have no key to see


def far_pages() -> Iterator[str]:
    yield from cross(_STEPS, _HEADS, _PAGES, "table=far", formats=MAIN[0])
    yield from cross(_STEPS[:2], "h=16/1,table=far", _PAGES, formats=f"{LATENT},dtype=bf16")
