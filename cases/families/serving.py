"""What serving engines ask of a kernel: fp8, appending, the places of keys, and masks with a structure."""

from collections.abc import Iterator

from attn_conformance.cases.families.pieces import EITHER, LATENT, MAIN, RAGGED, cross, each

_BF16 = MAIN[:1]
_16_BITS = MAIN[:2]
_MLA = f"{LATENT},dtype=bf16"
_DECODE = "q=1,kv=300,h=4/2"
_PREFILL = "q=70,kv=70,h=4/2,causal=br"
_MIXED = f"{RAGGED},h=4/2,causal=br"
_DECODES = "q=1+1+1,kv=33+257+16,h=4/2"

SMOKE = [
    *cross([_DECODE, _PREFILL], each("fp8", "kv", "qkv", "qkvo"), formats=_BF16),
    *cross(_DECODE, each("fp8", "kv", "qkv"), "head_scales=1", formats=_BF16),
    *cross(_DECODE, "fp8=kv,e5m2=1", formats=_BF16),
    *cross([_DECODES, "q=5,kv=19,causal=br"], "append=1", ["", "rotary=32"], formats=_16_BITS),
    *cross("q=1+1+1,kv=300+130+16,h=4/2,causal=br,freed=1,window=16:", formats=_BF16),
    *cross("q=9+8+8,kv=9+8+8,causal=br", ["gaps=3+0+0", "gaps=3+0+0,qgaps=3+0+0"], formats=_BF16),
    *cross(_DECODES, ["leftpad=5+0+70", "shared=16", "table=stale"], formats=_BF16),
    *cross("q=7,kv=40,b=2,mask=tree", formats=_BF16),
    *cross("q=7,kv=70,topk=16", formats=_BF16),
    *cross(["q=5,kv=0,topk=16", "q=4,kv=70,topk=33,b=3,poison=nan"], "h=64/1", formats=_MLA),
]


def fp8() -> Iterator[str]:
    small = ["q=20,kv=70", _DECODE, "q=70,kv=5,causal=br", f"{RAGGED},causal=br"]
    large = ["q=4,kv=40,b=256,h=5/1,causal=br", "q=1,kv=9000,h=7/1"]
    yield from cross([*small, *large], "fp8=1", formats=_BF16)
    kinds = each("fp8", "kv", "qkv", "qkvo")
    yield from cross([_DECODE, _PREFILL], kinds, ["", "head_scales=1", "e5m2=1"], formats=_BF16)
    yield from cross([_DECODE, _PREFILL], kinds[:2], formats=MAIN[1])
    edges = [_MIXED, "q=70,kv=5,causal=br", "q=1+1+1,kv=4+0+9", "q=1,kv=4099,h=7/1", "q=1,kv=700,splits=3"]
    edges += ["q=20,kv=70,parts=30+40", "q=1,kv=37,b=3,poison=nan", "q=20,kv=70,values=offset", "q=1,kv=70,page=256"]
    options = ["window=16:", "softcap=2", "sinks=1", "alibi=1", "scale=0.25", "chunk=64"]
    yield from cross([*edges, *(f"q=40,kv=150,causal=br,{option}" for option in options)], kinds[:2], formats=_BF16)
    yield from cross(large[0], "fp8=qkvo", formats=_BF16)
    yield from cross("q=130,kv=130,h=32/2,causal=br,fp8=qkv", formats="d=256,dtype=bf16")
    latent = ["q=1,kv=300", "q=4,kv=3,causal=br", "q=4,kv=1", "q=2+1,kv=70+0,causal=br"]
    yield from cross(latent, "h=16/1", kinds[:2], formats=_MLA)


def append() -> Iterator[str]:
    rotaries = ["", "rotary=32", "rotary=32,interleaved=1"]
    yield from cross([_DECODES, "q=5,kv=19,causal=br"], "append=1", rotaries)
    # The new keys open a page, close one, cross an edge, and fill several.
    pages = ["q=1+1+1,kv=257+256+1", "q=5,kv=258,b=2,causal=br", "q=300,kv=530,causal=br"]
    yield from cross(pages, "append=1,page=256", rotaries[:2], formats=_BF16)
    cases = ["q=1,kv=1", "q=40,kv=40,causal=br", "q=3,kv=130,b=3,h=6/2,causal=br", "q=5+1+20,kv=9+70+20,causal=br"]
    cases += ["q=0+3,kv=5+17,causal=br", "q=1,kv=1089,splits=3", "q=1,kv=37,b=3,poison=nan"]
    cases += [f"q=4,kv=70,causal=br,{option}" for option in ("window=16:", "softcap=2", "sinks=1", "alibi=1")]
    yield from cross(cases, "append=1", rotaries[:2], formats=MAIN[1])
    yield from cross("q=4,kv=70,causal=br,append=1,rotary=128", formats=_BF16)
    placed = ["leftpad=5+0+70", "shared=8", "table=stale", "views=packed+longer+longer-permuted+plain"]
    yield from cross([f"{_DECODES},{place}" for place in placed] + ["q=5,kv=19"], "append=1", formats=_16_BITS)


def placement() -> Iterator[str]:
    gaps = ["gaps=3+0+0", "gaps=3+0+0,qgaps=3+0+0", "qgaps=3+0+0"]
    yield from cross("q=9+8+8,kv=9+8+8", EITHER, gaps, formats=_16_BITS)
    packed = [_MIXED, _DECODES, "q=3+0+70,kv=0+5+90", f"{_MIXED},window=16:", f"{RAGGED},poison=nan"]
    yield from cross(packed, ["gaps=130+1", "gaps=1+130,qgaps=70+1"], formats=_BF16)
    cached = [_DECODES, _MIXED, "q=4,kv=70,b=2,causal=br,window=16:", "q=1+1,kv=0+9", "q=1,kv=1089,b=2,splits=3"]
    cached += ["q=4,kv=70,b=2,causal=br,alibi=1"]
    yield from cross(cached, "leftpad=5+0+70", formats=_BF16)
    yield from cross(cached[:5], each("table", "stale", "negative"), formats=_BF16)
    yield from cross(_DECODES, ["leftpad=5+0+70", "shared=16", "table=stale"], formats=_16_BITS)
    common = ["q=1+1+1,kv=300+256+700,h=4/2", "q=5+70+1,kv=300+330+257,causal=br"]
    yield from cross(common, each("shared", 256, 250), ["", "window=100:"], formats=_BF16)
    yield from cross("q=1,kv=300,b=3,shared=256", ["page=256", "sinks=1", "fp8=kv"], formats=_BF16)
    views = [f"views=plain+{kv}+plain" for kv in ("longer+plain", "longer+longer-permuted", "longer-permuted+longer")]
    yield from cross(["q=1,kv=70,b=2,h=4/2", "q=1,kv=1089,h=4/2", "q=20,kv=37,b=2"], views)


def poison() -> Iterator[str]:
    """Each place that a call does not own holds what would spoil a result, even with a weight of 0."""
    places = ["gaps=3+70+0", "gaps=3+0+0,qgaps=3+70+0", "leftpad=5+0+70", "table=stale", "page=256", "fp8=kv"]
    places += ["views=padded+padded+padded+padded", "views=strided+longer+longer+strided", "append=1", "bias=dense"]
    yield from cross(["q=1+1+1,kv=33+130+16", "q=9+70+5,kv=9+75+20,causal=br"], places, "poison=inf", formats=_BF16)
    yield from cross("q=20,kv=37,b=3,poison=huge", places[6:8], formats=MAIN[1])
    # Columns past a head dim that is no power of two belong to the next head, or to nobody.
    yield from cross("q=20,kv=37,b=3,poison=nan", ["", places[6]], formats="d=72,dtype=fp16")
    yield from cross(["q=20,kv=37,b=3", "q=37,kv=37,b=3,causal=br", "q=9+70+5,kv=9+75+20,causal=br"], "poison=queries")
    windowed = ["q=1+1+1,kv=300+130+16", "q=4,kv=270,b=2", "q=70+1,kv=400+200"]
    yield from cross(windowed, "h=4/2,causal=br,freed=1", each("window", "16:", "100:"), formats=_16_BITS)
    yield from cross(windowed[0], "causal=br,freed=1,window=16:", ["page=64", "sinks=1", "poison=inf"], formats=_BF16)
    # The window starts on a page's first key, so the key just outside it is in a freed page.
    at_a_page = ["q=1+1+1,kv=33+65+34", "q=4,kv=36,b=2"]
    yield from cross(at_a_page, "freed=1", ["causal=br,window=16:", "window=16:16"], formats=_BF16)
    yield from cross("q=1,kv=161,b=2,freed=1,window=16:16,softcap=2,sinks=1", formats=_BF16)


def structured_masks() -> Iterator[str]:
    trees = ["q=7,kv=40,b=2", "q=7+3+64,kv=300+3+130,h=4/2", "q=16,kv=1089,causal=br"]
    yield from cross(trees, "mask=tree", formats=_16_BITS)
    yield from cross(trees[0], "mask=tree", ["window=16:", "softcap=2", "sinks=1", "fp8=kv", "page=1"], formats=_BF16)
    kinds = each("mask", "documents", "prefix", "block-sparse")
    yield from cross(["q=300,kv=300,b=2", "q=70,kv=333"], kinds)
    yield from cross(["q=300,kv=300,causal=br", "q=200+70,kv=200+333,h=4/2"], kinds, formats=_BF16)
    yield from cross("q=200,kv=200,b=2", each("bias", "tree", "documents", "prefix", "block-sparse"), formats=MAIN[1])


def top_k() -> Iterator[str]:
    yield from cross(["q=7,kv=70,topk=16", "q=1,kv=300,b=5,topk=128"])
    cases = [f"{RAGGED},topk=64", "q=5,kv=3,topk=128", "q=5,kv=0,topk=16", "q=9,kv=4099,h=2/1,topk=2048"]
    cases += [f"q=20,kv=70,topk=33,{also}" for also in ("causal=br", "sinks=1", "fp8=kv", "b=3,poison=nan", "page=1")]
    yield from cross([*cases, "q=20,kv=70,topk=16,logits=-100000,values=offset"], formats=_BF16)
    yield from cross("q=5,kv=140,h=64/1,topk=128", ["", "fp8=kv"], formats=_MLA)
    # FlashMLA's sparse kernel takes only MLA's shape, with many heads.
    lists = ["q=1,kv=300,b=5,topk=128", "q=5,kv=3,topk=128", "q=5,kv=0,topk=16", "q=3,kv=4099,topk=2048"]
    lists += [f"q=4,kv=70,topk=33,{also}" for also in ("b=3,poison=nan", "logits=-100000,values=offset", "scale=0.5")]
    yield from cross(lists, "h=64/1", formats=_MLA)
    yield from cross("q=3,kv=300,topk=200", ["h=16/1", "h=128/1"], formats=_MLA)
