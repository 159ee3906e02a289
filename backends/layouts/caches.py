"""K and V in a cache that has room to spare: a row of it for each sequence, or pages."""

import math
from collections.abc import Collection, Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.layouts.packed import Layout, int32, offsets
from attn_conformance.backends.storage import FAR
from attn_conformance.cases import Case
from attn_conformance.cases.features.freed import freed_keys
from attn_conformance.cases.ids import period
from attn_conformance.cases.recipes import Assignment, Recipe


def own_pages(kv_lens: tuple[int, ...], device: Any) -> Tensor:
    return torch.arange(len(kv_lens), dtype=torch.int32, device=device)[:, None]


def shuffled_pages(kv_lens: tuple[int, ...], device: Any, *, pages: int, page: int) -> Tensor:
    """A block table. Page 0 is free, and pads it."""
    needed = (torch.tensor(kv_lens)[:, None] + page - 1) // page
    column = torch.arange(max(1, int(needed.max())))
    in_order = needed.cumsum(0) - needed + column + 1
    # Multiplying by a step that shares no factor with the count visits every page once, and never page 0.
    step = next(n for n in count(max(1, pages * 5 // 8)) if math.gcd(n, pages) == 1)
    shuffled = in_order * step % pages
    return shuffled.masked_fill(column >= needed, 0).int().to(device)


def further_on(block_table: Tensor, *, pages: int) -> Tensor:
    return torch.where(block_table > 0, block_table + pages, block_table)


def sharing_pages(block_table: Tensor, *, pages: int) -> Tensor:
    block_table[1:, :pages] = block_table[0, :pages]
    return block_table


def with_leftovers(block_table: Tensor, kv_lens: tuple[int, ...], *, page: int, negative: bool) -> Tensor:
    """A wider table, whose unused entries hold -1, or else pages that are in use."""
    table = torch.nn.functional.pad(block_table, (0, 3)).cpu()
    used = torch.arange(table.shape[1]) * page < torch.tensor(kv_lens)[:, None]
    if negative:
        others = table.new_tensor([-1])
    elif used.any():
        others = table[used].flip(0)
    else:
        others = table.new_tensor([0])
    leftovers = others[torch.arange(table.numel()) % len(others)].view_as(table)
    return torch.where(used, table, leftovers).to(block_table.device)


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


def after_padding(slots: Tensor, cache_leftpad: Tensor, kv_lens: tuple[int, ...]) -> Tensor:
    return slots + cache_leftpad.repeat_interleave(torch.tensor(kv_lens, device=slots.device), output_size=len(slots))


def newest_keys(q_lens: tuple[int, ...], kv_lens: tuple[int, ...], device: Any) -> Tensor:
    """The packed keys that a call appends: the last of each sequence, one for each of its queries."""
    held = (torch.tensor(kv_lens) - torch.tensor(q_lens)).cumsum(0)
    return (torch.arange(sum(q_lens)) + held.repeat_interleave(torch.tensor(q_lens))).to(device)


def taken_out(cache: Tensor, slots: Tensor, newest: Tensor, *, fill: float) -> tuple[Tensor, Tensor]:
    """The cache before the newest keys are written, and those keys."""
    new = cache.flatten(0, 1)[slots[newest]]
    cache.flatten(0, 1).index_fill_(0, slots[newest], fill)
    return cache, new


def with_freed_pages(
    cache: Tensor, slots: Tensor, kv_lens: tuple[int, ...], *, keys: tuple[int, ...], fill: float
) -> Tensor:
    """The first `keys` of each sequence give way to `fill`."""
    for own, freed in zip(slots.split(kv_lens), keys, strict=True):
        cache.flatten(0, 1).index_fill_(0, own[:freed], fill)
    return cache


def whole_numbers(device: Any, *, values: tuple[int, ...], count: int) -> Tensor:
    """The values, repeated until there are `count`."""
    return int32(values, device).repeat(count // len(values) + 1)[:count].clone()


def uneven(lengths: tuple[int, ...], what: str) -> str | None:
    """For `declines`."""
    return f"takes the same number of {what} for every sequence" if len(set(lengths)) > 1 else None


def _pages_passed_over(case: Case, page: int) -> int:
    """Under `table=far`, as many as hold 2^31 elements of K, and of V."""
    elements = page * case.kv_heads * min(case.d, case.dv)
    return -(-FAR // elements) if case.table == "far" else 0


class Cache(Layout):
    """One long page for each sequence."""

    name = "cache"
    key_axes = "[B, capacity, Hkv, D]"
    has_gaps = True
    keywords: tuple[str, ...] = ("cu_seqlens_q", "max_seqlen_q", "max_seqlen_k", "kv_lens")
    extras: Mapping[str, tuple[str, ...]] = {"append": ("k_new", "v_new"), "leftpad": ("cache_leftpad",)}

    def declines(self, keywords: Collection[str], case: Case) -> str | None:
        if "cu_seqlens_q" not in keywords and (reason := uneven(case.q, "queries")):
            return reason
        if "kv_lens" not in keywords:
            return uneven(self._ends(case, case.kv), "keys")
        return None

    def paging(self, case: Case) -> dict[str, int]:
        longest = max(self._ends(case, case.kv))
        return {"pages": case.batch, "page": (longest // 64 + 1) * 64}

    def _ends(self, case: Case, lengths: tuple[int, ...]) -> tuple[int, ...]:
        """`kv_lens` counts the padding before the keys, as flash-attn's `cache_seqlens` does."""
        if not case.leftpad:
            return lengths
        return tuple(padding + length for padding, length in zip(case.for_each(case.leftpad), lengths, strict=True))

    def table(self, case: Case) -> Recipe:
        yield Assignment("block_table", own_pages, "kv_lens", "device")

    def key_shape(self, case: Case, width: int) -> tuple[int, ...]:
        paging = self.paging(case)
        return paging["pages"], paging["page"], case.kv_heads, width

    def indices(self, case: Case) -> Recipe:
        yield Assignment("cu_seqlens_q", offsets, "q_lens", "device")
        yield from self.table(case)
        yield Assignment("slots", key_slots, "block_table", "kv_lens", page=self.paging(case)["page"])
        if case.leftpad:
            yield Assignment("cache_leftpad", whole_numbers, "device", values=case.leftpad, count=case.batch)
            yield Assignment("slots", after_padding, "slots", "cache_leftpad", "kv_lens")
        if case.append:
            yield Assignment("newest", newest_keys, "q_lens", "kv_lens", "device")
        ends = self._ends(case, case.held)
        if ends == case.kv:
            yield Assignment("kv_lens_in", int32, "kv_lens", "device")
        else:
            yield Assignment("kv_lens_in", whole_numbers, "device", values=period(ends), count=case.batch)

    def numbers(self, case: Case) -> dict[str, int | None]:
        return super().numbers(case) | {"max_seqlen_k": max(self._ends(case, case.kv))}

    def other_lengths(self, case: Case) -> dict[str, tuple[int, ...]]:
        shorter = []
        for queries, held in zip(case.q, case.held, strict=True):
            # A sequence keeps its shared prefix, and a key for each query unless the call appends those.
            fewest = max(0 if case.append else queries, case.shared or 0)
            shorter.append(held - max(0, held - fewest) // 2)
        if tuple(shorter) == case.held:
            return {}
        return {"kv_lens": self._ends(case, tuple(shorter))}

    def put_keys(self, name: str, case: Case, fill: float) -> Recipe:
        yield Assignment(f"{name}_in", to_cache, name, "slots", **self.paging(case), fill=fill)
        if case.append:
            yield Assignment(f"{name}_in {name}_new", taken_out, f"{name}_in", "slots", "newest", fill=fill)

    def take_keys(self, name: str) -> Assignment:
        return Assignment(name, from_cache, name, "slots")


class Paged(Cache):
    name = "paged"
    key_axes = "[pages, page, Hkv, D]"
    keywords = (*Cache.keywords, "block_table")
    required = ("block_table", "kv_lens")
    extras: Mapping[str, tuple[str, ...]] = {"append": Cache.extras["append"], "shared": ("common_prefix_len",)}

    def __init__(self, usual_page: int = 16) -> None:
        self.usual_page = usual_page

    def features(self, keywords: Collection[str]) -> set[str]:
        taken = super().features(keywords) | {"page", "shared", "table"}
        # One that cannot tell whose the queries are decodes one for each sequence.
        if "cu_seqlens_q" not in keywords and "max_seqlen_q" not in keywords:
            taken.remove("prefill")
        return taken

    def with_page_sizes(self, sizes: tuple[int, ...] | None) -> Layout:
        return self if sizes is None or self.usual_page in sizes else Paged(sizes[0])

    def paging(self, case: Case) -> dict[str, int]:
        page = case.page or self.usual_page
        own = sum(-(-length // page) for length in case.kv) + 2
        return {"pages": _pages_passed_over(case, page) + own, "page": page}

    def table(self, case: Case) -> Recipe:
        paging = self.paging(case)
        page = paging["page"]
        passed_over = _pages_passed_over(case, page)
        pages = paging["pages"] - passed_over
        yield Assignment("block_table", shuffled_pages, "kv_lens", "device", pages=pages, page=page)
        if passed_over:
            yield Assignment("block_table", further_on, "block_table", pages=passed_over)
        if case.shared:
            yield Assignment("block_table", sharing_pages, "block_table", pages=case.shared // page)
        if case.table in ("stale", "negative"):
            negative = case.table == "negative"
            yield Assignment("block_table", with_leftovers, "block_table", "kv_lens", page=page, negative=negative)

    def put_keys(self, name: str, case: Case, fill: float) -> Recipe:
        yield from super().put_keys(name, case, fill)
        if case.freed:
            keys = freed_keys(case, self.paging(case)["page"])
            yield Assignment(f"{name}_in", with_freed_pages, f"{name}_in", "slots", "kv_lens", keys=keys, fill=fill)

    def numbers(self, case: Case) -> dict[str, int | None]:
        page = self.paging(case)["page"]
        in_whole_pages = (case.shared or 0) // page * page
        return super().numbers(case) | {"common_prefix_len": in_whole_pages or None}
