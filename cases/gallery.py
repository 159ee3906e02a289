"""The `mask_mod`s and `score_mod`s that a kernel which takes such functions is given.

Each maker returns a plain closure, as FlexAttention's users write them. What varies with the case is held in tensors,
so that one compilation serves every case. The functions keep to operators, indexing and `tanh`, which an adapter can
run on the numbers of another language. `shape` is [B, H, Sq, Sk] of the longest sequence.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from attn_conformance.cases.noise import noise

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, int, int, int]
Lengths = tuple[int, ...]


def first_positions(device: Any, q_lens: Lengths, kv_lens: Lengths) -> Tensor:
    """Where each sequence's first query sits among its keys, if its last sits on the last key."""
    import torch

    return (torch.tensor(kv_lens, device=device) - torch.tensor(q_lens, device=device)).int()


def counting_up(device: Any, length: int) -> Tensor:
    import torch

    return torch.arange(length, dtype=torch.int32, device=device)


def documents(device: Any, q_lens: Lengths, kv_lens: Lengths, shape: Shape) -> Any:
    """Documents of 1 to 130 tokens lie end to end, and a query sees its own."""

    def document(position: Tensor) -> Tensor:
        shifted = position + 11 * counting_up(device, shape[0])[:, None]
        return (6 * (shifted // 253) + sum(shifted % 253 >= end for end in (5, 6, 43, 59, 123))).int()

    of_query = document(counting_up(device, shape[2]) + first_positions(device, q_lens, kv_lens)[:, None])
    of_key = document(counting_up(device, shape[3]))
    return lambda b, h, q_idx, kv_idx: of_query[b, q_idx] == of_key[b, kv_idx]


def prefix(device: Any, q_lens: Lengths, kv_lens: Lengths, shape: Shape) -> Any:
    """Causal, but that every query sees the whole of a prefix, which ends among the queries."""
    first = first_positions(device, q_lens, kv_lens)
    last_of_prefix = first + shape[2] // (2 + counting_up(device, shape[0]) % 3)
    return lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx + first[b]) | (kv_idx <= last_of_prefix[b])


def neighbourhood(device: Any, q_lens: Lengths, kv_lens: Lengths, shape: Shape) -> Any:
    """The tokens are the pixels of an image 12 wide, and a query sees 5 rows by 7 columns of them."""

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        down = q_idx // 12 - kv_idx // 12
        across = q_idx % 12 - kv_idx % 12
        return (down >= -2) & (down <= 2) & (across >= -3) & (across <= 3)

    return mask_mod


def dilated(device: Any, q_lens: Lengths, kv_lens: Lengths, shape: Shape) -> Any:
    """Every third key of a window."""
    first = first_positions(device, q_lens, kv_lens)

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        back = q_idx + first[b] - kv_idx
        return (back >= 0) & (back <= 96) & (back % 3 == 0)

    return mask_mod


def window_of_head(device: Any, q_lens: Lengths, kv_lens: Lengths, shape: Shape) -> Any:
    """From one key to more than a block of them."""
    reach = 6 ** (counting_up(device, shape[1]) % 4) - 1
    return lambda b, h, q_idx, kv_idx: (q_idx - kv_idx <= reach[h]) & (kv_idx - q_idx <= reach[h])


def length_of_sequence(device: Any, q_lens: Lengths, kv_lens: Lengths, shape: Shape) -> Any:
    """The sequences keep two thirds, none and a third of the keys, in turn."""
    lengths = (counting_up(device, shape[0]) + 2) % 3 * (shape[3] + 1) // 3
    return lambda b, h, q_idx, kv_idx: kv_idx < lengths[b]


def relative_bias(device: Any, q_lens: Lengths, kv_lens: Lengths, shape: Shape) -> Any:
    """A number for each head and distance, as T5 learns them."""
    table = 2 * noise(device, None, stream=13, shape=(shape[1], shape[2] + shape[3]))
    origin = counting_up(device, shape[0]) * 0 + shape[2]
    return lambda score, b, h, q_idx, kv_idx: score + table[h, kv_idx - q_idx + origin[b]]


def slope_of_head(device: Any, q_lens: Lengths, kv_lens: Lengths, shape: Shape) -> Any:
    """ALiBi, with its sign kept past the diagonal."""
    slopes = 0.5 ** (3 + counting_up(device, shape[1]) % 6)
    return lambda score, b, h, q_idx, kv_idx: score + slopes[h] * (kv_idx - q_idx)


def gain_of_sequence(device: Any, q_lens: Lengths, kv_lens: Lengths, shape: Shape) -> Any:
    """A factor, which the backward pass must apply too."""
    gains = 2.5 - 1.75 * (counting_up(device, shape[0]) % 3)
    return lambda score, b, h, q_idx, kv_idx: score * gains[b]


def capped_bias(device: Any, q_lens: Lengths, kv_lens: Lengths, shape: Shape) -> Any:
    """The bias is added inside the cap, so the derivative depends on both."""
    bias = noise(device, None, stream=14, shape=(shape[0], shape[3]))
    return lambda score, b, h, q_idx, kv_idx: 3.0 * ((score + bias[b, kv_idx]) / 3.0).tanh()


def hiding(device: Any, q_lens: Lengths, kv_lens: Lengths, shape: Shape) -> Any:
    """Every second head gets -inf on its first 70 keys, which no block mask knows of."""
    is_hidden = (counting_up(device, shape[1])[:, None] % 2 == 1) & (counting_up(device, shape[3]) < 70)
    wall = is_hidden.float().masked_fill(is_hidden, -math.inf)
    return lambda score, b, h, q_idx, kv_idx: score + wall[h, kv_idx]


MASK_MODS = {
    "documents": documents,
    "prefix": prefix,
    "neighbourhood": neighbourhood,
    "dilated": dilated,
    "head": window_of_head,
    "batch": length_of_sequence,
}
SCORE_MODS = {
    "relative": relative_bias,
    "head": slope_of_head,
    "batch": gain_of_sequence,
    "capped": capped_bias,
    "hiding": hiding,
}
