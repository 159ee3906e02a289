"""Packed sequences with their offsets, end to end or with unused tokens after each."""

from collections.abc import Collection, Mapping
from itertools import accumulate

import torch
from torch import Tensor

from attn_conformance.backends.layouts.packed import Layout, from_lse, int32, offsets, poisons_the_bias, to_lse
from attn_conformance.cases import Case
from attn_conformance.cases.recipes import Assignment, Recipe


def with_gaps(lengths: tuple[int, ...], *, gaps: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length + gaps[n % len(gaps)] for n, length in enumerate(lengths))


def used_slots(starts: Tensor, lengths: tuple[int, ...]) -> Tensor:
    """Where each packed token lies, given where each sequence starts."""
    counts = torch.tensor(lengths, dtype=torch.int64, device=starts.device)
    packed_starts = counts.cumsum(0) - counts
    shifts = (starts[: len(counts)] - packed_starts).repeat_interleave(counts, output_size=sum(lengths))
    return torch.arange(sum(lengths), device=starts.device) + shifts


def to_slots(x: Tensor, slots: Tensor, *, size: int, fill: float) -> Tensor:
    return x.new_full((size, *x.shape[1:]), fill, device=slots.device).index_copy_(0, slots, x.to(slots.device))


def from_slots(x: Tensor, slots: Tensor) -> Tensor:
    return x.detach()[slots]


def lse_to_slots(x: Tensor, slots: Tensor, *, size: int) -> Tensor:
    return to_lse(to_slots(x, slots, size=size, fill=0), slots.device, batch=())


def lse_from_slots(lse: Tensor, slots: Tensor) -> Tensor:
    return from_lse(lse)[slots]


def _rooms(case: Case) -> dict[str, tuple[int, ...]]:
    """For Q and for K, how many tokens lie from the start of each sequence to that of the next."""
    return {"q": with_gaps(case.q, gaps=case.qgaps or (0,)), "k": with_gaps(case.kv, gaps=case.gaps or (0,))}


class Varlen(Layout):
    name = "varlen"
    keywords = ("cu_seqlens_q", "max_seqlen_q", "max_seqlen_k", "cu_seqlens_k")
    required = ("cu_seqlens_k",)
    extras: Mapping[str, tuple[str, ...]] = {"qgaps": ("seqused_q",), "gaps": ("seqused_k",)}

    def __init__(self, gapped: Collection[str] = ()) -> None:
        """`gapped` holds "q" if Q has gaps, and "k" if K and V have."""
        self.gapped = gapped
        self.has_gaps = bool(gapped)

    def for_case(self, case: Case) -> Layout:
        gaps = {"q": case.qgaps, "k": case.gaps}
        layout = Varlen([side for side in gaps if gaps[side]])
        layout.has_gaps |= poisons_the_bias(case)
        return layout

    def query_shape(self, case: Case, width: int) -> tuple[int, ...]:
        return sum(case.q) + sum(case.for_each(case.qgaps)), case.heads, width

    def key_shape(self, case: Case, width: int) -> tuple[int, ...]:
        return sum(case.kv) + sum(case.for_each(case.gaps)), case.kv_heads, width

    def indices(self, case: Case) -> Recipe:
        for side, lengths, gaps in (("q", "q_lens", case.qgaps), ("k", "kv_lens", case.gaps)):
            if not gaps:
                yield Assignment(f"cu_seqlens_{side}", offsets, lengths, "device")
                continue
            yield Assignment(f"{side}_rooms", with_gaps, lengths, gaps=gaps)
            yield Assignment(f"cu_seqlens_{side}", offsets, f"{side}_rooms", "device")
            yield Assignment(f"seqused_{side}", int32, lengths, "device")
            yield Assignment(f"{side}_slots", used_slots, f"cu_seqlens_{side}", lengths)

    def numbers(self, case: Case) -> dict[str, int | None]:
        return {f"max_seqlen_{side}": max(rooms) for side, rooms in _rooms(case).items()}

    def other_lengths(self, case: Case) -> dict[str, tuple[int, ...]]:
        if self.gapped:
            return {"seqused_k": tuple((kv + 1) // 2 for kv in case.kv)} if case.gaps else {}
        lengths = {"cu_seqlens_q": case.q, "cu_seqlens_k": case.kv}
        return {name: (0, *accumulate(reversed(x))) for name, x in lengths.items() if x != x[::-1]}

    def _put(self, side: str, target: str, source: str, case: Case, fill: float) -> Assignment:
        if side not in self.gapped:
            return super().put_queries(target, source, case)
        return Assignment(target, to_slots, source, f"{side}_slots", size=sum(_rooms(case)[side]), fill=fill)

    def put_queries(self, target: str, source: str, case: Case, fill: float = 0.0) -> Assignment:
        return self._put("q", target, source, case, fill)

    def put_keys(self, name: str, case: Case, fill: float) -> Recipe:
        yield self._put("k", f"{name}_in", name, case, fill)

    def put_lse(self, target: str, source: str, case: Case) -> Assignment:
        if "q" not in self.gapped:
            return super().put_lse(target, source, case)
        return Assignment(target, lse_to_slots, source, "q_slots", size=sum(_rooms(case)["q"]))

    def _take(self, side: str, name: str) -> Assignment:
        if side not in self.gapped:
            return super().take_queries(name)
        return Assignment(name, from_slots, name, f"{side}_slots")

    def take_queries(self, name: str) -> Assignment:
        return self._take("q", name)

    def take_keys(self, name: str) -> Assignment:
        return self._take("k", name)

    def take_lse(self, name: str) -> Assignment:
        return Assignment(name, lse_from_slots, name, "q_slots") if "q" in self.gapped else super().take_lse(name)
