"""Kernels on stored formats and kernels that round to int8: the sound ones, and their planted faults."""

from dataclasses import replace

import torch

from attn_conformance.cases import kv_formats
from planted.declare import ALL, Design
from planted.fault import Fault, options
from planted.rows import OWN
from planted.tiled import Int8, Style
from planted.tiles import DROPPED

SCALED = [name for name in kv_formats.FORMATS if name not in kv_formats.SIXTEEN_BITS]
_NARROW = Style((64, 32), exp2=True, round_p=True, narrow_steps=True)


def _stored(name: str, keywords: str, **more) -> Design:
    return Design(f"{keywords} kv_format", backward=False, kv_format=OWN if name == "custom" else name, **more)


def _int8(rounding: Int8, **more) -> Design:
    return Design(style=Style((128, 64), exp2=True, round_p=True, precision="int8", int8=rounding), **more)


# For each format: a kernel that dequantises in float32, and a paged one that does so in the dtype of Q.
SOUND = {
    name: [_stored(name, ALL), _stored(name, f"{ALL} splits indices", layout="paged", style=_NARROW)]
    for name in kv_formats.FORMATS
}
SOUND["int8"] = [
    _int8(Int8(128, 64, smooth=True)),
    _int8(Int8(2**20, 2**20, fp8=448), layout="varlen", backward=False),
    _int8(Int8(1, 1, smooth=True, fp8=1), layout="bhsd", align="tl"),
    _int8(Int8(32, 64, smooth=True, fp8=448), layout="paged", backward=False),
]


def _scales(change, sides="kv"):
    return {"scales": lambda scales, s: scales | {side: change(scales[side]) for side in sides}}


def _ks_for_v(scales, s):
    """V may have more blocks than K, or fewer."""
    blocks = torch.arange(scales["v"].shape[2]) % scales["k"].shape[2]
    return scales | {"v": scales["k"][:, :, blocks]}


def _first(axis):
    return lambda x: x.narrow(axis, 0, min(1, x.shape[axis])).expand_as(x)


def _without_subnormals(codes, s):
    return codes.masked_fill(codes.abs() < 2**-6, 0)


def _faults_of(name):
    design = _stored(name, "scale causal", dtypes=("bf16",), layout="paged", style=Style(round_p=True))
    stored = kv_formats.FORMATS[name]

    def fault(what, diagnosis, hooks, clause="output", **more):
        return Fault(f"{name}-{what}", clause, diagnosis, design, hooks, **more)

    yield fault("scales-ignored", "kv-scale-ignored", _scales(torch.ones_like))
    yield fault("previous-tokens-scale", "kv-scale-other-token", _scales(lambda x: x.roll(1, 0), "k"))
    if stored.block:
        yield fault("first-blocks-scale", "kv-scale-other-block", _scales(_first(2), "v"))
    if name != kv_formats.MLA:
        yield fault("first-heads-scale", "kv-scale-other-head", _scales(_first(1)))
        yield fault("ks-scale-for-v", "kv-scales-swapped", {"scales": _ks_for_v})
    if name in ("fp8_per_token_head", "mxfp8", kv_formats.MLA):
        yield fault("subnormals-flushed", None, {"codes": _without_subnormals})
    if name != "custom":
        yield fault("largest-code-clipped", None, {"codes": lambda x, s: x.clamp(min=-0.87 * stored.largest_code)})
    if name in ("nvfp4", "q4_0"):
        yield fault("nibbles-swapped", None, {"nibbles": lambda x, s: x[::-1]})
    if name == "mxfp8":
        yield fault("exponent-bias-128", None, {"exponent_bias": lambda x, s: 128})
    if name == kv_formats.MLA:
        yield fault("rope-dropped", None, {"rope": lambda x, s: x * 0})
    if name in ("q8_0", "q4_0", "nvfp4"):
        yield fault("zero-scale-inverted", "nan", _scales(lambda x: x * x / x))


SAGE = _int8(Int8(128, 64, smooth=True), keywords="scale causal", dtypes=("fp16",), lse=False, backward=False)
SAGE_FP8 = replace(SAGE, dtypes=("bf16",), style=replace(SAGE.style, int8=Int8(32, 64, smooth=True, fp8=448)))
UNDECLARED = replace(SAGE, style=replace(SAGE.style, precision="fp32", int8=None))
MISREAD = Design("bias sinks", ("bf16",), head_dims=(128,), backward=False)


def _padding_in_the_sum(total, s):
    """Keys past the end load as 0, and nothing masks them."""
    return total + (-s.sk % 64) * s.exp(-s.top) if s.keys.stop == s.sk and not s.causal else total


def _as_bf16(x, s):
    """Reads the bits of an fp16 bias as those of Q's dtype."""
    return x.half().view(torch.bfloat16).float() if s.bias.dtype == torch.float16 else x


# fmt: off
FAMILIES = {
    "stored-formats": [fault for name in SCALED for fault in _faults_of(name)],
    "mixed-dtypes": [Fault("fp16-bias-read-as-bf16", "output", None, MISREAD, {"bias": _as_bf16},
                           also=("bias-ignored",))],
    "ordinary": [
        Fault("int8-undeclared", "output", "int8-rounding", UNDECLARED, {"int8": lambda x, s: SAGE.style.int8}),
        Fault("int8-padding-attended", "output", "padding-attended", SAGE, {"total": _padding_in_the_sum}),
        Fault("int8-causal-ignored", "mask", "causal-ignored", SAGE_FP8, options(causal=False)),
        Fault("int8-last-tile-dropped", "mask", DROPPED, SAGE_FP8, {"tiles": lambda x, s: x[: s.sk // 64]},
              lambda s: s.sk > 64),
        Fault("int8-output-times-1.1", "output", None, SAGE_FP8, {"out": lambda x, s: x * 1.1}),
        Fault("int8-scale-times-1.1", "output", None, SAGE_FP8, {"dots": lambda x, s: x * 1.1}),
    ],
}
# fmt: on
