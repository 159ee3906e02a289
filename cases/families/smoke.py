"""The cases of `smoke`."""

from attn_conformance.cases.families import formats, serving, training, variants
from attn_conformance.cases.families.edges import REPORTS
from attn_conformance.cases.families.pieces import CAUSAL, MAIN, OTHER, RAGGED, cross

# Each kind of edge. Each case is in `standard` too.
SMOKE = [
    *REPORTS.values(),
    *cross(["q=24,kv=24", "q=40,kv=100,causal=br", "q=1,kv=40", "q=20,kv=20,b=3,causal=br", f"{RAGGED},causal=br"]),
    *cross(["q=5,kv=3,causal=br,values=offset", "q=70,kv=5,causal=br", "q=12,kv=4,causal=tl,window=2:"]),
    *cross("q=9,kv=9,values=offset", ["mask=rows", "bias=rows"]),
    *cross(["q=5,kv=0", "q=3+5+70,kv=4+0+90", "q=1+1+1,kv=4+0+9", "q=0+5+3,kv=4+5+90,causal=br"]),
    *cross(["q=8,kv=8,window=2:0", "q=8,kv=8,window=1:3", "q=64,kv=8,window=:20", "q=150,kv=150,causal=br,window=16:"]),
    *cross("q=4,kv=6", CAUSAL),
    *cross("q=8,kv=3,h=4,causal=tl"),
    *cross(["q=20,kv=70,logits=-100000,values=offset", "q=20,kv=70,logits=100", "q=5,kv=129", "q=65,kv=65,causal=br"]),
    *cross(["q=3,kv=1027", "q=20,kv=70,parts=30+40", "q=20,kv=9,parts=0+9", "q=20,kv=70,parts=35+35,bias=left-pad"]),
    *cross(["q=7,kv=19,page=16", "q=1+1+1,kv=1+33+300,page=256", "q=20,kv=37,b=3,poison=nan"]),
    *cross(["q=37,kv=37,causal=br,h=4/2", "q=20,kv=70,scale=0.25", "q=70,kv=70,causal=br,scale=0.25"]),
    *cross("q=20,kv=20", ["softcap=2", "alibi=1", "sinks=1", "bias=dense"]),
    *cross(["q=67,kv=128,causal=br,softcap=2", "q=37,kv=37,causal=br,views=permuted+permuted+permuted+permuted"]),
    *cross(["q=150,kv=150,causal=br,chunk=64", "q=20,kv=45,causal=br,chunk=16"]),
    *cross("q=1,kv=70,b=2,h=14/2"),
    *cross("q=20,kv=37,b=2,bias=per-head,rank=3", formats=MAIN[0]),
    *cross("q=128,kv=128,b=2"),
    *cross("q=0,kv=5", formats=MAIN[0]),
    # Decoding has code of its own, which handles each option anew.
    *cross("q=1,kv=70", ["softcap=2", "alibi=1", "sinks=1"], formats=MAIN[:2]),
    *cross("q=1,kv=37,views=permuted+permuted+permuted+permuted", formats=MAIN[:2]),
    *cross("q=150,kv=150,causal=br,window=63:", formats=MAIN[:2]),
    *cross(["q=1,kv=1", "q=0+70+40+0,kv=0+70+40+0"], formats=OTHER[0]),
    *cross("q=70,kv=70,causal=br", formats=("d=72,dtype=fp16", "d=96,dtype=bf16", "d=72,dtype=fp32")),
    *cross("q=1,kv=70", formats="d=96,dtype=bf16"),
    *cross(["q=70,kv=70,causal=br,values=spike-last", "q=1,kv=300,logits=10000,values=offset"], formats=MAIN[0]),
    *cross(["q=1,kv=100,causal=br,window=16:", "q=1,kv=700,splits=2", "q=1,kv=9,parts=0+9"], formats=MAIN[:2]),
    *cross(["q=1,kv=18", "q=1+1+1+1,kv=16+17+18+35"], "causal=br,window=16:", formats=MAIN[0]),
    *cross(["q=1,kv=65", "q=1+1+1,kv=64+65+66"], "causal=br,chunk=64", formats=MAIN[0]),
    *cross("q=20,kv=70,parts=35+35", ["causal=br", "sinks=1", "mask=rows"], formats=MAIN[0]),
    *serving.SMOKE,
    *training.SMOKE,
    *variants.SMOKE,
    *formats.SMOKE,
    "q=1,kv=65,h=16/1,d=576,dtype=bf16,dv=512,latent=1",
]
