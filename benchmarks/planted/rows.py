"""How the tiled kernel reads the rows of each stored format. It shares no code with the suite's decoders."""

from collections.abc import Callable

import torch
from torch import Tensor

from attn_conformance import KVFormat
from planted.tiled import Sequence

E4M3 = torch.float8_e4m3fn
Split = tuple[Tensor, Tensor]  # codes [keys, heads, blocks, n] and scales [keys, heads, blocks, 1]


def _as(dtype: torch.dtype, stored: Tensor) -> Tensor:
    flat = stored.new_empty(stored.numel()).copy_(stored.flatten())
    return flat.view(dtype).float().view(*stored.shape[:-1], stored.shape[-1] // dtype.itemsize)


def _cut(x: Tensor, size: int) -> Tensor:
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def _scale_at_the_end(dtype: torch.dtype) -> Callable[[Tensor, Sequence], Split]:
    return lambda rows, s: (_as(dtype, rows[..., None, :-4]), _as(torch.float32, rows[..., None, -4:]))


def _mxfp8(rows: Tensor, s: Sequence) -> Split:
    blocks = rows.shape[-1] // 33
    exponents = rows[..., -blocks:, None].double()
    scales = (2 ** (exponents - s.at("exponent_bias", 127))).masked_fill(exponents == 255, torch.nan)
    return _cut(_as(E4M3, rows[..., :-blocks]), 32), scales.float()


def _nvfp4(rows: Tensor, s: Sequence) -> Split:
    blocks = rows.shape[-1] // 9
    nibbles = torch.stack(s.at("nibbles", [rows[..., :-blocks] % 16, rows[..., :-blocks] // 16]), -1).flatten(-2)
    exponent = (nibbles // 2 % 4).float()
    size = torch.where(exponent > 0, (1 + nibbles % 2 / 2) * 2 ** (exponent - 1), nibbles % 2 / 2)
    return _cut(torch.where(nibbles > 7, -size, size), 16), _as(E4M3, rows[..., -blocks:])[..., None]


def _mla(rows: Tensor, s: Sequence) -> Split:
    return _cut(_as(E4M3, rows[..., :512]), 128), _as(torch.float32, rows[..., 512:528])[..., None]


def _q8_0(rows: Tensor, s: Sequence) -> Split:
    blocks = _cut(rows, 34)
    return _as(torch.int8, blocks[..., 2:]), _as(torch.float16, blocks[..., :2])


def _q4_0(rows: Tensor, s: Sequence) -> Split:
    blocks = _cut(rows, 18)
    nibbles = torch.cat(s.at("nibbles", [blocks[..., 2:] % 16, blocks[..., 2:] // 16]), -1)
    return nibbles.float() - 8, _as(torch.float16, blocks[..., :2])


def _encode_own(x: Tensor) -> Tensor:
    """A user's format: blocks of 16 codes from -7 to 7, each with its scale after it, all in bf16."""
    blocks = _cut(x, 16)
    scales = (blocks.abs().amax(-1, keepdim=True) / 7).bfloat16().float()
    return torch.cat([(blocks / scales).nan_to_num(0).round(), scales], -1).flatten(-2).bfloat16()


def _own(rows: Tensor, s: Sequence | None = None) -> Split:
    blocks = _cut(rows, 17).float()
    return blocks[..., :16], blocks[..., 16:]


OWN = KVFormat(_encode_own, lambda rows: torch.mul(*_own(rows)).flatten(-2))
_SPLITS = {
    "int8_per_token_head": _scale_at_the_end(torch.int8),
    "fp8_per_token_head": _scale_at_the_end(E4M3),
    "mxfp8": _mxfp8,
    "nvfp4": _nvfp4,
    "fp8_ds_mla": _mla,
    "q8_0": _q8_0,
    "q4_0": _q4_0,
    "custom": _own,
}


def read(s: Sequence, name: str, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """K and V of one sequence, from their rows."""
    if name not in _SPLITS:
        s.p_dtype = v.dtype if s.style.round_p else None
        return k, v
    splits = {"k": _SPLITS[name](k, s), "v": _SPLITS[name](v, s)}
    scales = s.at("scales", {side: split[1] for side, split in splits.items()})
    dtype = s.dtype if s.style.narrow_steps else torch.float32
    keys, values = (
        (s.at("codes", codes).to(dtype) * scales[side].to(_wide_enough(dtype))).to(dtype).flatten(-2)
        for side, (codes, _) in splits.items()
    )
    if name == "fp8_ds_mla":
        keys = torch.cat([keys, s.at("rope", _as(torch.bfloat16, k[..., 528:])).to(dtype)], -1)
    return keys, values


def _wide_enough(dtype: torch.dtype) -> torch.dtype:
    """A scale may be rounded to bf16, and would underflow in fp16."""
    return torch.float32 if dtype == torch.float16 else dtype
