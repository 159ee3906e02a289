"""Finds the sequences in a user's Q and K, from their layout and the keywords that go with it."""

from collections.abc import Mapping
from itertools import pairwise
from operator import add, sub
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.backends.layouts import Layout
from attn_conformance.backends.layouts.caches import Cache, Paged, after_padding, key_slots, own_pages
from attn_conformance.backends.layouts.dense import Bshd
from attn_conformance.backends.layouts.packed import offsets
from attn_conformance.backends.layouts.varlen import used_slots
from attn_conformance.cases.user_input import InputError

Lengths = tuple[int, ...]


class Sequences(NamedTuple):
    q_lens: Lengths
    kv_lens: Lengths
    slots: Tensor | None = None  # where each key lies in a cache
    gapped: Mapping[str, Tensor] = {}  # for "q" or "k" if it is packed with gaps: where each token lies


def sequences(layout: Layout, given: Mapping[str, Any]) -> Sequences:
    for keyword in layout.required:
        if keyword not in given:
            raise InputError(f'layout="{layout.name}" needs {keyword}')
    if isinstance(layout, Bshd):
        return _dense(layout, given["q"], given["k"])
    if isinstance(layout, Cache):
        lengths = given["kv_lens"] if "kv_lens" in given else _lengths_of_a_full_cache(given)
        held = tuple(_whole_numbers("kv_lens", lengths, axes=1).tolist())
        table = _table(layout, given, held)
        return _cached(layout, given, table=table, q_lens=_query_lengths(given, held), held=held)
    return _packed(given)


def _dense(layout: Layout, q: Tensor, k: Tensor) -> Sequences:
    if len(q) != len(k):
        raise InputError(f"q has a batch of {len(q)} and k has {len(k)}; expand the one that is shared")
    queries = q.transpose(-2, layout.head_axis).shape[1]
    keys = k.transpose(-2, layout.head_axis).shape[1]
    return Sequences((queries,) * len(q), (keys,) * len(q))


def _packed(given: Mapping[str, Any]) -> Sequences:
    """The offsets give each sequence its room. `seqused_q` and `seqused_k` may say that it fills only part of that."""
    kv_lens = _from_offsets(given, "k")
    lengths = {"q": _query_lengths(given, kv_lens), "k": kv_lens}
    gapped = {}
    for side in "qk":
        if f"seqused_{side}" in given:
            rooms = lengths[side]
            lengths[side] = _within(f"seqused_{side}", given, rooms, f"what cu_seqlens_{side} leaves room for")
            gapped[side] = used_slots(offsets(rooms, given["q"].device), lengths[side])
    return Sequences(lengths["q"], lengths["k"], gapped=gapped)


def _query_lengths(given: Mapping[str, Any], kv_lens: Lengths) -> Lengths:
    if "cu_seqlens_q" not in given:
        return _equal_shares(len(given["q"]), kv_lens)
    q_lens = _from_offsets(given, "q")
    if len(q_lens) != len(kv_lens):
        raise InputError(f"cu_seqlens_q gives {len(q_lens)} sequences, but the keys have {len(kv_lens)}")
    return q_lens


def _within(name: str, given: Mapping[str, Any], most: Lengths, what: str) -> Lengths:
    counts = tuple(_whole_numbers(name, given[name], axes=1).tolist())
    if len(counts) != len(most) or not all(0 <= count <= limit for count, limit in zip(counts, most, strict=True)):
        raise InputError(f"{name} takes a count for each of {len(most):,} sequences, from 0 to {what}")
    return counts


def _whole_numbers(name: str, value: Any, *, axes: int) -> Tensor:
    try:
        x = value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be a tensor of whole numbers, not {type(value).__name__}") from None
    if x.ndim != axes or (x.numel() and (x.is_floating_point() or x.dtype == torch.bool)):
        raise InputError(f"{name} must hold whole numbers along {axes} axes, not {x.dtype} of shape {tuple(x.shape)}")
    return x.long()


def _from_offsets(given: Mapping[str, Any], side: str) -> Lengths:
    name = f"cu_seqlens_{side}"
    tokens = len(given[side])
    starts = _whole_numbers(name, given[name], axes=1).tolist()
    lengths = tuple(stop - start for start, stop in pairwise(starts))
    if starts[:1] != [0] or min(lengths, default=0) < 0:
        raise InputError(f"{name} takes offsets that start at 0 and never fall, not lengths; it starts {starts[:6]}")
    if starts[-1] != tokens:
        padding = "; cut off the padding" if starts[-1] < tokens else ""
        raise InputError(f"{name} ends at {starts[-1]:,}, but {side} has {tokens:,} tokens{padding}")
    return lengths


def _equal_shares(tokens: int, kv_lens: Lengths) -> Lengths:
    each = tokens // max(1, len(kv_lens))
    q_lens = (each,) * len(kv_lens)
    # With as many queries as keys, each sequence is as likely to attend to itself.
    if sum(q_lens) != tokens or (tokens == sum(kv_lens) and q_lens != kv_lens):
        raise InputError(f"give cu_seqlens_q, to say how {tokens:,} queries divide among {len(kv_lens):,} sequences")
    return q_lens


def _lengths_of_a_full_cache(given: Mapping[str, Any]) -> list[int]:
    if "k_new" in given:
        raise InputError("k_new needs kv_lens, the lengths that the cache held before the call")
    pages, page = given["k"].shape[:2]
    return [given.get("max_seqlen_k", page)] * pages


def _table(layout: Layout, given: Mapping[str, Any], kv_lens: Lengths) -> Tensor:
    if isinstance(layout, Paged):
        table = _whole_numbers("block_table", given["block_table"], axes=2).to(given["k"].device)
        owner = "block_table"
        count = len(table)
    else:
        table = own_pages(kv_lens, given["k"].device)
        owner = "k"
        count = len(given["k"])
    if count != len(kv_lens):
        raise InputError(f"kv_lens has {len(kv_lens)} lengths, but {owner} has {count} sequences")
    return table


def _cached(layout: Layout, given: Mapping[str, Any], *, table: Tensor, q_lens: Lengths, held: Lengths) -> Sequences:
    """`held` is what the cache held before the call, with any left padding."""
    pages, page = given["k"].shape[:2]
    appends = "k_new" in given
    ends = tuple(map(add, held, q_lens)) if appends else held
    if held and not 0 <= min(held) <= max(ends) <= table.shape[1] * page:
        said = f"kv_lens runs from {min(held):,} to {max(ends):,}"
        if appends:
            said += " with the new keys"
        owner = "block_table" if isinstance(layout, Paged) else "k"
        raise InputError(f"{said}, but {owner} has room for 0 to {table.shape[1] * page:,} keys a sequence")
    pads = _within("cache_leftpad", given, held, "its kv_lens") if "cache_leftpad" in given else ()
    kv_lens = tuple(map(sub, ends, pads)) if pads else ends
    if not sum(kv_lens):
        return Sequences(q_lens, kv_lens, table.new_zeros(0, dtype=torch.int64))
    slots = key_slots(table, kv_lens, page=page)
    if pads:
        slots = after_padding(slots, slots.new_tensor(pads), kv_lens)
    # On a GPU, an index out of range would take the caller's CUDA context with it.
    outside = slots[(slots < 0) | (slots >= pages * page)]
    if len(outside):
        raise InputError(f"block_table names page {int(outside[0]) // page}, but k has pages 0 to {pages - 1}")
    return Sequences(q_lens, kv_lens, slots)
