"""A Hypothesis strategy for valid cases, aimed at the edges. It draws a shape, and each feature draws its own value."""

from contextlib import suppress

from hypothesis import strategies as st

from attn_conformance.cases import features, stretching
from attn_conformance.cases.capabilities import FEATURES, Capabilities
from attn_conformance.cases.case import Case
from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.user_input import InputError

_FIRST_PICKY = features.ALL.index(features.BY_KEYWORD["k_scale"])
_PICKY = {feature.key: feature for feature in features.ALL[_FIRST_PICKY:] if feature.key != "latent"}
EVERYTHING = Capabilities(frozenset(FEATURES))
_MAIN_HEAD_DIM = {"bf16": 128, "fp16": 64, "fp32": 32}
# The commoner ones are listed more often.
_HEAD_DIMS = (16, 32, 64, 128, 8, 72, 96, 256) * 4 + (192, 192, 80, 88, 40, 104, 112, 120, 160)
# What a stretched case may cost, in elements of its largest tensor. The first is 131,072 keys at head dim 32.
CPU_LIMIT = 2**22
GPU_LIMIT = 2**26


@st.composite
def cases(
    source: st.DrawFn, capabilities: Capabilities = EVERYTHING, few_variants: bool = False, limit: int = CPU_LIMIT
) -> Case:
    """Cases that `capabilities` can express. `few_variants` suits kernels that compile for each head dim and option.

    Some are stretched to the sizes that models run, as far as `limit` allows. With a limit of 0, none is.
    """

    def integer(least: int, most: int) -> int:
        return source(st.integers(least, most))

    draw = Draw(integer, capabilities.features, capabilities.conflicts, capabilities.page_sizes, few_variants)
    _draw_heads(draw, capabilities)
    _draw_lengths(draw)
    for feature in features.ALL:
        value = feature.draw(draw)
        draw.fields[feature.key] = feature.default if value is None else value
    case = _what_fits(draw, capabilities)
    if limit and (sizes := stretching.draw_sizes(draw)):
        large = stretching.stretched(case, sizes, limit)
        return case if capabilities.why_not(large) else large
    return case


def _what_fits(draw: Draw, capabilities: Capabilities) -> Case:
    """The later features have many rules on what they go with, so each is left out if it breaks one."""
    case = Case(**{name: value for name, value in draw.fields.items() if name not in _PICKY})
    for feature in (feature for key, feature in _PICKY.items() if draw.fields[key] != feature.default):
        with suppress(InputError):
            more = case.but(**{feature.key: draw.fields[feature.key]})
            case = case if capabilities.why_not(more) else more
    return case


def _draw_heads(draw: Draw, capabilities: Capabilities) -> None:
    few = draw.few_variants
    dtype = draw.pick(*capabilities.dtypes)
    dims = capabilities.head_dims or _HEAD_DIMS
    if capabilities.latent:
        d = max(dims)
        dv = min(dims)
        kv_heads = 1
        group = 16
    else:
        usual = _MAIN_HEAD_DIM[dtype] if _MAIN_HEAD_DIM[dtype] in dims else dims[0]
        d = usual if few else draw.pick(*dims)
        if d == 192 and draw.sometimes("dv", 60) and 128 in dims:
            dv = 128
        else:
            dv = draw.pick(*dims) if not few and draw.sometimes("dv", 8) else d
        kv_heads = 2 if few else draw.pick(1, 2, 3)
        group = (2 if few else draw.pick(2, 3, 8, 4, 5, 6, 7)) if draw.sometimes("gqa", 25) else 1
    draw.fields.update(dtype=dtype, d=d, dv=dv, heads=kv_heads * group, kv_heads=kv_heads, latent=capabilities.latent)


def _draw_lengths(draw: Draw) -> None:
    batch = draw.integer(2, 4) if draw.sometimes("batch", 30) else 1
    different = batch if batch > 1 and draw.sometimes("ragged", 70) else 1
    q = tuple(draw.length(300) if draw.allows("prefill") else 1 for _ in range(different))
    kv = tuple(draw.length(2100) for _ in q)
    draw.fields.update(q=q * (batch // different), kv=kv * (batch // different))
