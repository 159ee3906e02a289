"""The basic edges once more, for each kind of kernel that cannot run them as the other families write them."""

from collections.abc import Iterator

from attn_conformance.cases.families.pieces import LATENT, MAIN, OTHER, cross, each

# Far below a finite stand-in for -inf, and far above what exp can hold.
_EXTREME = [f"logits={level},values=offset" for level in (-100000, 10000)]


def kinds() -> Iterator[str]:
    for kind in (_one_format, _decode_only, _always_causal, _latent_only, _merge_only):
        yield from kind()


def _one_format() -> Iterator[str]:
    cases = ["q=8,kv=3,h=4,causal=tl", "q=34,kv=2,causal=br", "q=4,kv=9,causal=tl", "q=40,kv=100,causal=br"]
    cases += ["q=3,kv=0", "q=1,kv=1089", "q=150,kv=150,causal=br,window=63:", "q=70,kv=70,scale=0.25"]
    cases += [f"q=20,kv=70,{option}" for option in (*_EXTREME, "parts=30+0+40")]
    yield from cross([*cases, "q=20,kv=37,b=3,poison=nan"], formats=OTHER)


def _decode_only() -> Iterator[str]:
    cases = ["kv=1089,h=6/2", "kv=37,b=3,poison=nan", "kv=100,causal=br,window=16:", "kv=129,causal=br"]
    cases += [f"kv=70,{option}" for option in ("softcap=2", "alibi=1", "sinks=1", "scale=0.25")]
    cases += [f"kv=300,{option}" for option in _EXTREME]
    cases += ["kv=37,views=permuted+permuted+permuted+permuted", "kv=9,parts=0+9", "kv=700,splits=2"]
    yield from cross("q=1", cases, formats=MAIN[:2])


def _always_causal() -> Iterator[str]:
    cases = [f"q=70,kv=70,{option}" for option in _EXTREME]
    cases += ["q=3,kv=1027", "q=5,kv=0", "q=20,kv=37,b=3,poison=nan"]
    yield from cross(cases, "causal=br", formats=MAIN[:1])


def _latent_only() -> Iterator[str]:
    cases = ["q=1,kv=1089", "q=1+1+1,kv=4+0+33", "q=1+1,kv=19+70,causal=br,poison=nan", "q=1,kv=20,parts=0+20"]
    cases += [f"q=1,kv=70,{option}" for option in (*_EXTREME, "scale=0.25")]
    cases += ["q=2+3,kv=33+3,causal=br", "q=4,kv=1,causal=br", "q=0+2,kv=3+3"]
    yield from cross(cases, "h=16/1", formats=f"{LATENT},dtype=bf16")


def _merge_only() -> Iterator[str]:
    options = ["causal=br", "h=6/2", "sinks=1", "softcap=2", "mask=rows", "bias=rows", *_EXTREME]
    yield from cross("q=20,kv=70,parts=35+35", options, formats=MAIN[:1])
    yield from cross("q=1", each("kv", "0,parts=0+0", "1089,parts=1024+65"), formats=MAIN[:1])
