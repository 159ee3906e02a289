"""Small cases at the edges of each feature, a family for each kind of fault."""

from collections.abc import Iterable, Iterator
from itertools import combinations

from attn_conformance.cases.families.pieces import (
    ALIGNED,
    CAUSAL,
    EITHER,
    MAIN,
    OTHER,
    RAGGED,
    TILES,
    cross,
    each,
    shapes,
)


def reports() -> Iterator[str]:
    yield from REPORTS.values()


# The three public reports that this suite began with, by the name that `--case` accepts.
REPORTS = {
    "flash-attention-978": "q=8,kv=3,h=4,d=128,dtype=bf16,causal=br",
    "flashinfer-4452": "q=34,kv=1,h=32/8,d=128,dtype=bf16,causal=br,page=1",
    "onnxruntime-21310": "q=32,kv=32,h=4/2,d=64,dtype=fp16,causal=br,window=7:",
}


# What is asked of each size that a kernel lists, where no other case has that size.
PLAIN = ("q=130,kv=130,b=2,h=2,d=64,dtype=fp16,causal=br", "q=20,kv=70,h=4/2,d=64,dtype=fp16")


def ordinary() -> Iterator[str]:
    sizes = shapes((1, 1), (1, 40), (24, 24), (40, 100), (150, 150))
    yield from cross(sizes, EITHER, formats=MAIN + OTHER)
    yield from cross([RAGGED, "q=20,kv=20,b=3", "q=1,kv=77,b=4"], EITHER, formats=MAIN + OTHER)
    many = "+".join(str(1 + 7 * n % 20) for n in range(35))
    yield from cross("q=300+129+256,kv=300+129+256", EITHER)
    yield from cross([f"q={many},kv={many}", "q=5,kv=5,b=9"], "causal=br")
    yield from cross(["q=128,kv=128,b=2", "q=256,kv=256,b=2,causal=br"])  # whole tiles, where no bound is checked


def empty_rows() -> Iterator[str]:
    tall = shapes((2, 1), (34, 1), (5, 3), (70, 5), (192, 64), (300, 40))
    yield from cross(tall, "causal=br", ["", "values=offset"])
    yield from cross(shapes((600, 40)), "causal=br")
    yield from cross(shapes((34, 2), (200, 70)), "causal=br", formats=OTHER)
    yield from cross(shapes((12, 4), (200, 20)), ["window=2:2", "window=2:2,align=tl", "causal=tl,window=2:"])
    for key in ("mask", "bias"):
        yield from cross(shapes((9, 9), (140, 140)), [f"{key}=rows", f"{key}=left-pad,causal=br"], "values=offset")
        yield from cross(shapes((1, 20), (20, 70)), f"{key}=everything")
        yield from cross("q=70,kv=33", f"{key}=rows")
    options = ["b=2", "h=4/2", "sinks=1", "softcap=2", "alibi=1", "page=16", "window=3:", "scale=0.25"]
    yield from cross("q=70,kv=5,causal=br", options)
    yield from cross("q=40+3+9,kv=7+3+2,causal=br", ["", "page=1"])


def zero_lengths() -> Iterator[str]:
    yield from cross(shapes((1, 0), (5, 0), (130, 0), (0, 5), (0, 0)), EITHER)
    yield from cross("q=5,kv=0", ["b=2", "h=4/2", "sinks=1", "window=2:", "mask=random", "bias=dense"])
    no_keys = each("q=3+5+70,kv", "0+5+90", "4+0+90", "4+5+0", "0+0+0") + each("q=1+1+1,kv", "0+5+9", "4+0+9", "4+9+0")
    no_queries = [f"q={q},kv=4+5+90" for q in ("0+5+3", "3+0+70", "3+5+0", "0+0+0", "1+0+1")]
    yield from cross(no_keys + no_queries, EITHER)
    yield from cross(["q=0+1+0+1,kv=0+3+0+5", "q=1+1+1,kv=4+0+9", "q=0+5+3,kv=4+0+9"], "h=4/2", EITHER)
    yield from cross(["q=0+70+40+0,kv=0+70+40+0", "q=3,kv=0"], formats=(*OTHER, "d=256,dtype=bf16"))


def windows() -> Iterator[str]:
    sides = (0, 1, 2, 15, 16, 31, 32, 63, 64, 65, 127, 128)
    yield from cross("q=150,kv=150,causal=br", [f"window={n}:" for n in (*sides, 148, 150)])
    yield from cross("q=150,kv=150", [f"window=:{n}" for n in (0, 1, 2, 16, 63, 64, 65, 128, 150)])
    yield from cross("q=8,kv=8", each("window", "2:0", "2:", ":2", "0:0", "1:1", "1:3", "7:7", "8:8"))
    yield from cross("q=150,kv=150", each("window", "20:0", "64:", "17:40", "64:64", "0:70"))
    yield from cross(shapes((5, 40), (70, 200), (40, 30)), CAUSAL, each("window", "0:", "3:", "17:"))
    yield from cross(shapes((5, 40), (70, 200), (64, 8)), each("window", "2:", ":20", "3:9", "9:0"), ALIGNED)
    yield from cross(shapes((1, 100), (1, 300), (2, 1100)), "causal=br", each("window", "0:", "16:", "63:", "256:"))
    yield from cross(shapes((40, 300), (300, 300)), "causal=br", each("window", "129:", "255:"))
    yield from cross(["q=300,kv=300,window=129:130", "q=3,kv=1100,causal=br,window=512:"])
    yield from cross("q=40,kv=40,causal=br,window=9:5")
    # A lone query whose window just reaches the first key, and just fails to.
    yield from cross(["q=1,kv=18", "q=1+1+1+1,kv=16+17+18+35"], "causal=br,window=16:", formats=MAIN[0])


def chunks() -> Iterator[str]:
    sizes = each("chunk", 1, 7, 64, 100, 128)
    yield from cross(["q=150,kv=150,causal=br", "q=70,kv=270,causal=br", "q=140,kv=140"], sizes)
    # A lone query on the last key of a chunk, and on the first two of the next.
    yield from cross(shapes((1, 128), (1, 129), (1, 130), (4, 130)), "causal=br,chunk=64")
    yield from cross(shapes((20, 45), (45, 20)), ["causal=br", "causal=tl", *ALIGNED], "chunk=16")
    yield from cross(["q=20,kv=20,chunk=20", "q=20,kv=20,chunk=64", "q=5,kv=0,chunk=4", f"{RAGGED},chunk=32"], EITHER)
    options = [
        FEATURES[name] for name in ("window", "scale", "softcap", "alibi", "sinks", "mask", "bias", "gqa", "page")
    ]
    yield from cross("q=67,kv=128,causal=br,chunk=48", [*options, "b=2", "splits=3"])
    yield from cross("q=1,kv=2113,causal=br,chunk=1024")
    yield from cross(["q=1,kv=65", "q=1+1+1,kv=64+65+66"], "causal=br,chunk=64", formats=MAIN[0])
    yield from cross("q=150,kv=150,causal=br,chunk=64", formats=OTHER)


def alignment() -> Iterator[str]:
    wide = shapes((1, 2), (1, 129), (2, 3), (4, 6), (3, 130), (16, 33), (64, 128), (63, 129), (100, 260))
    yield from cross(wide + shapes((6, 4), (130, 70)), CAUSAL)
    yield from cross([RAGGED, "q=4,kv=9,b=2", "q=4+4+4,kv=4+70+9", "q=1+1+1,kv=1+70+9"], CAUSAL)
    yield from cross("q=4,kv=9", "causal=tl", formats=OTHER)
    yield from cross("q=8,kv=3,h=4,causal=tl", formats=MAIN + OTHER)


def extreme_logits() -> Iterator[str]:
    levels = each("logits", -100, -10000, -60000, -100000, 100, 10000, 100000)
    yield from cross(["q=20,kv=70", "q=70,kv=70,causal=br", "q=1,kv=300"], levels, "values=offset")
    yield from cross(["q=20,kv=70", "q=3,kv=1"], each("logits", -100, 30, 100, -60000, 133120))
    options = ["causal=br", "causal=br,window=9:", "mask=random", "bias=rows", "softcap=50", "alibi=1", "sinks=1"]
    yield from cross("q=70,kv=33", [*options, "h=4/2", "page=16"], each("logits", -100000, 10000), "values=offset")
    yield from cross("q=70,kv=70", ["causal=br", "mask=right-pad", "bias=right-pad"], "values=spike-last")
    yield from cross("q=70,kv=70", ["causal=br,window=9:", "mask=left-pad", "bias=left-pad"], "values=spike-first")
    yield from cross(["q=20,kv=300", "q=150,kv=150,causal=br"], each("values", "rising", "peaked", "spike-first"))
    yield from cross("q=20,kv=70,bias=low", ["", "values=offset"])


def low_logits() -> Iterator[str]:
    """A key or query that pads a tile scores 0, and then has a weight past float32's range.

    This is behind pytorch/pytorch#196678 and NVIDIA/cudnn-frontend#1072.
    """
    sizes = shapes((64, 64), (192, 192), (70, 200))
    yield from cross(sizes, ["mask=random", "bias=dense"], "logits=-120", formats=MAIN[:2])
    yield from cross(shapes((1, 128), (64, 64)), "logits=-120", formats=MAIN[:2])


def tile_edges() -> Iterator[str]:
    lengths = [n for tile in TILES for n in (tile - 1, tile, tile + 1, tile * 3 // 2)]
    yield from cross(shapes(*((5, n) for n in lengths), *((n, 7) for n in lengths if n != 768)))
    yield from cross(shapes(*((n, n) for n in lengths if n < 300)), "causal=br")
    yield from cross(shapes((513, 513)), "causal=br")
    yield from cross(shapes(*((1, n) for n in (15, 17, 64, 65, 127, 257, 513))))
    yield from cross(shapes((17, 17), (65, 65), (129, 129), (200, 200)), ["", "mask=random", "bias=dense"])


def split_kv() -> Iterator[str]:
    options = ["", "causal=br", "h=4/2", "causal=br,window=700:", "sinks=1", "values=rising"]
    yield from cross(shapes((1, 2049), (3, 1027)), [*options, "logits=-100000,values=offset"])
    yield from cross(["q=3,kv=1027,mask=rows", "q=4,kv=1100,causal=br,h=4/2"])
    yield from cross(["q=2,kv=4099", "q=1+1+1,kv=3+1500+260", "q=1,kv=1027,softcap=2", "q=3,kv=1027,mask=left-pad"])
    # With enough queries for the RMS rule, which is what shows a 16-bit accumulator.
    yield from cross(shapes((17, 4099)), formats=MAIN[:2])
    forced = ["q=1,kv=700", "q=1,kv=700,h=4/2", "q=3,kv=700,causal=br,window=90:", "q=9,kv=3,causal=br"]
    yield from cross([*forced, "q=1+1,kv=0+700"], each("splits", 2, 16), formats=MAIN[:2])


def merge() -> Iterator[str]:
    splits = ["kv=70,parts=30+40", "kv=9,parts=0+9", "kv=9,parts=9+0", "kv=0,parts=0+0", "kv=90,parts=1+0+16+64+0+9"]
    yield from cross(["q=1", "q=20"], splits)
    yield from cross("q=20,kv=70,parts=35+35", ["causal=br", "h=4/2", "b=2", "sinks=1", "softcap=2", "values=rising"])
    masked = [f"{key}={kind}" for key in ("mask", "bias") for kind in ("left-pad", "rows")]
    yield from cross("q=20,kv=70,parts=35+35", masked)
    yield from cross("q=20,kv=70,logits=-60000,values=offset", each("parts", "35+35", "0+70"))
    yield from cross("q=3,kv=64,parts=" + "+".join(["4"] * 16))


def paging() -> Iterator[str]:
    batches = ["q=1+1+1,kv=1+33+300", "q=5+20+3,kv=5+47+257,causal=br", "q=16,kv=256", "q=7,kv=19"]
    yield from cross(batches, each("page", 1, 16, 256))
    yield from cross("q=3+3+3,kv=31+129+128", each("page", 2, 8, 32, 64, 128))
    yield from cross("q=70+1,kv=700+1100,causal=br", each("page", 1, 256))
    yield from cross("q=2+2,kv=90+300,causal=br,window=20:", each("page", 16, 256))
    batches = ["q=1+1+1+1,kv=32+64+96+48", "q=9+70+5,kv=9+75+20,causal=br", "q=20,kv=37,b=3"]
    yield from cross(batches, each("poison", "nan", "inf", "huge"))
    yield from cross("q=3+3,kv=21+300", each("poison", "nan", "inf", "huge"), each("page", 16, 256))


def latent() -> Iterator[str]:
    """Multi-head latent attention, where V is the first 512 columns of K."""
    cases = ["q=1,kv=1", "q=1,kv=65", "q=1,kv=600", "q=1+1+1,kv=4+0+33", "q=3,kv=20", "q=3,kv=20,scale=0.25"]
    cases += ["q=2+3,kv=33+3,causal=br", "q=4,kv=1,causal=br", "q=0+2,kv=3+3", "q=1,kv=20,parts=0+20"]
    cases += [f"q=1+1,kv=19+70,{option}" for option in ("page=1", "page=64", "poison=nan")]
    cases += [f"q=1,kv=70,logits={level},values=offset" for level in (-100, -100000, 10000)]
    yield from cross(cases, "h=16/1,dv=512,latent=1", formats="d=576,dtype=bf16")


def gqa() -> Iterator[str]:
    heads = each("h", "4/2", "6/2", "16/2", "4/1")
    yield from cross(["q=20,kv=37", "q=1,kv=70,b=2", "q=37,kv=37,causal=br"], heads)
    yield from cross([RAGGED, "q=150,kv=150", "q=1+1+1,kv=3+70+9", "q=3,kv=70"], "h=4/2", EITHER)
    yield from cross("q=140,kv=140,b=2,causal=br", heads[1:])
    yield from cross("q=20,kv=20,h=4/2", formats=(*OTHER, "d=256,dtype=bf16"))


def modifiers() -> Iterator[str]:
    """Softcap, ALiBi, sinks and bias, strong enough that dropping one shows."""
    options = ["softcap=2", "softcap=50,values=spike-last", "alibi=1", "sinks=1", "bias=dense", "bias=keys"]
    yield from cross(["q=20,kv=20", "q=1,kv=70"], options)
    yield from cross(["q=150,kv=150,causal=br", "q=5,kv=300"], ["softcap=50,values=spike-last", "bias=keys"])
    yield from cross("q=20,kv=70", ["softcap=50,values=rising", "softcap=2,values=peaked", "alibi=1,align=tl"])
    masks = ["mask=left-pad", "mask=rows", "bias=blocks", "window=3:3"]
    yield from cross("q=70,kv=70", ["softcap=2", "alibi=1", "sinks=1"], masks)


def layouts() -> Iterator[str]:
    def views(view: str, slots: Iterable[int]) -> str:
        return "views=" + "+".join(view if slot in slots else "plain" for slot in range(4))

    ordinary = ("permuted", "packed", "strided", "padded", "offset")
    odd = ("broadcast", "inner", "unaligned")
    yield from cross("q=20,kv=37,b=2", [views(view, [slot]) for view in ordinary[:4] + odd for slot in range(4)])
    yield from cross(["q=37,kv=37,causal=br", "q=1,kv=37"], [views(view, range(4)) for view in ordinary])
    # A cache whose K and V are laid out differently.
    yield from cross("q=1,kv=37,b=2", [views("permuted", [1]), views("padded", [2])])
    in_one_buffer = [views("halves", [1, 2]), views("halves-permuted", [1, 2])]
    yield from cross(["q=1,kv=70,b=2,h=4/2", "q=37,kv=37,causal=br"], in_one_buffer)
    yield from cross("q=1,kv=70,b=2,h=4/2", in_one_buffer[1], ["fp8=kv", "append=1"], formats=MAIN[0])


def odd_parameters() -> Iterator[str]:
    formats = ["d=1,dtype=fp16", "d=72,dtype=fp16", "d=96,dtype=bf16", "d=256,dtype=bf16", "d=192,dv=128,dtype=bf16"]
    formats += [f"{dims},dtype=fp32" for dims in ("d=1", "d=8", "d=16", "d=72", "d=96", "d=256", "d=16,dv=48")]
    yield from cross(["q=20,kv=70", "q=70,kv=70,causal=br", "q=1,kv=70"], formats=formats)
    scales = each("scale", 0, -0.25, 0.25)
    yield from cross(["q=20,kv=70", "q=70,kv=70,causal=br", "q=20,kv=70,mask=random", "q=20,kv=70,bias=rows"], scales)


def backward() -> Iterator[str]:
    """Every case runs backward. These add the shapes and masks where only the gradients go wrong."""
    yield from cross(shapes((3, 1), (130, 1), (1100, 33), (260, 260)), ["", "causal=tl"])
    kinds = ("random", "heads", "left-pad", "right-pad", "blocks", "single")
    yield from cross("q=70,kv=140,b=2", [f"{key}={kind}" for key in ("mask", "bias") for kind in kinds])
    yield from cross(shapes((20, 300)), ["causal=tl", "causal=br,window=5:"])


# How a case turns on each feature. A shape is filled in for ragged, batch and decode.
FEATURES = {
    "causal": "causal={align}",
    "window": "window=9:",
    "scale": "scale=0.25",
    "softcap": "softcap=2",
    "alibi": "alibi=1",
    "sinks": "sinks=1",
    "mask": "mask=random",
    "bias": "bias=dense",
    "gqa": "h=4/2",
    "batch": "",
    "ragged": "",
    "decode": "",
    "page": "page=16",
    "views": "views=permuted+packed+packed+strided",
    "dv": "dv=16",
    "splits": "splits=3",
}


def pairs() -> Iterator[str]:
    """Every two features meet with no third, so that a kernel which has just those two can run the case."""
    for pair in combinations(FEATURES, 2):
        positional = {"causal", "window", "alibi"}.intersection(pair)
        # Past a tile on both axes, with unseen keys or empty rows; a square case serves both alignments.
        sizes = [(67, 128, "br"), (133, 65, "tl"), (133, 133, "br")] if positional else [(67, 133, "br")]
        for q, kv, align in sizes[:1] if {"decode", "splits", "dv"}.intersection(pair) else sizes:
            queries = ("1", "1+1+1") if "decode" in pair else (q, f"{q}+3+20")
            shape = f"q={queries[1]},kv={kv}+3+29" if "ragged" in pair else f"q={queries[0]},kv={kv}"
            batch = "b=2" if "batch" in pair and "ragged" not in pair else ""
            options = [FEATURES[name].format(align=align) for name in pair]
            yield from cross(shape, batch, *options, f"align={align}")


def paths() -> Iterator[str]:
    """Kernels choose a code path by shape, and each path handles the options anew."""
    sizes = ["q=1,kv=2113,b=2,causal=br", "q=130,kv=576,b=2,causal=br", "q=257,kv=257,causal=br", "q=193,kv=320"]
    options = [FEATURES[name] for name in ("scale", "softcap", "alibi", "sinks", "mask", "bias", "gqa")]
    yield from cross(sizes, [*options, "window=100:"])
    yield from cross("q=130,kv=200,b=2", ["", "causal=tl,window=100:", "causal=tl,h=4/2", "causal=tl,mask=random"])
    # Options as models combine them.
    local = ["h=4/2", "softcap=2", "h=4/2,softcap=2,scale=0.25", "h=4/2,sinks=1"]
    yield from cross(["q=1,kv=1100,b=2", "q=140,kv=140"], "causal=br,window=100:", local)
    yield from cross("q=140,kv=140,b=3,causal=br", ["h=4/2,softcap=2,alibi=1,window=100:", "mask=heads,bias=dense"])


def mask_ranks() -> Iterator[str]:
    """With as many sequences as heads, [H, Sq, Sk] read as [B, Sq, Sk] still has the right shape."""
    yield from cross("q=20,kv=37,b=2", ["bias=per-head,rank=3", "bias=common,rank=2", "bias=common,rank=3"])
    yield from cross("q=40,kv=70", ["b=2,mask=blocks,rank=2", "b=2,mask=blocks,rank=3", "mask=heads,rank=3"])
    yield from cross(["q=1,kv=37,h=4/2,mask=heads,rank=3", "q=3,kv=37,b=3,h=3,bias=per-head,rank=3"], formats=MAIN[1])


def flat_values() -> Iterator[str]:
    yield from cross(["q=70,kv=70,causal=br", "q=1,kv=512,h=4/2", "q=128,kv=512,b=2"], "values=flat")
    yield from cross("q=4,kv=300,causal=br,values=flat", each("fp8", "kv", "qkv"), formats=MAIN[0])
