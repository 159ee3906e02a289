"""`Layout`: sequences end to end, as a problem has them. Each layout says how it differs from that."""

import math
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attn_conformance.cases import Case
from attn_conformance.cases.capabilities import BASIC
from attn_conformance.cases.recipes import Assignment, Recipe


def private(x: Tensor, device: Any) -> Tensor:
    return x.to(device, copy=True, memory_format=torch.contiguous_format)


def as_is(x: Tensor) -> Tensor:
    return x.detach()


def int32(lengths: tuple[int, ...], device: Any) -> Tensor:
    return torch.tensor(lengths, dtype=torch.int32, device=device)


def offsets(lengths: tuple[int, ...], device: Any) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def to_lse(x: Tensor, device: Any, *, batch: tuple[int, ...]) -> Tensor:
    """[T, H, 1] to [H, T], or with a batch to [B, H, S]."""
    return x.view(*batch, len(x) // math.prod(batch), x.shape[1]).mT.to(device).contiguous()


def from_lse(lse: Tensor) -> Tensor:
    return lse.detach().mT.flatten(0, -2)[..., None]


def poisons_the_bias(case: Case) -> bool:
    """A ragged batch's bias has corners that no sequence owns."""
    return bool(case.poison and case.bias and case.ragged)


class Layout:
    name: str
    query_axes = "[Tq, Hq, D]"
    key_axes = "[Tk, Hkv, D]"
    lse_axes = "[Hq, Tq]"
    keywords: tuple[str, ...] = ()
    required: tuple[str, ...] = ()  # without these a function cannot tell the sequences apart
    # Keywords that are None unless a case asks for them, in groups that go together, by the feature that each takes.
    extras: Mapping[str, tuple[str, ...]] = {}
    head_axis = -2
    mistaken_for = ""  # the layout that has the same axes in another order
    has_gaps = False  # its storage holds more than the problem's tokens
    merges = False

    @property
    def all_keywords(self) -> tuple[str, ...]:
        return *self.keywords, *(keyword for group in self.extras.values() for keyword in group)

    def features(self, keywords: Collection[str]) -> set[str]:
        """What a function with these keywords can be given, before its options are counted."""
        named = [feature for feature, group in self.extras.items() if group[0] in keywords]
        return {*BASIC, "ragged", *named}

    def declines(self, keywords: Collection[str], case: Case) -> str | None:
        return None

    def with_page_sizes(self, sizes: tuple[int, ...] | None) -> "Layout":
        return self

    def for_case(self, case: Case) -> "Layout":
        return self

    def query_shape(self, case: Case, width: int) -> tuple[int, ...]:
        return sum(case.q), case.heads, width

    def key_shape(self, case: Case, width: int) -> tuple[int, ...]:
        return sum(case.kv), case.kv_heads, width

    def lse_shape(self, case: Case) -> tuple[int, ...]:
        return case.heads, self.query_shape(case, 1)[0]

    def indices(self, case: Case) -> Recipe:
        """The keywords that say where each sequence lies."""
        return ()

    def numbers(self, case: Case) -> dict[str, int | None]:
        """The keywords that are no tensors."""
        return {"max_seqlen_q": max(case.q), "max_seqlen_k": max(case.kv)}

    def other_lengths(self, case: Case) -> dict[str, tuple[int, ...]]:
        """Other values for the index tensors, which fit the same storage and stay within the same longest lengths."""
        return {}

    def put_queries(self, target: str, source: str, case: Case, fill: float = 0.0) -> Assignment:
        return Assignment(target, private, source, "device")

    def put_keys(self, name: str, case: Case, fill: float) -> Recipe:
        """Makes `k_in` of `k`, or `v_in` of `v`."""
        yield self.put_queries(f"{name}_in", name, case)

    def put_lse(self, target: str, source: str, case: Case) -> Assignment:
        return Assignment(target, to_lse, source, "device", batch=self.lse_shape(case)[:-2])

    def take_queries(self, name: str) -> Assignment:
        return Assignment(name, as_is, name)

    def take_keys(self, name: str) -> Assignment:
        return self.take_queries(name)

    def take_lse(self, name: str) -> Assignment:
        return Assignment(name, from_lse, name)
