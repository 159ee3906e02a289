"""What training asks of a kernel beyond dQ, dK and dV: dropout, and the gradients of a bias and of sinks."""

from collections.abc import Iterator

from attn_conformance.cases.families.pieces import MAIN, OTHER, RAGGED, cross, each

_BIASES = each("bias", "dense", "keys", "per-head", "common")

SMOKE = [
    *cross("q=40,kv=40,b=2,dropout=0.25"),
    *cross("q=20,kv=37,b=2", ["bias=dense,learned=bias", "sinks=1,learned=sinks"]),
]


def dropout() -> Iterator[str]:
    yield from cross("q=40,kv=40,b=2,dropout=0.25", formats=MAIN + OTHER[:2])
    yield from cross(["q=150,kv=150,causal=br,dropout=0.1", "q=20,kv=70,dropout=0.9", "q=1,kv=300,b=3,dropout=0.5"])
    cases = [f"{RAGGED},causal=br", "q=70,kv=5,causal=br", "q=3+5+70,kv=4+0+90", "q=70,kv=33,causal=tl"]
    options = ["h=4/2", "window=16:", "softcap=2", "alibi=1", "sinks=1", "mask=rows", "bias=dense,learned=bias"]
    cases += ["q=270,kv=270", *(f"q=70,kv=70,{option}" for option in (*options, "values=offset"))]
    yield from cross(cases, "dropout=0.25", formats=MAIN[1])


def learned() -> Iterator[str]:
    yield from cross("q=20,kv=37,b=2", [*(f"{bias},learned=bias" for bias in _BIASES), "sinks=1,learned=sinks"])
    cases = ["q=150,kv=150,b=2,causal=br", "q=70,kv=5,causal=br", "q=70,kv=70,h=4/2", f"{RAGGED},causal=br"]
    cases += [f"q=70,kv=70,{option}" for option in ("window=16:", "softcap=2", "scale=0.25")]
    kinds = ["bias=dense,learned=bias", "bias=per-head,learned=bias", "sinks=1,learned=sinks"]
    yield from cross(cases, kinds, formats=MAIN[1])
    yield from cross("q=70,kv=33,b=2", each("bias", "rows", "left-pad", "everything"), "learned=bias")
    yield from cross(["q=5,kv=0", "q=70,kv=33,mask=rows"], "sinks=1,learned=sinks", formats=MAIN[1])
