"""Layouts: how a problem's packed [T, H, D] tensors are placed in memory for a kernel, and how results are read back.

Each method gives an assignment, so that a call and its repro script do the same.
"""

import math
from collections.abc import Collection
from itertools import accumulate, count
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.shared import uneven
from attn_conformance.cases import Case
from attn_conformance.cases.capabilities import BASIC
from attn_conformance.cases.recipes import Assignment, Recipe


def private(x: Tensor, device: Any) -> Tensor:
    return x.to(device, copy=True, memory_format=torch.contiguous_format)


def as_is(x: Tensor) -> Tensor:
    return x.detach()


def offsets(lengths: tuple[int, ...], device: Any) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def to_lse(x: Tensor, device: Any, *, batch: tuple[int, ...]) -> Tensor:
    """[T, H, 1] to [H, T], or with a batch to [B, H, S]."""
    return x.view(*batch, len(x) // math.prod(batch), x.shape[1]).mT.to(device).contiguous()


def from_lse(lse: Tensor) -> Tensor:
    return lse.detach().mT.flatten(0, -2)[..., None]


class Layout:
    """Sequences end to end, as a problem has them. The other layouts say how they differ."""

    name = "varlen"
    query_axes, key_axes, lse_axes = "[Tq, Hq, D]", "[Tk, Hkv, D]", "[Hq, Tq]"
    keywords: tuple[str, ...] = ("cu_seqlens_q", "max_seqlen_q", "max_seqlen_k", "cu_seqlens_k")
    required: tuple[str, ...] = ("cu_seqlens_k",)  # without these a function cannot tell the sequences apart
    head_axis = -2
    mistaken_for = ""  # the layout that has the same axes in another order
    has_gaps = False  # its storage holds more than the problem's keys
    merges = False

    def features(self, keywords: Collection[str]) -> set[str]:
        """What a function with these keywords can be given, before its options are counted."""
        return {*BASIC, "ragged"}

    def declines(self, keywords: Collection[str], case: Case) -> str | None:
        return None

    def with_page_sizes(self, sizes: tuple[int, ...] | None) -> "Layout":
        return self

    def query_shape(self, case: Case, width: int) -> tuple[int, ...]:
        return sum(case.q), case.heads, width

    def key_shape(self, case: Case, width: int) -> tuple[int, ...]:
        return sum(case.kv), case.kv_heads, width

    def lse_shape(self, case: Case) -> tuple[int, ...]:
        return case.heads, sum(case.q)

    def indices(self, case: Case) -> Recipe:
        """The keywords that say where each sequence lies."""
        yield Assignment("cu_seqlens_q", offsets, "q_lens", "device")
        yield Assignment("cu_seqlens_k", offsets, "kv_lens", "device")

    def other_lengths(self, case: Case) -> dict[str, tuple[int, ...]]:
        """Other values for the index tensors, which fit the same storage and stay within the same longest lengths."""
        lengths = {"cu_seqlens_q": case.q, "cu_seqlens_k": case.kv}
        return {name: (0, *accumulate(reversed(x))) for name, x in lengths.items() if x != x[::-1]}

    def put_queries(self, target: str, source: str, case: Case) -> Assignment:
        return Assignment(target, private, source, "device")

    def put_keys(self, target: str, source: str, case: Case, fill: float) -> Assignment:
        return self.put_queries(target, source, case)

    def put_lse(self, target: str, source: str, case: Case) -> Assignment:
        return Assignment(target, to_lse, source, "device", batch=self.lse_shape(case)[:-2])

    def take_queries(self, name: str) -> Assignment:
        return Assignment(name, as_is, name)

    def take_keys(self, name: str) -> Assignment:
        return self.take_queries(name)

    def take_lse(self, name: str) -> Assignment:
        return Assignment(name, from_lse, name)


def to_batch(x: Tensor, device: Any, *, batch: int, head_axis: int) -> Tensor:
    return private(x.unflatten(0, (batch, len(x) // batch)).transpose(-2, head_axis), device)


def from_batch(x: Tensor, *, head_axis: int) -> Tensor:
    return x.detach().transpose(-2, head_axis).flatten(0, 1)


class Bshd(Layout):
    name, mistaken_for = "bshd", "bhsd"
    query_axes, key_axes, lse_axes = "[B, Sq, Hq, D]", "[B, Sk, Hkv, D]", "[B, Hq, Sq]"
    keywords = required = ()

    def features(self, keywords: Collection[str]) -> set[str]:
        return set(BASIC)

    def _shape(self, batch: int, length: int, heads: int, width: int) -> tuple[int, ...]:
        return (batch, length, heads, width) if self.head_axis == -2 else (batch, heads, length, width)

    def query_shape(self, case: Case, width: int) -> tuple[int, ...]:
        return self._shape(case.batch, case.q[0], case.heads, width)

    def key_shape(self, case: Case, width: int) -> tuple[int, ...]:
        return self._shape(case.batch, case.kv[0], case.kv_heads, width)

    def lse_shape(self, case: Case) -> tuple[int, ...]:
        return case.batch, case.heads, case.q[0]

    def indices(self, case: Case) -> Recipe:
        return ()

    def put_queries(self, target: str, source: str, case: Case) -> Assignment:
        return Assignment(target, to_batch, source, "device", batch=case.batch, head_axis=self.head_axis)

    def take_queries(self, name: str) -> Assignment:
        return Assignment(name, from_batch, name, head_axis=self.head_axis)


class Bhsd(Bshd):
    name, mistaken_for, head_axis = "bhsd", "bshd", -3
    query_axes, key_axes = "[B, Hq, Sq, D]", "[B, Hkv, Sk, D]"


def int32(lengths: tuple[int, ...], device: Any) -> Tensor:
    return torch.tensor(lengths, dtype=torch.int32, device=device)


def own_pages(kv_lens: tuple[int, ...], device: Any) -> Tensor:
    return torch.arange(len(kv_lens), dtype=torch.int32, device=device)[:, None]


def shuffled_pages(kv_lens: tuple[int, ...], device: Any, *, pages: int, page: int) -> Tensor:
    """A block table. Page 0 is free, and pads it."""
    needed = (torch.tensor(kv_lens)[:, None] + page - 1) // page
    step = next(n for n in count(max(1, pages * 5 // 8)) if math.gcd(n, pages) == 1)
    column = torch.arange(max(1, int(needed.max())))
    return ((needed.cumsum(0) - needed + column + 1) * step % pages * (column < needed)).int().to(device)


def key_slots(block_table: Tensor, kv_lens: tuple[int, ...], *, page: int) -> Tensor:
    """Where each packed key lies in a cache whose pages are laid end to end."""
    lengths = torch.tensor(kv_lens, device=block_table.device)
    sequence = torch.repeat_interleave(lengths, output_size=sum(kv_lens))
    key = torch.arange(len(sequence), device=lengths.device) - (lengths.cumsum(0) - lengths)[sequence]
    return block_table[sequence, key // page].long() * page + key % page


def to_cache(x: Tensor, slots: Tensor, *, pages: int, page: int, fill: float) -> Tensor:
    cache = x.new_full((pages * page, *x.shape[1:]), fill, device=slots.device)
    return cache.index_copy_(0, slots, x.to(slots.device)).unflatten(0, (pages, page))


def from_cache(cache: Tensor, slots: Tensor) -> Tensor:
    return cache.flatten(0, 1)[slots]


class Cache(Layout):
    """One long page for each sequence."""

    name, key_axes, has_gaps = "cache", "[B, capacity, Hkv, D]", True
    keywords: tuple[str, ...] = ("cu_seqlens_q", "max_seqlen_q", "max_seqlen_k", "kv_lens")
    required: tuple[str, ...] = ()

    def declines(self, keywords: Collection[str], case: Case) -> str | None:
        queries = None if "cu_seqlens_q" in keywords else uneven(case.q, "queries")
        return queries or (None if "kv_lens" in keywords else uneven(case.kv, "keys"))

    def paging(self, case: Case) -> dict[str, int]:
        return {"pages": case.batch, "page": (max(case.kv) // 64 + 1) * 64}

    def table(self, case: Case) -> Assignment:
        return Assignment("block_table", own_pages, "kv_lens", "device")

    def key_shape(self, case: Case, width: int) -> tuple[int, ...]:
        return *self.paging(case).values(), case.kv_heads, width

    def indices(self, case: Case) -> Recipe:
        yield Assignment("cu_seqlens_q", offsets, "q_lens", "device")
        yield self.table(case)
        yield Assignment("slots", key_slots, "block_table", "kv_lens", page=self.paging(case)["page"])
        yield Assignment("kv_lens_in", int32, "kv_lens", "device")

    def other_lengths(self, case: Case) -> dict[str, tuple[int, ...]]:
        shorter = tuple(kv - max(0, kv - q) // 2 for q, kv in zip(case.q, case.kv, strict=True))
        return {"kv_lens": shorter} if shorter != case.kv else {}

    def put_keys(self, target: str, source: str, case: Case, fill: float) -> Assignment:
        return Assignment(target, to_cache, source, "slots", **self.paging(case), fill=fill)

    def take_keys(self, name: str) -> Assignment:
        return Assignment(name, from_cache, name, "slots")


class Paged(Cache):
    name, key_axes = "paged", "[pages, page, Hkv, D]"
    keywords, required = (*Cache.keywords, "block_table"), ("block_table", "kv_lens")

    def __init__(self, usual_page: int = 16) -> None:
        self.usual_page = usual_page

    def features(self, keywords: Collection[str]) -> set[str]:
        # One that cannot tell whose the queries are decodes one for each sequence.
        decodes = {"cu_seqlens_q", "max_seqlen_q"}.isdisjoint(keywords)
        return {*BASIC, "ragged", "page"} - ({"prefill"} if decodes else set())

    def with_page_sizes(self, sizes: tuple[int, ...] | None) -> Layout:
        return self if sizes is None or self.usual_page in sizes else Paged(sizes[0])

    def paging(self, case: Case) -> dict[str, int]:
        page = case.page or self.usual_page
        return {"pages": sum(-(-length // page) for length in case.kv) + 2, "page": page}

    def table(self, case: Case) -> Assignment:
        return Assignment("block_table", shuffled_pages, "kv_lens", "device", **self.paging(case))


def to_states(outs: Tensor, lses: Tensor, device: Any, dtype: Any, *, base: float) -> tuple[Tensor, Tensor]:
    """[parts, T, H, Dv] in the inputs' dtype, and [parts, T, H] in float32."""
    return private(outs.to(dtype), device), private((lses[..., 0] / math.log(base)).float(), device)


class States(Layout):
    """A merge op is given the right state of each part of a split KV, in place of Q, K and V."""

    name, merges = "states", True
    keywords = required = ()

    def features(self, keywords: Collection[str]) -> set[str]:
        # The states are finished, so any of these may have produced them.
        return {*BASIC, "causal", "scale", "softcap", "sinks", "mask", "bias"}


LAYOUTS = {layout.name: layout for layout in (Bshd(), Bhsd(), Layout(), Paged(), Cache(), States())}
