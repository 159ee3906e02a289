"""Batches of sequences that all have the same lengths."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from attn_conformance.backends.layouts.packed import Layout, private
from attn_conformance.cases import Case
from attn_conformance.cases.capabilities import BASIC
from attn_conformance.cases.recipes import Assignment


def to_batch(x: Tensor, device: Any, *, batch: int, head_axis: int) -> Tensor:
    return private(x.unflatten(0, (batch, len(x) // batch)).transpose(-2, head_axis), device)


def from_batch(x: Tensor, *, head_axis: int) -> Tensor:
    return x.detach().transpose(-2, head_axis).flatten(0, 1)


class Bshd(Layout):
    name = "bshd"
    mistaken_for = "bhsd"
    query_axes = "[B, Sq, Hq, D]"
    key_axes = "[B, Sk, Hkv, D]"
    lse_axes = "[B, Hq, Sq]"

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

    def put_queries(self, target: str, source: str, case: Case, fill: float = 0.0) -> Assignment:
        return Assignment(target, to_batch, source, "device", batch=case.batch, head_axis=self.head_axis)

    def take_queries(self, name: str) -> Assignment:
        return Assignment(name, from_batch, name, head_axis=self.head_axis)


class Bhsd(Bshd):
    name = "bhsd"
    mistaken_for = "bshd"
    head_axis = -3
    query_axes = "[B, Hq, Sq, D]"
    key_axes = "[B, Hkv, Sk, D]"
