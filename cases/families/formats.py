"""Stored formats of K and V, and options in other dtypes.

A kernel that takes only stored formats gets the rest of the corpus in them too, by fitting.
"""

from collections.abc import Iterator
from itertools import cycle

from attn_conformance.cases import kv_formats
from attn_conformance.cases.families.pieces import LATENT, MAIN, RAGGED, cross, each

_DECODE = "q=1,kv=70,h=4/2"
_PREFILL = "q=40,kv=40,h=4/2,causal=br"
_CODES = each("codes", "uneven", "zeros", "outlier", "extreme")
_IN_BLOCKS = [name for name in kv_formats.BUILT_IN if name not in (*kv_formats.SIXTEEN_BITS, kv_formats.MLA)]
_MLA = f"h=16/1,{LATENT},dtype=bf16,kv_format={kv_formats.MLA}"
# The last page of each request is partly filled, and the rest of it holds poison in its scales.
_POISONED = "q=1+1+1,kv=33+130+5,h=4/2,poison=nan"

SMOKE = [
    *cross([_DECODE, _PREFILL], _CODES[0], "kv_format=q8_0", formats=MAIN[0]),
    *cross(_DECODE, _CODES[1:], "kv_format=q8_0", formats=MAIN[0]),
    *cross(_POISONED, _CODES[0], "kv_format=q8_0", formats=MAIN[0]),
    *cross("q=20,kv=20", ["bias=dense,bias_dtype=fp32", "sinks=1,sinks_dtype=bf16"], formats=MAIN[0]),
    *cross("q=20,kv=20,bias=dense,bias_dtype=fp16", formats=MAIN[2]),
]


def stored_formats() -> Iterator[str]:
    """Each format gets each kind of codes. They take turns at the options, and fitting hands those to the others."""
    formats = each("kv_format", *_IN_BLOCKS)
    yield from cross([_DECODE, _PREFILL], ["", *_CODES, "values=flat"], formats, formats=MAIN[0])
    yield from cross([_DECODE, _PREFILL], [_CODES[0], _CODES[3]], formats, formats=MAIN[1])
    yield from cross(_POISONED, _CODES[0], formats, formats=MAIN[0])
    shapes = [f"{RAGGED},causal=br", "q=70,kv=5,causal=br", "q=1+1+1,kv=4+0+9", "q=1,kv=4099", "q=1,kv=700,splits=3"]
    shapes += ["q=4,kv=270,b=2,causal=br", "q=130,kv=300", "q=20,kv=70,parts=30+40", "q=1,kv=37,b=3,poison=inf"]
    shapes += ["q=1,kv=70,b=2,page=256", "q=1,kv=300,b=3,shared=256", "q=1,kv=70,views=plain+halves+halves+plain"]
    options = ["window=16:", "softcap=2", "sinks=1", "alibi=1", "scale=0.25", "chunk=64", "mask=random", "topk=33"]
    shapes += [f"q=40,kv=150,causal=br,{option}" for option in options]
    for shape, stored in zip(shapes, cycle(formats)):
        yield from cross(shape, "h=4/2", _CODES[0], stored, formats=MAIN[0])
    yield from cross(["q=1,kv=70", "q=3,kv=130,causal=br"], ["", *_CODES], formats=_MLA)
    yield from cross(["q=1,kv=37,b=3,poison=nan", "q=2,kv=140,topk=128"], _CODES[0], formats=_MLA)


def mixed_dtypes() -> Iterator[str]:
    shapes = [_DECODE, _PREFILL, f"{RAGGED},causal=br", "q=1,kv=4099", "q=20,kv=70,values=offset"]
    yield from cross(shapes, each("kv_format", *kv_formats.SIXTEEN_BITS), formats=MAIN[2])
    others = {MAIN[0]: ("fp32", "fp16"), MAIN[1]: ("fp32", "bf16"), MAIN[2]: ("bf16", "fp16")}
    for main, dtypes in others.items():
        biases = ["q=20,kv=20,bias=dense", "q=64,kv=128,b=2,bias=left-pad", "q=1,kv=70,bias=keys"]
        yield from cross(biases, each("bias_dtype", *dtypes), formats=main)
        # Sinks are in fp32 unless a case says otherwise.
        yield from cross(["q=20,kv=20", "q=1,kv=70"], "sinks=1", each("sinks_dtype", "bf16", "fp16"), formats=main)
    yield from cross(each("bias", "rows", "low", "per-head"), "q=70,kv=70,b=2,bias_dtype=fp16", formats=MAIN[2])
