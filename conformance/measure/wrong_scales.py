"""Hypotheses for a kernel that gives the codes of a stored format the wrong scales."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from attn_conformance.cases import encodings
from attn_conformance.cases.encodings import ENCODINGS, Quantised
from attn_conformance.cases.kv_formats import FORMATS
from attn_conformance.cases.problem import Problem
from attn_conformance.features.kv_format import attended
from attn_conformance.features.meaning import Hypothesis
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.misses import Miss
from attn_conformance.measure.sizes import norms

_SMALLEST_ERROR = 0.02  # a wrong scale that moves no row by this much cannot be told from other small faults
_LEFT_OVER = 0.2  # of the worst row's error, by a hypothesis that is worth trying on every row
_MOST_ELEMENTS = 2**23  # of K: each hypothesis that passes on one row makes a copy of it
_BLOCKS = (128, 64, 32, 16)


class _Slip(NamedTuple):
    id: str
    words: str  # complete "the scale is"
    scales: Callable[[Tensor], Tensor]  # from those of one sequence, which are [keys, heads, blocks, 1]


def _taking(axis: int, source: Callable[[Tensor, int], Tensor]) -> Callable[[Tensor], Tensor]:
    """`source` gives the place whose scale each place gets, from all the places and their number."""

    def scales(own: Tensor) -> Tensor:
        count = own.shape[axis]
        places = source(torch.arange(count, device=own.device), count)
        return own.index_select(axis, places.clamp(0, max(count - 1, 0)))

    return scales


def _slips(scales: Tensor, page: int | None) -> Iterator[_Slip]:
    yield _Slip("kv-scale-ignored", "ignored", torch.ones_like)
    sources: dict[str, Callable[[Tensor, int], Tensor]] = {
        "first": lambda place, count: place * 0,
        "last": lambda place, count: place * 0 + count - 1,
        "previous": lambda place, count: (place - 1) % max(count, 1),
        "next": lambda place, count: (place + 1) % max(count, 1),
        "preceding": lambda place, count: place - 1,  # which does not wrap round
        "following": lambda place, count: place + 1,
        "neighbouring": lambda place, count: place ^ 1,
        "opposite": lambda place, count: count - 1 - place,
    }
    for axis, noun in ((2, "block"), (1, "head"), (0, "token")):
        if scales.shape[axis] > 1:
            for which, source in sources.items():
                yield _Slip(f"kv-scale-other-{noun}", f"the {which} {noun}'s", _taking(axis, source))
    for size in dict.fromkeys((page or 16, 16, 32, 64, 128)):
        words = f"that of the first token of its {size}"
        yield _Slip("kv-scale-other-token", words, _taking(0, lambda place, count, n=size: place // n * n))  # type: ignore[misc]


def _by_largest(values: Tensor) -> Quantised | None:
    """A user's format most likely gives a block's largest magnitude its largest code. Finds the block and the code."""
    width = values.shape[-1]
    for block in (width, *(size for size in _BLOCKS if size < width and width % size == 0)):
        blocks = encodings.in_blocks(values, block)
        for largest, nearest in ((7, torch.round), (8, torch.round), (127, torch.round), (448, encodings.nearest_e4m3)):
            scales = encodings.largest_over(blocks, largest)
            codes = blocks * encodings.reciprocal(scales)
            if torch.allclose(nearest(codes.clone()), codes, rtol=1e-3, atol=1e-3):
                return codes, scales
    return None


class _Stored:
    """One of K and V, in codes and scales."""

    def __init__(self, problem: Problem, values: Tensor) -> None:
        self.values = values.float()
        self._lengths = problem.kv_lens
        encoding = ENCODINGS.get(problem.options["kv_format"])
        # Encoding decoded values finds their scales again.
        self.split = encoding.quantise(values) if encoding and encoding.quantise else _by_largest(self.values)

    @cached_property
    def scales(self) -> Tensor:
        assert self.split is not None
        return self.split[1]

    def slipped(self, slip: _Slip) -> Tensor:
        return self.under(torch.cat([slip.scales(own) for own in self.scales.split(self._lengths)]))

    def under(self, scales: Tensor) -> Tensor:
        assert self.split is not None
        scaled = (self.split[0] * scales).flatten(-2)
        return torch.cat([scaled, self.values[..., scaled.shape[-1] :]], -1)


def _misreadings(problem: Problem) -> Iterator[tuple[str, str, Tensor, Tensor]]:
    """A diagnosis, its sentence, and K and V as a kernel would then have read them."""
    keys, values = attended(problem, problem.k, problem.v)
    k = _Stored(problem, keys)
    v = k if problem.latent else _Stored(problem, values)
    if k.split is None or v.split is None:
        return
    width = values.shape[-1]
    for slip in _slips(k.scales if k.scales.shape[2] >= v.scales.shape[2] else v.scales, problem.page):
        wrong_k = k.slipped(slip)
        wrong_v = v.slipped(slip)[..., :width]
        yield slip.id, f"each scale of K and V is {slip.words}", wrong_k, wrong_v
        yield slip.id, f"each scale of K is {slip.words}", wrong_k, values
        yield slip.id, f"each scale of V is {slip.words}", keys, wrong_v
    if v is not k and k.scales.shape == v.scales.shape:
        yield "kv-scales-swapped", "the scales of K and V are swapped", k.under(v.scales), v.under(k.scales)
        yield "kv-scales-swapped", "V gets the scales of K", keys, v.under(k.scales)
        yield "kv-scales-swapped", "K gets the scales of V", k.under(v.scales), values


def hypotheses(comparison: Comparison, miss: Miss | None) -> Iterator[Hypothesis]:
    """Those that explain the output's worst row. The best come first. There are many, and one row is cheap to try."""
    problem = comparison.problem
    name = problem.options.get("kv_format")
    if miss is None or name is None or not FORMATS[name].is_scaled or problem.k.numel() > _MOST_ELEMENTS:
        return
    got = comparison.got["out"]
    errors = norms(got - comparison.right["out"]).nan_to_num_(0, 0, 0)
    token, head = divmod(int(errors.argmax()), got.shape[1])
    if not errors[token, head] > _SMALLEST_ERROR * comparison.right["out"][token, head].norm():
        return
    section = comparison.section
    sequence, query = section.place_of_own("out", token)
    kv_head, member = divmod(head, problem.group)
    row = replace(section, sequences=range(sequence, sequence + 1), kv_heads=section.kv_heads[kv_head:][:1], only=query)
    found = []
    for diagnosis, sentence, k, v in _misreadings(problem):
        misread = replace(problem, k=k, v=v, decoded=True)
        out, _ = Expected(replace(row, problem=misread)).forward()
        left_over = float((got[token, head] - out[0, member]).norm() / errors[token, head])
        if left_over < _LEFT_OVER:
            found.append((left_over, Hypothesis(diagnosis, sentence, counted=False, problem=misread)))
    found.sort(key=lambda each: each[0])
    yield from (hypothesis for left_over, hypothesis in found if left_over <= 2 * found[0][0])
