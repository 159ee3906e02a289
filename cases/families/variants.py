"""The gallery of `mask_mod`s and `score_mod`s, for the kernels that take such functions."""

from collections.abc import Iterator

from attn_conformance.cases.families.pieces import MAIN, RAGGED, cross, each
from attn_conformance.cases.gallery import MASK_MODS, SCORE_MODS

_EACH = [*each("mask_mod", *MASK_MODS), *each("score_mod", *SCORE_MODS)]
# A kernel is compiled for each function, so nearly all these cases have one format and the same heads.
_FORMAT = "h=4/2,d=64,dtype=fp16"

SMOKE = [*cross("q=150,kv=150,b=2", _EACH, formats=_FORMAT)]


def mods() -> Iterator[str]:
    yield from SMOKE
    shapes = ["q=256,kv=256,b=3", "q=130,kv=333,b=2", "q=300,kv=140,b=2", "q=700,kv=700,b=2", "q=1,kv=300,b=3", RAGGED]
    yield from cross(shapes, _EACH, formats=_FORMAT)
    edges = ["logits=100", "values=offset", "poison=nan", "reuse=dirty"]
    yield from cross("q=150,kv=150,b=2", ["mask_mod=documents", "score_mod=relative"], edges, formats=_FORMAT)
    yield from cross("q=150,kv=0,b=2", ["mask_mod=head", "score_mod=head"], formats=_FORMAT)
    both = ["mask_mod=documents,score_mod=relative", "mask_mod=batch,score_mod=capped"]
    yield from cross("q=150,kv=150,b=2,h=4/2", both, formats=MAIN)
    options = ["causal=br", "window=40:9", "softcap=2", "alibi=1", "sinks=1", "bias=dense,learned=bias"]
    yield from cross("q=150,kv=200,b=2,mask_mod=head,score_mod=batch", options, formats=_FORMAT)
