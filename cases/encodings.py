"""The bits of each built-in format of K and V. docs/formats.md draws their rows.

A format is three functions. `quantise` splits values [..., D] into codes [..., blocks, n] and scales [..., blocks, 1],
both in float32; `encode` packs those into bytes; and `decode` reads the bytes. Repro scripts copy them.

A kernel's rows are encoded on its device and the oracle's on the CPU, so each step must give the same bits on both.
That rules out dividing by a Python number, which CUDA turns into a product with its reciprocal.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

Quantised = tuple[Tensor, Tensor]


def in_blocks(x: Tensor, size: int) -> Tensor:
    return x.float().unflatten(-1, (x.shape[-1] // size, size))


def largest_over(blocks: Tensor, code: float) -> Tensor:
    """The scale that gives each block's largest magnitude that code."""
    return blocks.abs().amax(-1, keepdim=True) / blocks.new_full((1,), code)


def reciprocal(scales: Tensor) -> Tensor:
    """A block of zeros may have a scale of 0."""
    return scales.reciprocal().masked_fill_(scales == 0, 0)


def nearest_whole(x: Tensor) -> Tensor:
    """Halves go away from zero, as with C's `roundf`. A poisoned block gets codes of 1 beside its poisoned scale."""
    return x.nan_to_num_(1).add_(x.sign(), alpha=0.5 - 2.0**-25).trunc_()


def nearest_e4m3(x: Tensor) -> Tensor:
    """As a cast does that saturates, but faster. Adding and taking away a large number drops the bits past three."""
    x = x.nan_to_num_(1).clamp_(-448, 448)
    large = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2.0**-6).mul_(1.5 * 2**20)
    return x.add_(large).sub_(large)


def nearest_e2m1(x: Tensor) -> Tensor:
    """One of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign. A tie goes to the even code."""
    x = x.nan_to_num_(1).clamp_(-6, 6)
    large = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1).mul_(1.5 * 2**22)
    return x.add_(large).sub_(large)


def as_row_bytes(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The last axis in that dtype, as its bytes."""
    dense = torch.empty(x.numel(), dtype=dtype, device=x.device)
    dense.view(x.shape).copy_(x)
    return dense.view(torch.uint8).view(*x.shape[:-1], x.shape[-1] * dtype.itemsize)


def from_row_bytes(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """The reverse, in float32. The copy aligns them."""
    dense = torch.empty(stored.numel(), dtype=torch.uint8, device=stored.device)
    dense.view(stored.shape).copy_(stored.view(torch.uint8))
    return dense.view(dtype).view(*stored.shape[:-1], stored.shape[-1] // dtype.itemsize).float()


# vLLM's caches with a scale for each token and head


def quantise_per_token(x: Tensor, *, dtype: torch.dtype) -> Quantised:
    largest, nearest = (127, nearest_whole) if dtype == torch.int8 else (448, nearest_e4m3)
    blocks = in_blocks(x, x.shape[-1])
    scales = largest_over(blocks, largest).clamp_(min=1e-6)
    return nearest(blocks * reciprocal(scales)), scales


def encode_per_token(x: Tensor, *, dtype: torch.dtype) -> Tensor:
    codes, scales = quantise_per_token(x, dtype=dtype)
    return torch.cat([as_row_bytes(codes, dtype), as_row_bytes(scales, torch.float32)], -1).squeeze(-2)


def decode_per_token(rows: Tensor, *, dtype: torch.dtype) -> Tensor:
    return from_row_bytes(rows[..., :-4], dtype) * from_row_bytes(rows[..., -4:], torch.float32)


# The microscaling formats


def from_e8m0(exponents: Tensor) -> Tensor:
    """2 to the power of each, less 127. The code 255 is NaN."""
    exponents = exponents.int()
    powers = (exponents << 23).view(torch.float32)
    return powers.masked_fill(exponents == 0, 2.0**-127).masked_fill_(exponents == 255, torch.nan)


def quantise_mxfp8(x: Tensor) -> Quantised:
    blocks = in_blocks(x, 32)
    exponents = largest_over(blocks, 1).view(torch.int32) >> 23 & 255
    # The largest power of two in the block gets the code 256, and what lies past 448 saturates.
    scales = from_e8m0(torch.where(exponents == 255, 255, (exponents - 8).clamp(min=0)))
    return nearest_e4m3(blocks * reciprocal(scales)), scales


def encode_mxfp8(x: Tensor) -> Tensor:
    codes, scales = quantise_mxfp8(x)
    exponents = (scales.view(torch.int32) >> 23 & 255).to(torch.uint8)
    return torch.cat([as_row_bytes(codes.flatten(-2), torch.float8_e4m3fn), exponents.flatten(-2)], -1)


def decode_mxfp8(rows: Tensor) -> Tensor:
    width = rows.shape[-1] // 33 * 32
    codes = in_blocks(from_row_bytes(rows[..., :width], torch.float8_e4m3fn), 32)
    return (codes * from_e8m0(rows[..., width:, None].view(torch.uint8))).flatten(-2)


def quantise_nvfp4(x: Tensor) -> Quantised:
    blocks = in_blocks(x, 16)
    wanted = largest_over(blocks, 6)
    scales = nearest_e4m3(wanted.clone()).masked_fill_(~wanted.isfinite(), torch.nan)
    return nearest_e2m1(blocks * reciprocal(scales)), scales


def encode_nvfp4(x: Tensor) -> Tensor:
    codes, scales = quantise_nvfp4(x)
    codes = codes.flatten(-2)
    size = codes.abs()
    nibbles = torch.minimum(2 * size, size + 2).clamp_(max=7).to(torch.uint8) | (codes < 0).to(torch.uint8) << 3
    pairs = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return torch.cat([pairs, as_row_bytes(scales.flatten(-2), torch.float8_e4m3fn)], -1)


def decode_nvfp4(rows: Tensor) -> Tensor:
    width = rows.shape[-1] // 9 * 8
    pairs = rows[..., :width].view(torch.uint8).long()
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device=rows.device)
    codes = torch.cat([sizes, -sizes])[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)]
    return (in_blocks(codes, 16) * from_row_bytes(rows[..., width:], torch.float8_e4m3fn)[..., None]).flatten(-2)


# DeepSeek's cache for MLA. Its last 64 values are in bf16, and have no scale.


def quantise_mla(x: Tensor) -> Quantised:
    blocks = in_blocks(x[..., :512], 128)
    scales = largest_over(blocks, 448).clamp_(min=2.0**-126)
    return nearest_e4m3(blocks / scales), scales


def encode_mla(x: Tensor) -> Tensor:
    codes, scales = quantise_mla(x)
    latent = as_row_bytes(codes.flatten(-2), torch.float8_e4m3fn)
    return torch.cat(
        [latent, as_row_bytes(scales.flatten(-2), torch.float32), as_row_bytes(x[..., 512:], torch.bfloat16)], -1
    )


def decode_mla(rows: Tensor) -> Tensor:
    codes = in_blocks(from_row_bytes(rows[..., :512], torch.float8_e4m3fn), 128)
    latent = codes * from_row_bytes(rows[..., 512:528], torch.float32)[..., None]
    return torch.cat([latent.flatten(-2), from_row_bytes(rows[..., 528:], torch.bfloat16)], -1)


# ggml's. The codes are chosen for the scale in float32, which is then stored in fp16.


def quantise_q8_0(x: Tensor) -> Quantised:
    blocks = in_blocks(x, 32)
    scales = largest_over(blocks, 127)
    return nearest_whole(blocks * reciprocal(scales)), scales.half().float()


def encode_q8_0(x: Tensor) -> Tensor:
    codes, scales = quantise_q8_0(x)
    return torch.cat([as_row_bytes(scales, torch.float16), as_row_bytes(codes, torch.int8)], -1).flatten(-2)


def decode_q8_0(rows: Tensor) -> Tensor:
    blocks = rows.unflatten(-1, (rows.shape[-1] // 34, 34))
    return (from_row_bytes(blocks[..., 2:], torch.int8) * from_row_bytes(blocks[..., :2], torch.float16)).flatten(-2)


def quantise_q4_0(x: Tensor) -> Quantised:
    """The first value of the largest magnitude gets the code -8, so a scale has either sign."""
    blocks = in_blocks(x, 32)
    scales = blocks.gather(-1, blocks.abs().max(-1, keepdim=True).indices) * -0.125
    codes = (blocks * reciprocal(scales)).nan_to_num_(1).add_(8.5).trunc_().clamp_(0, 15).sub_(8)
    return codes, scales.half().float()


def encode_q4_0(x: Tensor) -> Tensor:
    codes, scales = quantise_q4_0(x)
    nibbles = (codes + 8).to(torch.uint8)
    return torch.cat([as_row_bytes(scales, torch.float16), nibbles[..., :16] | nibbles[..., 16:] << 4], -1).flatten(-2)


def decode_q4_0(rows: Tensor) -> Tensor:
    blocks = rows.view(torch.uint8).unflatten(-1, (rows.shape[-1] // 18, 18))
    codes = torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1).float() - 8
    return (codes * from_row_bytes(blocks[..., :2], torch.float16)).flatten(-2)


# Beside a Q in float32


def encode_bf16(x: Tensor) -> Tensor:
    return x.bfloat16()


def encode_fp16(x: Tensor) -> Tensor:
    return x.half()


def decode_16_bits(rows: Tensor) -> Tensor:
    return rows.float()


class Encoding(NamedTuple):
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]
    quantise: Callable[[Tensor], Quantised] | None = None


def _per_token(dtype: torch.dtype) -> Encoding:
    return Encoding(
        partial(encode_per_token, dtype=dtype),
        partial(decode_per_token, dtype=dtype),
        partial(quantise_per_token, dtype=dtype),
    )


ENCODINGS = {
    "int8_per_token_head": _per_token(torch.int8),
    "fp8_per_token_head": _per_token(torch.float8_e4m3fn),
    "mxfp8": Encoding(encode_mxfp8, decode_mxfp8, quantise_mxfp8),
    "nvfp4": Encoding(encode_nvfp4, decode_nvfp4, quantise_nvfp4),
    "fp8_ds_mla": Encoding(encode_mla, decode_mla, quantise_mla),
    "q8_0": Encoding(encode_q8_0, decode_q8_0, quantise_q8_0),
    "q4_0": Encoding(encode_q4_0, decode_q4_0, quantise_q4_0),
    "bf16": Encoding(encode_bf16, decode_16_bits),
    "fp16": Encoding(encode_fp16, decode_16_bits),
}


def once_stored(name: str, x: Tensor) -> Tensor:
    """`decode(encode(x))`, without the cost of packing."""
    encoding = ENCODINGS[name]
    if encoding.quantise is None:
        return encoding.encode(x)
    codes, scales = encoding.quantise(x)
    values = codes.mul_(scales).flatten(-2)
    unscaled = x[..., values.shape[-1] :]
    return torch.cat([values, unscaled.bfloat16().float()], -1) if unscaled.shape[-1] else values
