"""Attention in float64, forward and backward, for sequences of one shape.

It walks the queries in blocks and visits only the keys that a block can reach, so memory is linear in length.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from attn_conformance.blocks import Block, add_per_key, per_query, share
from attn_conformance.features.meaning import Inputs, Meaning
from attn_conformance.visibility import Visibility


def widened(x: Tensor) -> Tensor:
    """[B, S, H, D] of any float dtype, to float64 [B, H, S, D]."""
    return x.transpose(1, 2).to(torch.float64, memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Attention:
    """q is float64 [B, Hq, rows, D]; k and v are [B, Hkv, Sk, D]."""

    q: Tensor
    k: Tensor
    v: Tensor
    visibility: Visibility
    hidden_logit: float | None = None  # for a hypothesis: hidden keys are attended to, with this logit
    dots: Callable[[Tensor, Tensor], Tensor] | None = None  # for a hypothesis: the scaled product of Q and K.mT
    given: Inputs | None = None  # before features such as fp8 scales made q, k and v of them

    @classmethod
    def of(cls, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> "Attention":
        given = (q, k, v)
        inputs = given
        for meaning in visibility.meanings:
            inputs = meaning.inputs(inputs, visibility.position, visibility.queries)
        return cls(*inputs, visibility, given=given)

    def but(self, options: Mapping[str, Any], hidden_logit: float | None = None) -> "Attention":
        assert self.given is not None
        return replace(Attention.of(*self.given, self.visibility.but(**options)), hidden_logit=hidden_logit)

    @property
    def scale(self) -> float:
        return self.visibility.options["scale"]

    @cached_property
    def is_finite(self) -> bool:
        """If not, 0 x NaN would carry a key to the queries that do not see it, so hidden terms must be left out."""
        return bool((self.q.sum() + self.k.sum() + self.v.sum()).isfinite())

    @cached_property
    def glances(self) -> dict[float, float | None]:
        """What its budgets have seen of the logits' errors in a few rows, by the unit roundoff."""
        return {}

    def spans(self, roomy: bool = False) -> Iterator[tuple[slice, slice]]:
        """Roomy blocks are faster on a GPU, and cost nothing where every block is kept."""
        on_gpu = 2**27 if roomy else 2**25
        scores = on_gpu if self.q.is_cuda else 2**22
        visibility = self.visibility if self.hidden_logit is None else self.visibility.unmasked()
        return visibility.spans(scores // max(1, self.q.shape[:2].numel()))

    def blocks(self, roomy: bool = False) -> Iterator[Block]:
        for rows, keys in self.spans(roomy):
            block = self.block(rows, keys)
            block.out = self._output(block)
            yield block

    def _output(self, block: Block) -> Tensor:
        v = self.v[:, :, block.keys]
        if block.visible is None or self.is_finite:
            return per_query(block.weights, v)
        # The finite values go through the product, and each other kind is added where a visible key has it.
        block.probs.masked_fill_(~block.visible, 0)
        out = per_query(block.weights, _finite_part(v))
        seen = block.visible.expand_as(block.probs).double()
        for special, where in ((math.nan, v.isnan()), (math.inf, v.isposinf()), (-math.inf, v.isneginf())):
            out += torch.where(per_query(seen, where.double()) > 0, special, 0)
        return out

    def block(self, rows: slice, keys: slice) -> Block:
        """With its softmax over these keys alone, and no output yet."""
        block = self.visibility.block(rows, keys)
        self._softmax(block)
        gains = (meaning.gain(block) for meaning in self.visibility.meanings)
        block.gain = next((gain for gain in gains if gain is not None), None)
        return block

    def _softmax(self, block: Block) -> None:
        q = self.q[:, :, block.rows]
        k = self.k[:, :, block.keys].mT
        logits = self.dots(q, k) if self.dots else per_query(self.scale * q, k)
        for meaning in self.visibility.meanings:
            logits = meaning.logits(block, logits)
        if block.visible is not None:
            logits.masked_fill_(~block.visible, -math.inf if self.hidden_logit is None else self.hidden_logit)
        if self.hidden_logit is not None:
            block.visible = None
        probs = logits.softmax(-1)
        # The largest logit and its probability give the LSE without a second pass of exponentials.
        top, where = logits.max(-1, keepdim=True)
        lse = top - probs.gather(-1, where).log_()
        if block.visible is not None and self.visibility.masks:
            # Emptiness comes from the mask, never from a threshold on logits.
            empty = ~block.visible.any(-1, keepdim=True)
            if self.visibility.options.get("score_mod") is not None:  # which can have a threshold of its own
                empty = empty | (top == -math.inf)
            probs.masked_fill_(empty, 0)
            lse.masked_fill_(empty, -math.inf)
        block.logits = logits
        block.lse = self._normaliser(lse)
        block.probs = probs if block.lse is lse else probs.mul_(share(lse, block.lse))

    def _normaliser(self, lse: Tensor) -> Tensor:
        for meaning in self.visibility.meanings:
            lse = meaning.lse(lse)
        return lse

    def blank(self) -> tuple[Tensor, Tensor]:
        """The output and LSE if every row were empty."""
        lse = self._normaliser(self.q.new_full((*self.q.shape[:3], 1), -math.inf))
        return self.q.new_zeros(*self.q.shape[:3], self.v.shape[3]), lse

    def forward(self, blocks: Iterable[Block] | None = None) -> tuple[Tensor, Tensor]:
        out, lse = self.blank()
        for block in self.blocks() if blocks is None else blocks:
            out[:, :, block.rows] = block.out
            lse[:, :, block.rows] = block.lse
        return out, lse

    def backward(
        self, block: Block, dout: Tensor | None, dlse: Tensor | None, dq: Tensor, dk: Tensor, dv: Tensor | None = None
    ) -> Tensor:
        """Adds a block's share to dq, dk and dv, from its rows of dO and dLSE. Returns the gradient of its logits."""
        rows = block.rows
        keys = block.keys
        if dout is None:
            assert dlse is not None
            dlogits = block.probs * dlse
        else:
            delta = (dout * block.out).sum(-1, keepdim=True)
            dprobs = per_query(dout, self.v[:, :, keys].mT)
            if block.gain is not None:
                dprobs.mul_(block.gain)
            if dlse is not None:
                delta = delta - dlse
            dlogits = dprobs.sub_(delta).mul_(block.probs)
            assert dv is not None
            add_per_key(dv[:, :, keys], block.weights, dout)
        ddots = dlogits
        q = self.q[:, :, rows]
        k = self.k[:, :, keys]
        for meaning in reversed(self.visibility.meanings):
            ddots = meaning.backward(block, ddots)
        if block.visible is not None and not self.is_finite:
            # Where a visible q or k is not finite, the gradient of its logit is NaN already.
            ddots = ddots.masked_fill(~block.visible, 0)
            dlogits = dlogits.masked_fill(~block.visible, 0)
            q = _finite_part(q)
            k = _finite_part(k)
        dq[:, :, rows].add_(per_query(ddots, k), alpha=self.scale)
        add_per_key(dk[:, :, keys], ddots, q, self.scale)
        return dlogits

    def gradient_after(self, meaning: Meaning, block: Block, dlogits: Tensor) -> Tensor:
        """The gradient of the logits as `meaning` left them, given that of the last ones."""
        meanings = self.visibility.meanings
        for later in reversed(meanings[meanings.index(meaning) + 1 :]):
            dlogits = later.backward(block, dlogits)
        return dlogits


def _finite_part(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)
