"""A Hypothesis strategy for valid cases, aimed at the edges. Its simplest draws come first, so cases shrink well."""

from typing import Any

from hypothesis import strategies as st

from attn_conformance.cases.capabilities import FEATURES, Capabilities
from attn_conformance.cases.case import BIASES, ODD_VIEWS, ORDINARY_VIEWS, PATTERNS, POISONS, VALUES, Case
from attn_conformance.cases.families import TILES

EVERYTHING = Capabilities(frozenset(FEATURES))
_MAIN_HEAD_DIM = {"bf16": 128, "fp16": 64, "fp32": 32}
_EDGES = [tile + offset for tile in TILES[:5] for offset in (-1, 0, 1)]


def _length(draw: st.DrawFn, longest: int) -> int:
    # The number is drawn on one scale and then folded, so that the shrinker can lower it without changing branch.
    style, number = draw(st.integers(0, 15)), draw(st.integers(1, 300))
    if style < 5:
        return number
    if style < 11:
        return (number - 1) % 8 + 1
    if style < 14:
        return _EDGES[(number - 1) % len(_EDGES)]
    return number * longest // 300 if style == 14 else 0


@st.composite
def cases(draw: st.DrawFn, capabilities: Capabilities = EVERYTHING, few_variants: bool = False) -> Case:
    """Cases that `capabilities` can express. `few_variants` suits kernels that compile for each head dim and option."""
    chosen: set[str] = set()
    fields: dict[str, Any] = {}

    def allowed(feature: str) -> bool:
        clashes = any(feature in pair and {*pair} - {feature} <= chosen for pair in capabilities.conflicts)
        return feature in capabilities.features and not clashes

    def take(feature: str) -> bool:
        chosen.add(feature)
        return True

    def maybe(percent: int) -> bool:
        return draw(st.integers(0, 99)) >= 100 - percent

    def on(feature: str, percent: int) -> bool:
        return maybe(percent) and allowed(feature) and take(feature)

    def pick(*values: Any) -> Any:
        return draw(st.sampled_from(values))

    dtype = pick(*capabilities.dtypes)
    dims = capabilities.head_dims or (16, 32, 64, 128, 8, 72, 96, 256)
    usual = _MAIN_HEAD_DIM[dtype] if _MAIN_HEAD_DIM[dtype] in dims else dims[0]
    d = dv = usual if few_variants else pick(*dims)
    if capabilities.latent:
        d, dv, fields["latent"] = max(dims), min(dims), True
    elif not few_variants and on("dv", 8):
        dv = pick(*dims)
    kv_heads = 1 if capabilities.latent else 2 if few_variants else pick(1, 2, 3)
    group = 16 if capabilities.latent else (2 if few_variants else pick(2, 3, 8)) if on("gqa", 25) else 1

    causal = (maybe(45) and allowed("causal")) or not allowed("noncausal")
    take("causal" if causal else "noncausal")
    aligns = [align for align in ("br", "tl") if allowed(align)]
    align = pick(*aligns) if aligns else "br"
    take(align)

    batch = draw(st.integers(2, 4)) if on("batch", 30) else 1
    ragged = batch > 1 and on("ragged", 70)
    q = [_length(draw, 300) if allowed("prefill") else 1 for _ in range(batch if ragged else 1)]
    kv = [_length(draw, 2100) for _ in q]
    if not aligns or maybe(15):
        kv = q

    if on("window", 40):
        left, right = (None if maybe(30) else max(0, _length(draw, 300) - 1) for _ in range(2))
        if right and not causal and not (allowed("lookahead") and take("lookahead")):
            right = 0
        fields["window"] = (left, None if causal and few_variants else right)
    rare = 5 if few_variants else 15
    for feature, values in (
        ("scale", (0.25,) if few_variants else (0.25, 1.0, 0.02, -0.25, 0.0)),
        ("softcap", (2.0,) if few_variants else (2.0, 0.5, 50.0)),
        ("alibi", (True,)),
        ("sinks", (True,)),
        ("mask", PATTERNS),
        ("bias", BIASES),
        ("page", capabilities.page_sizes or (16, 1, 2, 64, 256)),
        ("splits", (2, 3, 16)),
    ):
        if on(feature, rare):
            fields[feature] = pick(*values)
    if not few_variants and on("views", 15):
        odd = ODD_VIEWS[capabilities.latent :] if maybe(20) else ()  # rare, because these often kill the worker
        fields["views"] = tuple(pick(*ORDINARY_VIEWS, *odd) for _ in range(4))
    if maybe(30):
        fields["values"] = pick(*(VALUES[:2] if fields.get("scale") == 0 else VALUES))
    if maybe(15) and fields.get("scale") != 0 and fields.get("values", "normal") in VALUES[:2]:
        fields["logits"] = pick(-100.0, 100.0, -1e4, 1e4, -6e4, -1e5)
    if maybe(15) and batch > 1:
        fields["poison"] = pick(*POISONS)
    last = q[0] if causal else 0
    if maybe(15) and not (ragged or chosen & {"window", "alibi"} or (causal and align == "tl")) and kv[0] >= last:
        first = draw(st.integers(0, kv[0] - last))
        fields["parts"] = (first, kv[0] - first)
    fields |= {"q": tuple(q if ragged else q * batch), "kv": tuple(kv if ragged else kv * batch), "d": d, "dv": dv}
    fields |= {"heads": kv_heads * group, "kv_heads": kv_heads, "dtype": dtype, "causal": causal, "align": align}
    return Case(**fields, seed=pick(0, 1, 2))
