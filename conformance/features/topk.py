"""A query sees the keys that it lists. An entry that is no key of its sequence, such as -1, is padding."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attn_conformance.blocks import Block
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.features.meaning import Asked, Hypothesis, Meaning, Shape


def _counts(lists: Tensor, keys: slice) -> Tensor:
    """How often each of those keys is listed, as [B, 1, rows, keys]."""
    width = keys.stop - keys.start
    # A column on each side takes the entries that lie outside.
    places = (lists.long() - keys.start + 1).clamp_(0, width + 1)
    counts = places.new_zeros(*lists.shape[:2], width + 2, dtype=torch.float32)
    return counts.scatter_add_(2, places, counts.new_ones(()).expand_as(places))[:, None, :, 1:-1]


def _padding_read_as(key: int) -> dict[str, Any]:
    """A key that is read several times has that many times its weight."""

    def bias(own: Asked) -> Tensor:
        lists = own.options["indices"]
        given = own.options.get("bias")
        read = lists.masked_fill(lists < 0, key % max(1, own.keys))
        weights = _counts(read, slice(0, own.keys)).log()
        return weights if given is None else weights + given

    return {"indices": None, "bias": bias}


def _before_padding(own: Asked) -> Tensor:
    lists = own.options["indices"]
    return lists.masked_fill((lists < 0).cumsum(2) > 0, -1)


class Topk(Meaning):
    hides = True

    def validate(self, shape: Shape) -> None:
        x = self.value
        batch, _, queries, keys = shape
        if not isinstance(x, Tensor) or x.dtype not in (torch.int32, torch.int64):
            raise InputError(f"indices must be a tensor of int32 or int64, not {getattr(x, 'dtype', type(x).__name__)}")
        if x.ndim != 3 or x.shape[:2] != (batch, queries):
            raise InputError(f"indices must be [B, Sq, K] = ({batch}, {queries}, K), not {tuple(x.shape)}")
        ordered = x.sort(2).values
        is_key = (ordered >= 0) & (ordered < keys)
        twice = (ordered[..., 1:] == ordered[..., :-1]) & is_key[..., 1:]
        if twice.any():
            sequence, query, place = twice.nonzero()[0].tolist()
            said = f"indices[{sequence}, {query}] lists key {int(ordered[sequence, query, place])} twice"
            raise InputError(f"{said}; kernels differ on what that means, so pad the list with -1")

    def keeps(self, block: Block) -> Tensor:
        return _counts(self.value[:, block.rows], block.keys) > 0

    def planes(self) -> tuple[int, ...]:
        return len(self.value), 1

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        yield Hypothesis("indices-ignored", "indices ignored: keys that are not listed are seen", {"indices": None})
        for key, which in ((0, "first"), (-1, "last")):
            sentence = f"the padding -1 is read as the {which} key"
            yield Hypothesis(
                "indices-padding-read", sentence, _padding_read_as(key), counted=False, unless="indices-ignored"
            )
        yield Hypothesis("indices-cut-at-padding", "a list is read up to its first -1", {"indices": _before_padding})

    def script_hidden(self) -> str:
        return "(indices[n, rows, :, None] != key).all(1)"


MEANING = Topk
