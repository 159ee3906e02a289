"""Variations on a problem, each as a recipe: probes, the parts of a split KV, and poisoned neighbours."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from attn_conformance.cases import features
from attn_conformance.cases.case import Case
from attn_conformance.cases.features.latent import v_within_k
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.recipes import Assignment, Recipe
from attn_conformance.cases.tensors import TORCH_DTYPES

PROBE_KEYS_PER_COLUMN = 8
MAX_PROBES = 8


def probe_slices(problem: Problem) -> list[tuple[int, int]]:
    """The key ranges to probe: few enough keys to a column of V that one wrong key shows in 16 bits."""
    # An fp8 P cannot tell 7 keys from 8, and neither can weights that a score_mod has made unequal.
    cannot_count = "q" in problem.fp8 or problem.options.get("score_mod") is not None
    per_column = 1 if cannot_count else PROBE_KEYS_PER_COLUMN
    keys = max(problem.kv_lens)
    width = per_column * problem.v.shape[2]
    starts = list(range(0, keys, width))
    # Each probe's output is kept until it is judged, so a huge one gets only the first and last keys.
    most = max(2, min(MAX_PROBES, 2**28 // max(1, problem.q.numel())))
    if len(starts) > most:
        starts = [starts[n * (len(starts) - 1) // (most - 1)] for n in range(most)]
    return [(start, min(start + width, keys)) for start in starts]


def one_hot(keys: int, columns: int, device: torch.device) -> Tensor:
    """Past one key a column the spread is uneven: an even one would hide the loss of a whole run of keys."""
    key = torch.arange(keys, device=device)[:, None]
    column = torch.arange(columns, device=device)
    return torch.where(key < columns, key, key * key * 40503 // 64 % 65521 % columns) == column


def counting(q: Tensor, v: Tensor, kv_lens: tuple[int, ...], *, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Q = 0, and V one-hot on keys start..stop of each sequence, so that the output counts the attended keys."""
    lengths = torch.tensor(kv_lens, device=v.device)
    starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths, output_size=len(v))
    key = torch.arange(len(v), device=v.device) - starts
    # A row of zeros at each end stands for the keys outside the range.
    marks = torch.nn.functional.pad(one_hot(stop - start, v.shape[2], v.device).to(v.dtype), (0, 0, 1, 1))
    return torch.zeros_like(q), marks[(key - start + 1).clamp(0, len(marks) - 1), None].expand_as(v)


def blank(x: Tensor) -> Tensor:
    return torch.zeros_like(x)


def probe(problem: Problem, start: int, stop: int, but_for: str = "") -> Recipe:
    """`but_for` is a keyword that keeps its value."""
    yield Assignment("q v", counting, "q", "v", "kv_lens", start=start, stop=stop)
    if problem.latent and problem.options.get("kv_format"):  # or the rest of K would set the scale of V
        yield Assignment("k", blank, "k")
    if problem.latent:
        yield Assignment("k v", v_within_k, "k", "v", kept_columns=0)
    for keyword, feature in features.BY_KEYWORD.items():
        if feature.neutral and keyword != but_for and problem.options.get(keyword) is not None:
            yield Assignment(keyword, feature.neutral, keyword)


def some_keys(
    k: Tensor, v: Tensor, kv_lens: tuple[int, ...], *, start: int, stop: int
) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    k, v = (x.unflatten(0, (len(kv_lens), kv_lens[0]))[:, start:stop].flatten(0, 1) for x in (k, v))
    return k, v, (stop - start,) * len(kv_lens)


def some_columns(x: Tensor, *, start: int, stop: int) -> Tensor:
    return x[..., start:stop].contiguous()


def part_recipe(problem: Problem, number: int) -> Recipe:
    assert problem.parts is not None
    keys = {"start": sum(problem.parts[:number]), "stop": sum(problem.parts[: number + 1])}
    yield Assignment("k v kv_lens", some_keys, "k", "v", "kv_lens", **keys)
    for name, x in problem.options.items():
        if isinstance(x, Tensor) and x.ndim == 4:
            yield Assignment(name, some_columns, name, **keys)


def parts(problem: Problem) -> Iterator[Problem]:
    """The same queries against each part of a split KV."""
    count = len(problem.parts or ())
    off = {keyword: None for keyword, feature in features.BY_KEYWORD.items() if feature.last_part_only}
    for number in range(count):
        part = problem.changed(part_recipe(problem, number))
        options = part.options if number == count - 1 else {**part.options, **off, "causal": False}
        yield replace(part, options=options, parts=None)


def part_case(case: Case, number: int) -> Case:
    assert case.parts is not None
    off = {f.key: f.default for f in features.ALL if f.last_part_only and number < len(case.parts) - 1}
    off |= {f.key: f.default for f in features.ALL if f.only_with in off}
    return case.but(kv=(case.parts[number],) * case.batch, parts=None, learned=None, **off)


def poison_value(case: Case) -> float:
    return {"inf": math.inf, "huge": torch.finfo(TORCH_DTYPES[case.dtype]).max / 2}.get(case.poison or "", math.nan)


def in_odd_sequence(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """For each packed token, whether its sequence has an odd index."""
    return (torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)) % 2 == 1).to(device)[:, None, None]


def poisoned(k: Tensor, v: Tensor, kv_lens: tuple[int, ...], *, poison: float) -> tuple[Tensor, Tensor]:
    odd = in_odd_sequence(kv_lens, k.device)
    return k.masked_fill(odd, poison), v.masked_fill(odd, poison)


def poisoned_queries(x: Tensor, q_lens: tuple[int, ...], *, poison: float) -> Tensor:
    return x.masked_fill(in_odd_sequence(q_lens, x.device), poison)


def poisoned_neighbours(case: Case) -> Recipe:
    """Every second request holds poison, which must not reach the others."""
    poison = poison_value(case)
    yield Assignment("k v", poisoned, "k", "v", "kv_lens", poison=poison)
    if case.poison == "queries":
        yield Assignment("q", poisoned_queries, "q", "q_lens", poison=poison)
        yield Assignment("dout", poisoned_queries, "dout", "q_lens", poison=poison)
