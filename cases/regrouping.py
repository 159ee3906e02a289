"""The same requests in other calls: in another batch, or with only their last queries. Each is a recipe."""

import torch
from torch import Tensor

from attn_conformance.cases import features
from attn_conformance.cases.case import Case
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.recipes import Assignment, Recipe


def tokens_of_requests(lengths: tuple[int, ...], *, requests: tuple[int, ...]) -> Tensor:
    """The packed tokens of those requests, in that order."""
    each = torch.arange(sum(lengths)).split(lengths)
    return torch.cat([each[n] for n in requests])


def chosen(x: Tensor, lengths: tuple[int, ...], *, requests: tuple[int, ...]) -> Tensor:
    return x[tokens_of_requests(lengths, requests=requests).to(x.device)]


def lengths_of(lengths: tuple[int, ...], *, requests: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(lengths[n] for n in requests)


def planes_of(x: Tensor, q_lens: tuple[int, ...], kv_lens: tuple[int, ...], *, requests: tuple[int, ...]) -> Tensor:
    """A mask or bias, cut to the longest of the requests."""
    return (x if len(x) == 1 else x[list(requests)])[:, :, : max(q_lens), : max(kv_lens)].contiguous()


def lists_of(x: Tensor, q_lens: tuple[int, ...], *, requests: tuple[int, ...]) -> Tensor:
    return x[list(requests), : max(q_lens)].contiguous()


def batch(problem: Problem, requests: tuple[int, ...]) -> Recipe:
    yield Assignment("q", chosen, "q", "q_lens", requests=requests)
    yield from (Assignment(name, chosen, name, "kv_lens", requests=requests) for name in "kv")
    yield from (Assignment(name, lengths_of, name, requests=requests) for name in ("q_lens", "kv_lens"))
    for name, x in problem.options.items():
        if isinstance(x, Tensor) and features.AXES[name] == "bhqk":
            yield Assignment(name, planes_of, name, "q_lens", "kv_lens", requests=requests)
        elif isinstance(x, Tensor) and features.AXES[name] == "bq.":
            yield Assignment(name, lists_of, name, "q_lens", requests=requests)


def batch_case(case: Case, requests: tuple[int, ...]) -> Case:
    """Each request keeps its own padding."""
    changes = {}
    for key in ("q", "kv", "gaps", "qgaps", "leftpad"):
        if given := getattr(case, key):
            changes[key] = lengths_of(case.for_each(given), requests=requests)
    return case.but(**changes, parts=None)


def first_tokens(requests: tuple[int, ...]) -> Assignment:
    """For a script: where the queries of the other batch lie in the first."""
    return Assignment("tokens", tokens_of_requests, "q_lens", requests=requests)


def last_tokens(q_lens: tuple[int, ...]) -> Tensor:
    return torch.tensor(q_lens).cumsum(0) - 1


def decoding(q: Tensor, tokens: Tensor, *, causal: bool) -> tuple[Tensor, tuple[int, ...], bool, str]:
    return q[tokens.to(q.device)], (1,) * len(tokens), causal, "br"


def last_queries(decode: Case) -> Recipe:
    yield Assignment("tokens", last_tokens, "q_lens")
    yield Assignment("q q_lens causal align", decoding, "q", "tokens", causal=decode.causal)
