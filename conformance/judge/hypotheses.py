"""Other problems that a kernel may have solved in place of the one asked. One hypothesis is one entry."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.cases import Case
from attn_conformance.judge.problems import pack
from attn_conformance.oracle import Attention


class Hypothesis(NamedTuple):
    id: str
    sentence: str
    change: Callable[[Attention], Attention]


class OtherLse(NamedTuple):
    """What a kernel with the right output may have returned as its LSE."""

    id: str
    sentence: str
    values: Tensor


def _with(**changes: Any) -> Callable[[Attention], Attention]:
    return lambda problem: replace(problem, **changes)


@dataclass(frozen=True)
class CappedAfterMask(Attention):
    """A hidden key's -inf goes through the tanh and comes out as -softcap."""

    def visible(self, rows: slice, keys: slice) -> None:
        return None

    def spans(self) -> Iterator[tuple[slice, slice]]:
        return replace(Attention(**vars(self)), causal=False, window=None).spans()

    def logits(self, rows: slice, keys: slice) -> tuple[Tensor, Tensor | None]:
        (logits, tanh), visible = super().logits(rows, keys), super().visible(rows, keys)
        assert self.softcap is not None
        return logits if visible is None else logits.masked_fill_(~visible, -self.softcap), tanh


def _interleave_kv_heads(problem: Attention, case: Case) -> Attention:
    heads = torch.arange(case.heads) % case.kv_heads * (case.heads // case.kv_heads)
    return replace(problem, k=problem.k[:, heads], v=problem.v[:, heads])


def _realign(problem: Attention, case: Case) -> Attention:
    return replace(problem, shift=0 if case.align == "br" else problem.k.shape[2] - problem.q.shape[2])


def _windows(case: Case) -> Iterator[Hypothesis]:
    assert case.window is not None
    left, right = case.window[0], None if case.causal else case.window[1]
    rest = "causal attention" if case.causal else "full attention"
    yield Hypothesis("window-ignored", f"window ignored: matches {rest}", _with(window=None))
    if left is not None and right is not None:
        yield Hypothesis("window-ignored", "the window's left side is ignored", _with(window=(None, right)))
        yield Hypothesis("window-ignored", "the window's right side is ignored", _with(window=(left, None)))
        yield Hypothesis("window-swapped", "the window's sides are swapped", _with(window=(right, left)))
    for more_left, more_right in ((1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1)):
        if (more_left and left is None) or (more_right and right is None):
            continue
        if left is not None and (case.causal or right is not None):
            asked = left + (right or 0) + 1
            sentence = f"window keeps {asked + more_left + more_right} keys, {asked} asked"
        else:
            sentence = f"window keeps one key {'more' if more_left + more_right > 0 else 'fewer'} than asked"
        window = (None if left is None else left + more_left, None if right is None else right + more_right)
        yield Hypothesis("window-off-by-one", sentence, _with(window=window))
    if not case.causal and (right is None or right > max(case.kv)):
        sentence = "the window's right side is cut to Sk, which hides keys when Sq > Sk"
        yield Hypothesis("window-clamped", sentence, _with(window=(left, max(case.kv))))


def hypotheses(case: Case) -> Iterator[Hypothesis]:
    if case.window:
        yield from _windows(case)
    if case.causal:
        left, right = case.window or (None, None)
        yield Hypothesis("causal-ignored", "causal ignored: later keys are attended to", _with(causal=False))
        for offset, sentence in ((1, "attends to the next key too"), (-1, "does not attend to its own position")):
            # For a lone query, losing its own position cannot be told from losing the last key.
            if max(case.q) > 1 and (offset < 0 or right != 0):
                change = _with(causal=False, window=(left, offset))
                yield Hypothesis("causal-off-by-one", f"each query {sentence}", change)
    if case.features & {"br", "tl"}:
        used, asked = ("top-left", "bottom-right") if case.align == "br" else ("bottom-right", "top-left")
        yield Hypothesis("causal-alignment", f"aligned {used}, {asked} asked", lambda p: _realign(p, case))
    if 1 < case.kv_heads < case.heads:
        sentence = "query head h reads KV head h % Hkv, not h // (Hq / Hkv)"
        yield Hypothesis("gqa-order", sentence, lambda problem: _interleave_kv_heads(problem, case))
    if case.softcap:
        yield Hypothesis("softcap-ignored", "softcap ignored: matches uncapped logits", _with(softcap=None))
        sentence = "softcap is applied after the mask, so hidden keys get the logit -softcap"
        yield Hypothesis("softcap-after-mask", sentence, lambda problem: CappedAfterMask(**vars(problem)))
    if case.scale is not None:
        yield Hypothesis("scale-ignored", "scale ignored: matches 1 / sqrt(d)", _with(scale=1 / math.sqrt(case.d)))
    yield Hypothesis("scale-ignored", "no scale is applied to the logits", _with(scale=1.0))
    if case.mask:
        yield Hypothesis("mask-ignored", "mask ignored: hidden keys are attended to", _with(mask=None))
    if case.bias:
        yield Hypothesis("bias-ignored", "bias ignored", _with(bias=None))
    if case.alibi:
        yield Hypothesis("alibi-ignored", "ALiBi slopes ignored", _with(alibi_slopes=None))
    if case.sinks:
        yield Hypothesis("sinks-ignored", "sinks ignored", _with(sinks=None))


def _alibi_shift(problem: Attention) -> Tensor:
    assert problem.alibi_slopes is not None
    position = torch.arange(problem.q.shape[2]).to(problem.q) + problem.shift
    return (problem.alibi_slopes[:, None] * position)[..., None].expand_as(problem.q[..., :1])


def other_lses(case: Case, problems: list[Attention], right: Tensor, base: str) -> Iterator[OtherLse]:
    if base == "e":
        yield OtherLse("lse-base-2", "LSE is base 2", right / math.log(2))
    else:
        yield OtherLse("lse-base-2", "LSE is declared base 2, and is the natural log", right * math.log(2))
    if case.sinks:
        alone = pack(replace(problem, sinks=None).forward()[1] for problem in problems)
        yield OtherLse("lse-without-sink", "the LSE leaves out the sink", alone)
    if case.alibi:
        shifted = right + pack(map(_alibi_shift, problems))
        yield OtherLse("lse-alibi-shift", "with ALiBi the LSE is high by slope x position", shifted)
    if not case.ragged:
        by_token = right.view(case.batch, case.heads, case.q[0]).mT.reshape(right.shape)
        yield OtherLse("lse-layout", "the LSE is stored as [Sq, H] and read as [H, Sq]", by_token)
