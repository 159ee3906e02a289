"""Finds the sequences in a user's Q and K, from their layout and the keywords that go with it."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.backends.layouts import Bshd, Cache, Layout, Paged, key_slots, own_pages
from attn_conformance.cases.words import InputError

Lengths = tuple[int, ...]


class Sequences(NamedTuple):
    q_lens: Lengths
    kv_lens: Lengths
    slots: Tensor | None = None  # where each key lies in a cache


def sequences(layout: Layout, given: Mapping[str, Any]) -> Sequences:
    q, k = given["q"], given["k"]
    for keyword in (keyword for keyword in layout.required if keyword not in given):
        raise InputError(f'layout="{layout.name}" needs {keyword}')
    if isinstance(layout, Bshd):
        if len(q) != len(k):
            raise InputError(f"q has a batch of {len(q)} and k has {len(k)}; expand the one that is shared")
        queries, keys = (x.transpose(-2, layout.head_axis).shape[1] for x in (q, k))
        return Sequences((queries,) * len(q), (keys,) * len(q))
    if isinstance(layout, Cache):
        kv_lens, slots = _cached(layout, given)
    else:
        kv_lens, slots = _from_offsets("cu_seqlens_k", given["cu_seqlens_k"], "k", len(k)), None
    if "cu_seqlens_q" in given:
        q_lens = _from_offsets("cu_seqlens_q", given["cu_seqlens_q"], "q", len(q))
    else:
        q_lens = _equal_shares(len(q), kv_lens)
    if len(q_lens) != len(kv_lens):
        raise InputError(f"cu_seqlens_q gives {len(q_lens)} sequences, but the keys have {len(kv_lens)}")
    return Sequences(q_lens, kv_lens, slots)


def _whole_numbers(name: str, value: Any, axes: int) -> Tensor:
    try:
        x = value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be a tensor of whole numbers, not {type(value).__name__}") from None
    if x.ndim != axes or (x.numel() and (x.is_floating_point() or x.dtype == torch.bool)):
        raise InputError(f"{name} must hold whole numbers along {axes} axes, not {x.dtype} of shape {tuple(x.shape)}")
    return x.long()


def _from_offsets(name: str, value: Any, of: str, tokens: int) -> Lengths:
    offsets = _whole_numbers(name, value, 1).tolist()
    lengths = tuple(stop - start for start, stop in pairwise(offsets))
    if offsets[:1] != [0] or min(lengths, default=0) < 0:
        raise InputError(f"{name} takes offsets that start at 0 and never fall, not lengths; it starts {offsets[:6]}")
    if offsets[-1] != tokens:
        padding = "; cut off the padding" * (offsets[-1] < tokens)
        raise InputError(f"{name} ends at {offsets[-1]:,}, but {of} has {tokens:,} tokens{padding}")
    return lengths


def _equal_shares(tokens: int, kv_lens: Lengths) -> Lengths:
    each = tokens // max(1, len(kv_lens))
    q_lens = (each,) * len(kv_lens)
    # With as many queries as keys, each sequence is as likely to attend to itself.
    if sum(q_lens) != tokens or (tokens == sum(kv_lens) and q_lens != kv_lens):
        raise InputError(f"give cu_seqlens_q, to say how {tokens:,} queries divide among {len(kv_lens):,} sequences")
    return q_lens


def _cached(layout: Cache, given: Mapping[str, Any]) -> tuple[Lengths, Tensor]:
    (pages, page), device = given["k"].shape[:2], given["k"].device
    lengths = given.get("kv_lens", [given.get("max_seqlen_k", page)] * pages)
    kv_lens = tuple(_whole_numbers("kv_lens", lengths, 1).tolist())
    if isinstance(layout, Paged):
        table = _whole_numbers("block_table", given["block_table"], 2).to(device)
        owner, count = "block_table", len(table)
    else:
        table, owner, count = own_pages(kv_lens, device), "k", pages
    if count != len(kv_lens):
        raise InputError(f"kv_lens has {len(kv_lens)} lengths, but {owner} has {count} sequences")
    if kv_lens and not 0 <= min(kv_lens) <= max(kv_lens) <= table.shape[1] * page:
        said = f"kv_lens runs from {min(kv_lens):,} to {max(kv_lens):,}"
        raise InputError(f"{said}, but {owner} has room for 0 to {table.shape[1] * page:,} keys a sequence")
    if not sum(kv_lens):
        return kv_lens, table.new_zeros(0, dtype=torch.int64)
    slots = key_slots(table, kv_lens, page=page)
    # On a GPU, an index out of range would take the caller's CUDA context with it.
    if len(outside := slots[(slots < 0) | (slots >= pages * page)]):
        raise InputError(f"block_table names page {int(outside[0]) // page}, but k has pages 0 to {pages - 1}")
    return kv_lens, slots
