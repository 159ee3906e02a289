"""A context-parallel kernel, called as if it took whole tensors. Repro scripts copy all of this."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.call import Miswired
from attn_conformance.backends.ranks.group import Group
from attn_conformance.cases.shards import tokens_of


@cache
def groups() -> dict[Any, Group]:
    return {}


class Sharding:
    def __init__(self, ranks: int, split: str, layout: str) -> None:
        self.ranks = ranks
        self.split = split
        # Of the tokens: in Q and the output, and in the LSE.
        self.axes = {"bshd": 1, "bhsd": 2, "varlen": 0}[layout], -1

    def positions(self, length: int, like: Tensor) -> list[Tensor]:
        each = (tokens_of(rank, self.ranks, self.split, length) for rank in range(self.ranks))
        return [torch.tensor(tokens, dtype=torch.int64, device=like.device) for tokens in each]

    def shared_out(self, x: Tensor | None, axis: int) -> list[Any]:
        if x is None:
            return [None] * self.ranks
        return [x.detach().index_select(axis, tokens) for tokens in self.positions(x.shape[axis], x)]

    def joined(self, shards: list[Tensor], axis: int) -> Tensor:
        whole = torch.cat([x.detach() for x in shards], axis)
        return whole.index_select(axis, torch.cat(self.positions(whole.shape[axis], whole)).argsort())

    def check(self, results: list[list[Any]], q: Tensor) -> None:
        """Only as far as joining needs. The whole is checked as any kernel's results are."""
        tokens = q.shape[self.axes[0]] // self.ranks
        forms = [[(tuple(x.shape), x.dtype) if isinstance(x, Tensor) else type(x) for x in each] for each in results]
        for rank, each in enumerate(results):
            if not 1 <= len(each) <= 2 or not all(isinstance(x, Tensor) for x in each):
                raise Miswired(f"rank {rank} must return the tensors (out, lse), or out alone")
            for name, x, axis in zip(("output", "LSE"), each, self.axes, strict=False):
                if x.ndim <= max(axis, 0) or x.shape[axis] != tokens:
                    raise Miswired(
                        f"rank {rank}'s {name} has shape {tuple(x.shape)}, and the rank has {tokens} queries"
                    )
            if forms[rank] != forms[0]:
                raise Miswired(f"rank {rank} returned {forms[rank]}, and rank 0 returned {forms[0]}")


class OnRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, sharding: Sharding, options: dict[str, Any], *inputs: Tensor) -> Any:
        axis = sharding.axes[0]
        by_input = [sharding.shared_out(x, axis) for x in inputs]
        shards = [[x.requires_grad_(inputs[0].requires_grad) for x in own] for own in zip(*by_input, strict=True)]
        group.calls += 1
        ctx.call = group, sharding, group.calls, inputs[0].device
        ctx.set_materialize_grads(False)
        weakref.finalize(ctx, group.forgotten.append, group.calls)
        answers = group.ask(group.calls, shards, options, inputs[0].device)

        # So that a write to an input is seen, as it is without ranks.
        changes = [changed for _, changed in answers]
        for name, x, sent in zip("qkv", inputs, by_input, strict=True):
            if any(name in changed for changed in changes):
                now = [changed.get(name, own) for changed, own in zip(changes, sent, strict=True)]
                x.data.copy_(sharding.joined(now, axis))
        for changed in changes:
            for name in changed.keys() & options.keys():
                options[name].data.copy_(changed[name])

        results = [each[:1] if each[1:] == [None] else each for each, _ in answers]
        sharding.check(results, inputs[0])
        by_result = [list(each) for each in zip(*results, strict=True)]
        whole = [sharding.joined(each, axis) for each, axis in zip(by_result, sharding.axes, strict=False)]
        detached = [x for x, each in zip(whole, by_result, strict=True) if not any(own.requires_grad for own in each)]
        ctx.mark_non_differentiable(*detached)
        return tuple(whole)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        group, sharding, number, device = ctx.call
        by_result = [sharding.shared_out(x, axis) for x, axis in zip(upstream, sharding.axes, strict=False)]
        answers = group.ask(number, [list(own) for own in zip(*by_result, strict=True)], None, device)
        return None, None, None, *(sharding.joined(list(each), sharding.axes[0]) for each in zip(*answers, strict=True))


def across_ranks(function: Any, *, ranks: int, split: str, layout: str) -> Any:
    """The ranks are started at the first call, and again after one has failed."""

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        key = function, ranks, q.device.type
        if key not in groups() or not groups()[key].pids:
            groups()[key] = Group(*key)
        results = OnRanks.apply(groups()[key], Sharding(ranks, split, layout), options, q, k, v)
        return results if len(results) == 2 else results[0]

    return attend
