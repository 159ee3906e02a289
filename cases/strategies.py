"""A Hypothesis strategy for valid cases, aimed at the edges. It draws a shape, and each feature draws its own value."""

from contextlib import suppress
from dataclasses import replace

from hypothesis import reject
from hypothesis import strategies as st

from attn_conformance.cases import aims, features, stretching
from attn_conformance.cases.capabilities import FEATURES, Capabilities
from attn_conformance.cases.case import Case
from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.fields import USUAL_HEAD_DIMS
from attn_conformance.cases.fitting import fit
from attn_conformance.cases.moves import Lost
from attn_conformance.cases.user_input import InputError

_FIRST_PICKY = features.ALL.index(features.BY_KEYWORD["k_scale"])
_PICKY = {feature.key: feature for feature in features.ALL[_FIRST_PICKY:] if feature.key != "latent"}
EVERYTHING = Capabilities(frozenset(FEATURES))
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
    draw.extensions = capabilities.extensions
    draw.kv_formats = capabilities.kv_formats
    _draw_heads(draw, capabilities)
    _draw_lengths(draw)
    for feature in features.ALL:
        value = feature.draw(draw)
        draw.fields[feature.key] = feature.default if value is None else value
    case = _fitted(_consistent(draw), capabilities)
    sizes = stretching.draw_sizes(draw) if limit else None
    if not sizes:
        return case
    large = stretching.stretched(case, sizes, limit)
    try:
        return fit(large, replace(aims.ANYTHING, cost=limit), capabilities)
    except Lost:
        return case


def _consistent(draw: Draw) -> Case:
    """The later features have many rules on what they go with, so each is left out if it breaks one."""
    case = Case(**{name: value for name, value in draw.fields.items() if name not in _PICKY})
    for key, feature in _PICKY.items():
        if draw.fields[key] != feature.default:
            with suppress(InputError):
                case = case.but(**{key: draw.fields[key]})
    return case


def _fitted(case: Case, capabilities: Capabilities) -> Case:
    """A draw minds only the kernel's features, and not its sizes. If its options cannot be fitted, they go."""
    plain = Case(case.q, case.kv, case.heads, case.kv_heads, case.d, case.dv, case.dtype, seed=case.seed)
    with suppress(Lost):
        return fit(case, aims.ANYTHING, capabilities)
    try:
        return fit(plain, aims.ANYTHING, capabilities)
    except Lost:
        reject()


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
        d, dv = _draw_head_dims(draw, dims, USUAL_HEAD_DIMS[dtype])
        kv_heads = 2 if few else draw.pick(1, 2, 3)
        group = 1
        if draw.sometimes("gqa", 25):
            group = 2 if few else draw.pick(2, 3, 8, 4, 5, 6, 7)
    draw.fields.update(dtype=dtype, d=d, dv=dv, heads=kv_heads * group, kv_heads=kv_heads, latent=capabilities.latent)


def _draw_head_dims(draw: Draw, dims: tuple[int, ...], usual: int) -> tuple[int, int]:
    one = usual if usual in dims else dims[0]
    d = one if draw.few_variants else draw.pick(*dims)
    if d == 192 and draw.sometimes("dv", 60) and 128 in dims:  # as in MLA's prefill
        return d, 128
    if not draw.few_variants and draw.sometimes("dv", 8):
        return d, draw.pick(*dims)
    return d, d


def _draw_lengths(draw: Draw) -> None:
    batch = draw.integer(2, 4) if draw.sometimes("batch", 30) else 1
    different = batch if batch > 1 and draw.sometimes("ragged", 70) else 1
    q = tuple(draw.length(300) if draw.allows("prefill") else 1 for _ in range(different))
    kv = tuple(draw.length(2100) for _ in q)
    draw.fields.update(q=q * (batch // different), kv=kv * (batch // different))
