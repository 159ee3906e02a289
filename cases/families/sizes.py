"""The sizes that models run. A case stretches one or two axes and keeps the rest small, so that it stays cheap."""

from collections.abc import Iterator

from attn_conformance.cases.families.pieces import LATENT, MAIN, OTHER, cross, each

# Decode has no mask and prefill is square, so that kernels of either alignment run them.
DECODE = "q=1,kv=70,b=2"
DRAFT = "q=3,kv=70,b=2,causal=br"
CHUNKED_PREFILL = "q=19,kv=70,causal=br"
PREFILL = "q=37,kv=37,causal=br"
PHASES = (DECODE, DRAFT, CHUNKED_PREFILL, PREFILL)
# What most models are served in. It meets every phase, and the other formats meet decode and prefill.
SERVED = MAIN[0]


def head_groups() -> Iterator[str]:
    """Kernels pack a group's heads into the rows of a tile, which an odd group does not divide."""
    heads = each("h", "4/2", "6/2", "8/2", "10/2", "12/2", "14/2", "16/2", "24/2", "32/2", "71/1")
    options = ["q=1+1,kv=70+33,page=16", "q=5+1,kv=70+33,causal=br,window=20:,page=16", f"{PREFILL},window=9:"]
    yield from cross([*PHASES, *options], heads, formats=SERVED)
    yield from cross([DECODE, PREFILL], heads[3:], formats=MAIN[1:])
    yield from cross([DECODE, PREFILL], each("h", "14/2", "71/1"), formats=OTHER[:2])
    yield from cross(["q=1,kv=1100,h=28/4", "q=1,kv=1100,h=14/2,splits=3", "q=140,kv=140,h=7/1"], formats=SERVED)
    # The groups of StarCoder2, RecurrentGemma, Falcon-180B and two sizes of StarCoder.
    rare = each("h", "18/2", "10/1", "58/2", "32/1", "48/1")
    yield from cross([DECODE, "q=3,kv=20,causal=br,window=9:,page=16", "q=9,kv=9,causal=br"], rare, formats=SERVED)
    yield from cross("q=3,kv=70,h=14/2", ["sinks=1", "alibi=1", "mask=heads"], formats=SERVED)


def many_heads() -> Iterator[str]:
    decode = "q=1,kv=20"
    prefill = "q=9,kv=9,causal=br"
    phases = [decode, "q=3,kv=20,causal=br", "q=17,kv=33,causal=br,window=9:,page=16", prefill]
    yield from cross(phases, each("h", "96/8", "128/8", 130), formats=SERVED)
    yield from cross([decode, prefill], each("h", "128/8", 130), formats=MAIN[1:])
    yield from cross("q=3,kv=9,h=72", ["alibi=1", "sinks=1", "mask=heads", "parts=4+5"], formats=SERVED)
    latent = ["q=1,kv=70", "q=2,kv=33,causal=br", "q=1+1,kv=19+70,page=64"]
    yield from cross(latent, each("h", "32/1", "64/1", "128/1"), formats=f"{LATENT},dtype=bf16")
    yield from cross(["q=1,kv=70,h=128/1", "q=9,kv=20,h=16/1,causal=br"], formats=f"{LATENT},dtype=fp16")
    latent = ["q=9,kv=9,h=128/1", "q=19+1,kv=70+33,h=32/1,page=64", "q=1,kv=5+19,b=260,h=16/1"]
    yield from cross(latent, "causal=br", formats=f"{LATENT},dtype=bf16")
    # MLA's prefill, where each head has keys of its own.
    yield from cross([prefill, "q=9,kv=20,causal=br"], "h=128", formats="d=192,dv=128,dtype=bf16")
    yield from cross("q=3,kv=3,h=130,causal=br", formats=OTHER)


def head_dims() -> Iterator[str]:
    """Both 16-bit dtypes at each head dim of public models."""
    decode = "q=1,kv=140"
    prefill = "q=70,kv=70,causal=br"
    window = "causal=br,window=20:"
    for dtype in ("bf16", "fp16"):
        for dims in (*each("d", 32, 64, 72, 80, 88, 96, 128, 256), "d=192,dv=128"):
            # FlashInfer compiles a module for each of window and softcap, on and off. So softcap comes with a window,
            # and at 192, where no model has a window alone, that window looks ahead, which FlashInfer does not take.
            local = "q=70,kv=70,window=20:3" if "dv" in dims else f"{prefill},window=20:"
            cases = [decode, prefill, local, f"{prefill},window=20:,softcap=2", f"{prefill},sinks=1"]
            cases += [f"q=3,kv=140,{window},softcap=2", "q=20,kv=140,causal=br,page=16", f"{decode},sinks=1"]
            yield from cross(cases, formats=f"{dims},dtype={dtype}")
        # Rarer ones come with an alignment or a window that FlashInfer does not take, but for three in bf16.
        cases = ["q=20,kv=70,causal=tl", *(f"q=20,kv=70,window=20:3{more}" for more in ("", ",softcap=2", ",sinks=1"))]
        yield from cross(cases, formats=[f"d={d},dtype={dtype}" for d in (40, 104, 112, 120, 160, 192)])
    yield from cross([decode, prefill], formats=[f"d={d},dtype=bf16" for d in (112, 160, 192)])
    # As Gemma 2 and gpt-oss have them.
    yield from cross([decode, prefill], "h=4/2,softcap=50,values=rising", formats="d=256,dtype=bf16")
    yield from cross(["q=1,kv=300", "q=140,kv=140"], "h=8/1,causal=br,window=127:,sinks=1", formats=OTHER[0])


def large_batches() -> Iterator[str]:
    yield from cross(["q=1,kv=9,b=300,h=1", "q=3,kv=3,b=260,h=1,causal=br"])
    yield from cross("q=1,kv=3,b=1100,h=1", formats=MAIN[:2])
    yield from cross("q=2,kv=2,b=260,h=1,causal=br", formats=OTHER)
    cases = ["q=1,kv=3+17+0+8,b=1200,h=2/1", "q=4,kv=9,b=256,h=5/1,causal=br", "q=9+1+4,kv=20+5+4,b=300,h=1,causal=br"]
    cases += ["q=1,kv=20+5,b=300,h=1,causal=br,window=7:", "q=1,kv=17+3,b=520,h=1,page=16,poison=nan"]
    cases += ["q=3,kv=20,b=300,h=1,causal=br,window=7:", "q=2,kv=2,b=1100,h=1,causal=br"]
    cases += ["q=2+1+1+9,kv=5+3+1+18,b=1100,h=1,causal=br,window=3:,page=16"]
    # More pages than 16 bits can number.
    yield from cross([*cases, "q=1,kv=255+257,b=260,h=1,page=1"], formats=SERVED)


def serving_steps() -> Iterator[str]:
    """One call that mixes many decodes with drafts and long prefills, in either order."""
    steps = ["q=1x40+300,kv=33x40+300", "q=260+1x70+4x5,kv=520+20x70+70x5"]
    yield from cross(steps, "h=2/1,causal=br")
    yield from cross(steps, "h=2/1,causal=br", ["page=16", "window=100:"], formats=SERVED)
    yield from cross("q=1x20+1100+3x4,kv=70x20+1100+33x4,h=1,causal=br,window=300:,page=16", formats=SERVED)
    yield from cross("q=1x130+140+1x130,kv=9x130+140+5x130,h=7/1,causal=br", formats=SERVED)


def long_keys() -> Iterator[str]:
    """With `segments`, a split that has the wrong weight shows, however many keys there are."""
    values = ["", "values=segments"]
    yield from cross("q=1,kv=8200,h=1", values)
    options = ["q=1,h=7/1", "q=4,h=1,causal=br", "q=1,h=1,page=16", "q=1,h=1,splits=7", "q=1,h=2/1,splits=64"]
    yield from cross("kv=8200,values=segments", options, formats=SERVED)
    cases = ["q=1,kv=16400,causal=br,window=4095:", "q=40,kv=8200,causal=br,page=256", "q=1+1+1,kv=3+9000+70"]
    yield from cross([*cases, "q=1,kv=33000,values=segments"], "h=1", formats=SERVED)
    # The narrowest head dim is what lets a CPU go all the way.
    yield from cross("q=1,kv=131072,h=1", values, formats="d=32,dtype=bf16")
    yield from cross("q=1,kv=131072,h=1,values=segments", formats=("d=32,dtype=fp16", MAIN[2]))
    cases = ["q=4,causal=br,values=segments", "q=1,page=16,values=segments", "q=19,causal=br,window=300:"]
    yield from cross("kv=66000,h=1", cases, formats="d=32,dtype=bf16")
    yield from cross("q=1,kv=8200,h=1", ["sinks=1", "softcap=2", "alibi=1", "mask=left-pad"], formats=MAIN[1])
    yield from cross("q=1,kv=70001,h=1,values=segments", formats=MAIN[1])
    yield from cross("q=1,kv=8200,h=1,values=segments", formats=OTHER)


def draft_windows() -> Iterator[str]:
    """Draft tokens past a model's window, with enough heads that a kernel does not split the keys."""
    for left, heads, d in ((2046, "32", 96), (4095, "32/8", 128), (1023, "32/16", 128), (127, "64/8", 64)):
        sizes = [f"q=4,kv={left + past},h={heads},causal=br,window={left}:" for past in (130, 257)]
        yield from cross(sizes, formats=f"d={d},dtype=bf16")


def long_queries() -> Iterator[str]:
    yield from cross(["q=2100,kv=2100,h=1,causal=br", "q=4200,kv=20,h=1"])
    cases = ["q=2100,kv=2100,causal=br,window=300:", "q=1100,kv=1400,causal=br,page=256"]
    yield from cross(cases, "h=1", formats=SERVED)
    yield from cross("q=4200,kv=20,h=1", formats=OTHER)
    yield from cross("q=4200,kv=70,h=1", ["causal=br", "causal=tl"], formats=MAIN[1])


def waves() -> Iterator[str]:
    """More tiles than a GPU has room for at once, so that each program of a persistent kernel takes several."""
    yield from cross(["q=5,kv=5,b=20,h=32,causal=br", "q=1,kv=5,b=40,h=16"])
    yield from cross("q=5,kv=5,b=20,h=32,causal=br", formats=OTHER[:2])
    cases = ["q=1+9+3,kv=9+9+0,b=36,h=16", "q=3,kv=9,b=40,h=16,window=3:", "q=9+1,kv=18+3,b=36,h=16/4,page=16"]
    yield from cross(cases, "causal=br", formats=SERVED)


def full_size() -> Iterator[str]:
    """Several axes at once, as deployments have them."""
    values = ["", "values=segments"]
    yield from cross("q=1,kv=131072,h=4/1", values, formats=(*MAIN[:2], *OTHER[:2]))
    yield from cross("q=1,kv=131072,h=1", values, formats=MAIN[2])
    long = ["q=1,kv=131071,h=7/1,page=16", "q=4,kv=65537,h=8/2,causal=br", "q=1,kv=32768,h=32/8"]
    long += [f"q=1,kv=131072,h=4/1,splits={count}" for count in (2, 37, 128)]
    long += ["q=1+1+1+1,kv=100000+3+0+9000,h=5/1", "q=300,kv=40000,h=4/1,causal=br,page=256"]
    yield from cross(long, "values=segments", formats=SERVED)
    cases = ["q=1,kv=131072,h=4/1,causal=br,window=4095:", "q=1,kv=70001,h=2/1,page=1"]
    cases += ["q=1,kv=585,b=256,h=7/1", "q=1,kv=17+300+64,b=1200,h=4/1,page=16", "q=1,kv=33,b=4100,h=2/1"]
    cases += ["q=4,kv=300,b=256,h=10/2,causal=br", "q=1,kv=700+130,b=128,h=8/2,causal=br,window=255:"]
    cases += [f"q=1x250+700+1100,kv=300x250+4000+1100,h=8/2,causal=br{page}" for page in ("", ",page=16")]
    cases += ["q=8200,kv=8200,h=1,causal=br", "q=4200,kv=4200,h=4/1,causal=br,window=1023:"]
    cases += ["q=512,kv=2100,b=2,h=28/4,causal=br,page=16", "q=300+129+520,kv=300+129+520,b=12,h=16/4,causal=br"]
    yield from cross(cases, formats=SERVED)
    # About 600 tiles of 128 queries, each with several tiles of keys.
    yield from cross("q=520,kv=520,b=4,h=32", ["", "causal=br"], formats=(*MAIN, *OTHER[:2]))
    yield from cross("q=520,kv=520,b=4,h=32,causal=br", formats=("d=256,dtype=bf16", "d=192,dv=128,dtype=bf16"))
    yield from cross("q=6144,kv=6144,h=2/1,causal=br,page=256", formats="d=256,dtype=bf16")
    # A mask of more than 2^32 elements, in the pattern that is quickest to make.
    yield from cross("q=66000,kv=66000,h=1,mask=blocks", formats=MAIN[1])
    latent = ["q=1,kv=32768,h=16/1,values=segments", "q=1,kv=300+70,b=140,h=128/1,page=64"]
    yield from cross([*latent, "q=2,kv=4100,b=3,h=64/1,causal=br"], formats=f"{LATENT},dtype=bf16")


def races() -> Iterator[str]:
    """Calls that are repeated, follow a larger one, or are replayed, with enough programs at work for them to race."""
    cases = ["q=1,kv=9000,b=3,h=8/2", "q=1100,kv=1100,b=2,h=8,causal=br", "q=1+300+4,kv=5000+900+70,h=8/2,causal=br"]
    yield from cross(cases, each("reuse", "repeat", "dirty", "graph"), formats=MAIN[:2])
    yield from cross("q=1100,kv=1100,b=2,h=8/2", "reuse=repeat")
    yield from cross("q=1,kv=9000,b=3,h=8", "reuse=repeat")
