"""The tensors of a case. Repro scripts inline these functions, so they use only `case`, `noise` and torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attn_conformance.cases.case import PATTERNS, Case
from attn_conformance.cases.noise import kept_noise as noise

TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Powers of two, so that dequantised fp8 is exact in 16 bits.
K_SCALE, V_SCALE = 0.5, 4.0
TENSOR_OPTIONS = ("mask", "bias", "alibi_slopes", "sinks")
PROBE_KEYS_PER_COLUMN = 8
MAX_PROBES = 8


@dataclass(frozen=True)
class Inputs:
    """Sequences are packed end to end: q is [Tq, Hq, D], k is [Tk, Hkv, D], dlse is [Tq, Hq].

    mask and bias broadcast to [B, Hq, max Sq, max Sk].
    """

    case: Case
    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    dlse: Tensor
    mask: Tensor | None = None
    bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None


def pattern(kind: str, stream: int, b: int, h: int, sq: int, sk: int) -> Tensor:
    """Which keys an explicit mask keeps."""
    if kind == "random":
        return noise(stream, b, 1, sq, sk) > 0
    if kind == "heads":
        return noise(stream, b, h, sq, sk) > 0
    if kind == "rows":  # lone empty rows, and from row 64 on whole tiles of them
        return (noise(stream, b, 1, sq, sk) > -1) & ((torch.arange(sq) % 3 != 1) & (torch.arange(sq) < 64))[:, None]
    if kind == "left-pad":
        return torch.arange(sk) >= (sk + 1) // (2 + torch.arange(b)).view(b, 1, 1, 1)
    if kind == "right-pad":
        return torch.arange(sk) < sk - (sk + 1) // (2 + torch.arange(b)).view(b, 1, 1, 1)
    if kind == "blocks":
        return ((torch.arange(sq)[:, None] // 16 + torch.arange(sk) // 32) % 3 == 0)[None, None]
    if kind == "single":
        return ((torch.arange(sq)[:, None] * 7 + 3) % max(sk, 1) == torch.arange(sk))[None, None]
    return torch.zeros(1, 1, sq, sk, dtype=torch.bool)


def build(case: Case) -> Inputs:
    stream, dtype, scale = 16 * case.seed, TORCH_DTYPES[case.dtype], case.softmax_scale
    b, h, sq, sk = case.batch, case.heads, max(case.q), max(case.kv)
    q, dout = noise(stream, sum(case.q), h, case.d), noise(stream + 3, sum(case.q), h, case.dv)
    k, v = (
        noise(stream + 1, sum(case.kv), case.kv_heads, case.d),
        noise(stream + 2, sum(case.kv), case.kv_heads, case.dv),
    )
    dlse = noise(stream + 4, sum(case.q), h).to(dtype)
    if case.values == "offset":
        v = 3 + v / 4
    if case.latent:
        k[..., : case.dv] = v
        v = k[..., : case.dv]
    if case.values == "peaked":
        q = q * 4
    # The first coordinate of Q and K moves the logits; the others keep the softmax uneven.
    if case.logits is not None:
        root = 2.0 ** (math.frexp(case.logits / scale)[1] // 2)
        q[..., 0], k[..., 0] = root, case.logits / scale / root
    if case.values in ("rising", "spike-first", "spike-last"):
        q[..., 0], along = 32, torch.cat([(torch.arange(n) + 1) / n for n in case.kv])[:, None]
    if case.values == "rising":
        k[..., 0] = along * (min(2 * sk, 200) / scale / 32)
    if case.values == "spike-last":
        k[..., 0] = (along == 1) * (300 / scale / 32)
    if case.values == "spike-first":
        k[..., 0] = (along.roll(1, 0) == 1) * (300 / scale / 32)
    if case.fp8:
        k, v = (
            (k / K_SCALE).to(torch.float8_e4m3fn).float() * K_SCALE,
            (v / V_SCALE).to(torch.float8_e4m3fn).float() * V_SCALE,
        )
    if "broadcast" in case.views:
        q, k, v, dout = (
            x[:, :1].expand_as(x) if view == "broadcast" else x
            for x, view in zip((q, k, v, dout), case.views, strict=True)
        )
    q, k, v, dout = (x.to(dtype).contiguous() for x in (q, k, v, dout))
    mask = pattern(case.mask, stream + 5, b, h, sq, sk) if case.mask else None
    bias = None
    if case.bias:
        rows = 1 if case.bias == "keys" else sq
        bias = (2 * noise(stream + 6, b, h, rows, sk) - (20000 if case.bias == "low" else 0)).to(dtype)
        if case.bias in PATTERNS:
            bias = bias.masked_fill(~pattern(case.bias, stream + 7, b, h, sq, sk), -torch.inf)
    alibi_slopes = 1 / (2 + 3 * torch.arange(h)) if case.alibi else None
    # Near log Sk, so that a sink takes a real share of the softmax. Quarters are exact in 16 bits.
    sinks = (2 * sk.bit_length() + 3 * (torch.arange(h) % 5)) / 4 if case.sinks else None
    return Inputs(case, q, k, v, dout, dlse, mask, bias, alibi_slopes, sinks)


def probe_slices(case: Case) -> list[tuple[int, int]]:
    """The key ranges to probe: few enough keys to a column of V that one wrong key shows in 16 bits."""
    keys, width = max(case.kv), PROBE_KEYS_PER_COLUMN * case.dv
    starts = list(range(0, keys, width))
    if len(starts) > MAX_PROBES:
        starts = [starts[n * (len(starts) - 1) // (MAX_PROBES - 1)] for n in range(MAX_PROBES)]
    return [(start, min(start + width, keys)) for start in starts]


def probe(inputs: Inputs, start: int, stop: int) -> Inputs:
    """Inputs whose output counts attended keys: equal logits, and V one-hot on keys start..stop of each sequence."""
    changed = equal_logits(inputs.case, start, stop, inputs.q, inputs.v, inputs.bias, inputs.alibi_slopes, inputs.sinks)
    return replace(inputs, **changed)


def equal_logits(
    case: Case,
    start: int,
    stop: int,
    q: Tensor,
    v: Tensor,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
) -> dict[str, Any]:
    key = torch.cat([torch.arange(n) for n in case.kv])[:, None, None] - start
    # Past one key a column, spread unevenly: an even spread would hide the loss of a whole run of keys.
    one_hot = torch.where(key < case.dv, key, key * key * 40503 // 64 % 65521 % case.dv) == torch.arange(case.dv)
    q, v = torch.zeros_like(q), (one_hot & (key < stop - start)).expand_as(v).to(v.dtype).contiguous()
    if bias is not None:
        bias = bias.masked_fill(bias.isfinite(), 0)
    if alibi_slopes is not None:
        alibi_slopes = alibi_slopes * 0
    if sinks is not None:
        sinks = sinks * 0 - 30
    return {"q": q, "v": v, "bias": bias, "alibi_slopes": alibi_slopes, "sinks": sinks}


def parts(inputs: Inputs) -> Iterator[Inputs]:
    """The same queries against each part of a split KV. Only the last part is causal, and it has the sinks."""
    case = inputs.case
    assert case.parts is not None
    for number, (length, stop) in enumerate(zip(case.parts, accumulate(case.parts), strict=True), 1):
        keys, last = slice(stop - length, stop), number == len(case.parts)
        k, v = (x.unflatten(0, (case.batch, case.kv[0]))[:, keys].flatten(0, 1) for x in (inputs.k, inputs.v))
        mask, bias = (None if x is None else x[..., keys].contiguous() for x in (inputs.mask, inputs.bias))
        part = case.but(kv=(length,) * case.batch, parts=None, causal=case.causal and last, sinks=case.sinks and last)
        yield replace(inputs, case=part, k=k, v=v, mask=mask, bias=bias, sinks=inputs.sinks if last else None)


def poison_value(case: Case) -> float:
    return {"inf": math.inf, "huge": torch.finfo(TORCH_DTYPES[case.dtype]).max / 2}.get(case.poison or "", math.nan)


def in_odd_sequence(lengths: tuple[int, ...]) -> Tensor:
    """For each packed token, whether its sequence has an odd index."""
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)) % 2 == 1


def poison_neighbours(inputs: Inputs) -> Inputs:
    """Every second request holds poison, which must not reach the others."""
    case, k, v = inputs.case, inputs.k, inputs.v
    k, v = (x.masked_fill(in_odd_sequence(case.kv)[:, None, None], poison_value(case)) for x in (k, v))
    return replace(inputs, k=k, v=v)
