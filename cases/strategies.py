"""A Hypothesis strategy for valid cases, aimed at the edges. It draws a shape, and each feature draws its own value."""

from hypothesis import strategies as st

from attn_conformance.cases import features
from attn_conformance.cases.capabilities import FEATURES, Capabilities
from attn_conformance.cases.case import Case
from attn_conformance.cases.drawing import Draw

EVERYTHING = Capabilities(frozenset(FEATURES))
_MAIN_HEAD_DIM = {"bf16": 128, "fp16": 64, "fp32": 32}


@st.composite
def cases(source: st.DrawFn, capabilities: Capabilities = EVERYTHING, few_variants: bool = False) -> Case:
    """Cases that `capabilities` can express. `few_variants` suits kernels that compile for each head dim and option."""

    def integer(least: int, most: int) -> int:
        return source(st.integers(least, most))

    draw = Draw(integer, capabilities.features, capabilities.conflicts, capabilities.page_sizes, few_variants)
    _draw_heads(draw, capabilities)
    _draw_lengths(draw)
    for feature in features.ALL:
        value = feature.draw(draw)
        draw.fields[feature.key] = feature.default if value is None else value
    return Case(**draw.fields)


def _draw_heads(draw: Draw, capabilities: Capabilities) -> None:
    few, dtype = draw.few_variants, draw.pick(*capabilities.dtypes)
    dims = capabilities.head_dims or (16, 32, 64, 128, 8, 72, 96, 256)
    if capabilities.latent:
        d, dv, kv_heads, group = max(dims), min(dims), 1, 16
    else:
        usual = _MAIN_HEAD_DIM[dtype] if _MAIN_HEAD_DIM[dtype] in dims else dims[0]
        d = usual if few else draw.pick(*dims)
        dv = draw.pick(*dims) if not few and draw.sometimes("dv", 8) else d
        kv_heads = 2 if few else draw.pick(1, 2, 3)
        group = (2 if few else draw.pick(2, 3, 8)) if draw.sometimes("gqa", 25) else 1
    draw.fields.update(dtype=dtype, d=d, dv=dv, heads=kv_heads * group, kv_heads=kv_heads, latent=capabilities.latent)


def _draw_lengths(draw: Draw) -> None:
    batch = draw.integer(2, 4) if draw.sometimes("batch", 30) else 1
    different = batch if batch > 1 and draw.sometimes("ragged", 70) else 1
    q = tuple(draw.length(300) if draw.allows("prefill") else 1 for _ in range(different))
    kv = tuple(draw.length(2100) for _ in q)
    draw.fields.update(q=q * (batch // different), kv=kv * (batch // different))
