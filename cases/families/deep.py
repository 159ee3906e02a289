"""Families that are too slow, or that too few kernels take, for `standard`."""

from collections.abc import Iterator

from attn_conformance.cases.families.pieces import LATENT, MAIN, RAGGED, cross, each, shapes


def reuse() -> Iterator[str]:
    cases = ["q=1,kv=70", "q=70,kv=70,causal=br", RAGGED, "q=1+1+1,kv=0+300+9,h=4/2", "q=70,kv=5,causal=br"]
    yield from cross(cases, each("reuse", "dirty", "graph", "repeat"))


def index_overflow() -> Iterator[str]:
    yield from cross(shapes((2, 33728), (33728, 3), (1, 70001)), formats=MAIN[1:])
    yield from cross("q=33728,kv=33728,causal=br,window=20:", formats=MAIN[1:])
    far = ["views=far+plain+plain+plain", "views=plain+far+far+plain"]
    yield from cross(["q=20,kv=37,b=2", "q=1,kv=37,b=2"], far, formats=MAIN[:1])


def huge() -> Iterator[str]:
    """Sizes at which a 32-bit index or a 16-bit grid dimension overflows."""
    past_2_31 = ["q=131200,kv=33,h=128", "q=1,kv=131072,b=17,h=8", "q=1,kv=131072,b=17,h=32/8,page=256"]
    masks = [f"{size},mask=blocks" for size in shapes((66000, 66000), (97220, 97220))]
    grids = ["q=1,kv=5,b=66000", "q=1,kv=3+17,b=66000,page=16", "q=3,kv=3,b=1100,h=64,causal=br"]
    yield from cross([*past_2_31, "q=262144,kv=262144,h=48", *masks, *grids], formats=MAIN[:1])
    yield from cross("q=6144,kv=6144,h=32/2,causal=br,page=256", formats="d=256,dtype=bf16")
    yield from cross("q=2,kv=32768,b=8,h=128/1,topk=2048", ["", "fp8=kv"], formats=f"{LATENT},dtype=bf16")
    yield from cross("q=4096,kv=4096,h=32/2,causal=br,fp8=qkv,reuse=repeat", formats="d=256,dtype=bf16")
