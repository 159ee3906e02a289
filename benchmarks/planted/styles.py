"""Correct kernels. The suite must pass every one."""

from planted import formats
from planted.declare import ALL, APPEND, FP8, MODS, Design, declare
from planted.tiled import Style

DESIGNS = {
    "plain": Design(),
    "small-tiles": Design(layout="bhsd", align="tl", style=Style((64, 16), round_p=True)),
    "exp2": Design(layout="varlen", style=Style((128, 128), exp2=True, round_p=True)),
    "split-kv": Design(f"{ALL} splits", layout="varlen", align="tl", style=Style((256, 64), splits=4)),
    "paged": Design(f"{ALL} splits", layout="paged", style=Style((192, 80), splits=2, exp2=True, round_p=True)),
    "scores16": Design(f"{ALL} align", ("bf16", "fp16"), style=Style((256, 256), round_p=True, precision="scores16")),
    "scaled-q": Design(dtypes=("bf16", "fp16"), style=Style(round_p=True, precision="scores16", scale_first=True)),
    "tf32": Design(f"{ALL} align", ("fp32",), layout="varlen", style=Style((128, 128), precision="tf32")),
}
STYLES = {name: declare(name, design) for name, design in DESIGNS.items()}

_NARROW = Style((64, 32), exp2=True, round_p=True, narrow_steps=True)
_FP8 = {"dtypes": ("bf16", "fp16"), "e5m2": True, "head_scales": True}
# By the feature that they are for: what a case must have to count for it, and kernels that take that.
FOR_FEATURES = {
    "fp8": (
        lambda case: case.fp8,
        [Design(f"{ALL} {FP8}", **_FP8), Design(f"{ALL} {FP8} splits", layout="paged", style=_NARROW, **_FP8)],
    ),
    "append": (
        lambda case: case.append,
        [
            Design(f"{ALL} {APPEND} cache_leftpad", layout="cache"),
            Design(f"{ALL} {APPEND}", layout="paged", style=_NARROW),
        ],
    ),
    "placement": (
        lambda case: case.features & {"gaps", "qgaps", "leftpad", "shared", "table"},
        [
            Design(f"{ALL} seqused_q seqused_k", layout="varlen"),
            Design(f"{ALL} cache_leftpad", layout="cache"),
            DESIGNS["paged"],
        ],
    ),
    "structured-masks": (
        lambda case: {case.mask, case.bias} & {"tree", "documents", "prefix", "block-sparse"},
        [DESIGNS["plain"], DESIGNS["exp2"]],
    ),
    "top-k": (
        lambda case: case.topk,
        [Design(f"{ALL} indices"), Design(f"{ALL} indices k_scale v_scale", layout="paged", style=_NARROW)],
    ),
    "dropout": (
        lambda case: case.dropout,
        [Design(f"{ALL} dropout_p"), Design(f"{ALL} dropout_p", layout="varlen", style=_NARROW)],
    ),
    "mods": (
        lambda case: case.has_functions,
        [Design(f"{ALL} {MODS}"), Design(f"{ALL} {MODS}", layout="varlen", style=_NARROW)],
    ),
    "learned": (lambda case: case.learned, [DESIGNS[name] for name in ("plain", "exp2", "scores16", "tf32")]),
}
for _name, _designs in formats.SOUND.items():
    FOR_FEATURES[_name] = (lambda case, name=_name: case.kv_format == (None if name == "int8" else name), _designs)
FEATURE_STYLES = {
    feature: [declare(f"{feature}-{number}", design) for number, design in enumerate(designs, 1)]
    for feature, (_, designs) in FOR_FEATURES.items()
}
