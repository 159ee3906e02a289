"""How a kernel finds a key in its cache. Each way of walking the cache works its addresses out anew."""

from collections.abc import Iterator

from attn_conformance.cases.families.pieces import LATENT, MAIN, cross, each
from attn_conformance.cases.fields import Fields

# Engines have a kernel for decoding and one for prompts, each of which may have a path for groups and for lone keys.
_STEPS = ["q=1+1,kv=70+33", "q=5+20,kv=47+90,causal=br"]
_HEADS = each("h", "2", "4/2")
_PAGES = each("page", 1, 16)


def grouping(case: Fields) -> str:
    """A fact that fitting keeps either way."""
    return "one to one" if case.heads == case.kv_heads else "grouped"


def strides() -> Iterator[str]:
    """No stride of K is that of V, and none of Q is that of the output."""
    yield from cross(_STEPS, _HEADS, _PAGES, formats="d=192,dv=128,dtype=bf16")
    yield from cross(_STEPS, _HEADS, "views=permuted+packed+padded+strided", formats=MAIN[0])


def far_pages() -> Iterator[str]:
    yield from cross(_STEPS, _HEADS, _PAGES, "table=far", formats=MAIN[0])
    yield from cross(_STEPS, "h=16/1,table=far", _PAGES, formats=f"{LATENT},dtype=bf16")
