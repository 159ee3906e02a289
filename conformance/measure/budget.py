"""The error budget: how far from the oracle rounding alone can put each element. docs/budget.md derives it."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from attn_conformance.attention import Attention
from attn_conformance.blocks import Block, add_per_key, per_query
from attn_conformance.cases.problem import Results
from attn_conformance.cases.sampling import sample_rows
from attn_conformance.features.meaning import Meaning
from attn_conformance.measure.int8_budget import Int8Errors, Int8Terms
from attn_conformance.rounding import Arithmetic, Terms

ELEMENT_LIMIT = 2.0
RMS_LIMIT = 1.0
_MANY_LOGITS = 2**22
_ROWS_GLANCED_AT = 48
_LOGITS_GLANCED_AT = 2**23  # at a time
_GLANCE_ERROR = 2.0**-9  # the most that a few rows may show, and still stand for all
_FIRST_ORDER = 0.25  # up to this, exp(x) - 1 is x, to well within the limit
_WIDEST = 1e38  # finite, even at the limit, so that NaN is still outside it
# For the norm of one row. A row of a gradient can owe nearly all its error to one rounding, so it varies more.
ROW_LIMITS = {"out": 3.0, **dict.fromkeys(("dq", "dk", "dv", "dq_lse", "dk_lse"), 5.0)}


class _Weights(NamedTuple):
    """A block's probabilities and their errors, each raised to the budget's power."""

    probs: Tensor
    relative: Tensor
    underflow: Tensor  # what each may be off by, however small it is
    gain: Tensor | None
    b_probs: Tensor  # with the gain
    b_lse: Tensor
    reach: Tensor | None  # the most that each can be in a row whose logits can be off by more than 1, and else 0


class Budget(Terms):
    """Adds up the budget of each result that `right` has, block by block. `totals` holds the sums before the root.

    The names follow the formulas in docs/budget.md: `b_x` is the budget of x, `e` the relative error of an exponential,
    and `relative` that of a probability. Tensors of a block's size are changed in place wherever that is safe.
    """

    def __init__(
        self,
        attention: Attention,
        arithmetic: Arithmetic,
        *,
        power: int,
        right: Results,
        largest_q: Tensor | None = None,
    ) -> None:
        super().__init__(arithmetic, power=power, length=max(attention.visibility.queries, attention.visibility.keys))
        self.attention = attention
        self._arithmetic = arithmetic
        self.meanings = attention.visibility.meanings
        self.s = abs(attention.scale) ** power
        self.q = self.size(attention.q)
        self.k = self.size(attention.k)
        self.v = self.size(attention.v)
        self.int8 = Int8Terms(Int8Errors(attention, largest_q), self) if arithmetic.int8 else None
        if self.int8:
            self.q = self.int8.q
            self.k = self.int8.k
        self.group = self.q.shape[1] // self.k.shape[1]
        self.learned: tuple[Meaning, Tensor] | None = None  # an option, and where to add the budget of its gradient
        self._changing_logits = [each for each in self.meanings if type(each).logits is not Meaning.logits]
        self._dots_are_negligible = self._are_dots_negligible(arithmetic)
        # Only the corpus's own logits are known to keep enough of their digits.
        has_score_mod = attention.visibility.options.get("score_mod") is not None
        self._may_lose_rows = arithmetic.lined_up or (power == 1 and (arithmetic.int8 or has_score_mod))
        self.totals = {name: torch.zeros_like(x, dtype=torch.float32) for name, x in right.items()}
        self.totals["lse"] += self.g(0) * (1 + self.size(right["lse"]).nan_to_num_(posinf=0.0))  # of empty rows

    def _are_dots_negligible(self, arithmetic: Arithmetic) -> bool:
        """Whether no logit's error can reach u / 4. Leaving it out then halves the work, and tightens very little."""
        q = self.attention.q
        k = self.attention.k
        if not all(meaning.may_be_glanced_at for meaning in self._changing_logits):
            return False
        if self.us or self.stored or q.shape[:3].numel() * k.shape[2] < _MANY_LOGITS:
            return False
        largest = abs(self.attention.scale) * float(q.norm(dim=3).max() * k.norm(dim=3).max())
        return 2 * self.g(q.shape[3]) ** (1 / self.power) * largest <= arithmetic.u / 4

    def _probs(self, block: Block) -> Tensor:
        """The budget and sigma share one copy in float32."""
        if "probs" not in block.saved:
            block.saved["probs"] = block.probs.float()
        return block.saved["probs"] if self.power == 1 else block.saved["probs"].square()

    def add(self, block: Block, *, dout: Tensor | None, dlogits: Tensor | None, dlse: Tensor | None) -> None:
        """`dout` and `dlse` are the block's rows, and `dlogits` its dS for a loss on the output."""
        weights = self._weights(block)
        b_out = self._add_forward(block, weights)
        if dout is None or dlogits is None:
            return
        self._add_shares("dv", block, block.weights, dout)
        add_per_key(self.totals["dv"][:, :, block.keys], weights.b_probs, self.size(dout))
        # From here on `relative` is that of dS, which is rounded once more.
        weights.relative.add_(self.u)
        for meaning in self.meanings:
            if (more := meaning.gradient_error(self, block)) is not None:
                weights.relative.add_(more)
        self._add_output_loss(block, weights, b_out=b_out, dout=dout, dlogits=dlogits)
        if dlse is not None:
            size = self.size(dlse)
            b_dlogits = weights.probs * size * weights.relative
            b_dlogits.addcmul_(weights.underflow, size + self._underflow_floor())
            if weights.reach is not None:
                b_dlogits.addcmul_(weights.reach, size)
            self._add_qk("_lse", block, block.probs * dlse, b_dlogits)

    def _weights(self, block: Block) -> _Weights:
        probs = self._probs(block)
        underflow = self.underflow(block, probs)
        e, b_lse = self.probability_errors(block, probs, underflow)
        relative = e.add_(b_lse + self.g(self.length))
        if self.power == 1 and (self.us or (self.stored and relative.amax() > _FIRST_ORDER)):
            # Narrow scores can be off by more than 1, and then P grows by exp(error), though never past 1.
            grown = torch.minimum(relative.clamp(max=80).expm1_(), 1 / probs)
            relative = torch.maximum(relative, grown)
        reach = None
        if self._may_lose_rows and self._glance is None and b_lse.max() > 1:
            # Logits so large that they are off by more than 1 can give any weight to a key that has all but none.
            lost = b_lse > 1
            highest = (block.logits - block.lse).float().add_(relative)
            reach = highest.clamp_(max=0).exp_().nan_to_num_(0).mul_(lost)
            # No weight is more than 1, and `reach` covers all that it can gain. It can lose no more than itself.
            relative = torch.where(lost, relative.clamp(max=1), relative)
        b_probs = torch.addcmul(underflow, probs, relative)
        if self.stored:  # the roundings of V
            b_probs.add_(probs, alpha=2 * self.stored)
        if reach is not None:
            b_probs += reach
        gain = None if block.gain is None else self.size(block.gain)
        if gain is not None:
            b_probs.mul_(gain)
        return _Weights(
            probs=probs, relative=relative, underflow=underflow, gain=gain, b_probs=b_probs, b_lse=b_lse, reach=reach
        )

    def _add_forward(self, block: Block, weights: _Weights) -> Tensor:
        """Returns the budget of the block's output, before its last rounding."""
        b_out = per_query(weights.b_probs, self.v[:, :, block.keys])
        if self.largest_code:
            b_out += self.underflow_of_codes(block, weights.probs, weights.underflow)
        if self.int8:
            gained = weights.probs if weights.gain is None else weights.probs * weights.gain
            b_out += per_query(gained, self.int8.of_v[:, :, block.keys])
        self.totals["out"][:, :, block.rows] = b_out
        self.totals["lse"][:, :, block.rows] = weights.b_lse
        if self.power == 2 and self.us:
            # All the keys of a row meet the same rounded Q, and TF32 truncates them all toward zero, so this part
            # of the error does not average out over the keys.
            mean_key = self.size(per_query(block.probs, self.attention.k[:, :, block.keys]))
            shared = (self.q[:, :, block.rows] * mean_key).sqrt_().sum(-1, keepdim=True).square_()
            self.totals["lse"][:, :, block.rows] += self.us * self.s * shared
        if self.power == 2 and self.stored:  # dequantising can shrink all the keys alike, which acts as another scale
            mean_logit = torch.einsum("bhqk,bhqk->bhq", block.saved["probs"], block.saved["logits"])[..., None]
            self.totals["lse"][:, :, block.rows] += self.stored * self.size(mean_logit)
        if self.power == 2 and self.int8:
            self.totals["lse"][:, :, block.rows] += self.int8.of_lse(block)
        return b_out

    def _largest_weight(self, block: Block, probs: Tensor) -> Tensor:
        """Weights are rounded before they are normalised, beside the largest, which may be a sink's."""
        of_the_sink = self.size(1 - block.probs.sum(-1, keepdim=True))
        return torch.maximum(probs.amax(-1, keepdim=True), of_the_sink)

    def underflow_of_codes(self, block: Block, probs: Tensor, underflow: Tensor) -> Tensor:
        """A kernel may put V's scale on each weight, before the row is normalised, and round that for the codes."""
        return self.largest_code * self._largest_weight(block, probs) * underflow.sum(-1, keepdim=True)

    def _add_output_loss(
        self, block: Block, weights: _Weights, *, b_out: Tensor, dout: Tensor, dlogits: Tensor
    ) -> None:
        """To dQ, dK and any learned option. They all come from dS = P (dP - delta), where delta = rowsum(dO O)."""
        keys = block.keys
        size_of_dout = self.size(dout)
        dprobs = self.size(per_query(dout.float(), self.attention.v[:, :, keys].float().mT))
        b_delta = (size_of_dout * (b_out + self.u * self.size(block.out) + self.eta)).sum(-1, keepdim=True)
        per_product = self.g(self.v.shape[3]) + self.operands
        b_dprobs = per_query(per_product * size_of_dout, self.v[:, :, keys].mT)
        b_dprobs.add_(dprobs, alpha=self.us)
        if self.int8:
            b_dprobs += per_query(size_of_dout, self.int8.of_v[:, :, keys].mT)
        if weights.gain is not None:  # dP may be rounded before it is scaled, and after
            dprobs.mul_(weights.gain)
            b_dprobs.mul_(weights.gain).add_(dprobs, alpha=self.u)
        if weights.reach is not None:
            # Whatever such a row's weights are, its delta is an average of dP.
            largest = dprobs.amax(-1, keepdim=True)
            b_delta = torch.where(weights.b_lse > 1, torch.minimum(b_delta, 2 * largest), b_delta)
        b_dlogits = b_dprobs.add_(b_delta).mul_(weights.probs)
        if weights.reach is not None:
            b_dlogits.addcmul_(weights.reach, dprobs + largest)
        b_dlogits.addcmul_(weights.underflow, dprobs.add_(self._underflow_floor()))
        b_dlogits.addcmul_(self.size(dlogits), weights.relative)
        self._add_qk("", block, dlogits, b_dlogits)
        if self.learned is not None:
            meaning, total = self.learned
            delta = self.size((dout * block.out).sum(-1, keepdim=True))
            b_dlse = b_delta + delta * (weights.b_lse + self.u + self.g(self.length))
            meaning.add_gradient_error(self, total, block, self.through_logits(block, b_dlogits), b_dlse)

    def _underflow_floor(self) -> float:
        """P and s dS may each underflow. This is what the two cost dS, in units of what one loses."""
        smaller = max(meaning.gradient_underflow() for meaning in self.meanings) ** self.power
        return 1 + (smaller / self.s if self.s > 2.0**-60 else 0)

    def underflow(self, block: Block, probs: Tensor) -> Tensor:
        lost = self.q.new_full((1, 1, 1, 1), self.eta)
        lost = lost if block.visible is None else lost * block.visible
        if self.flush:
            lost = torch.minimum(probs, self.flush * self._largest_weight(block, probs)).add_(lost)
        return lost.expand(-1, -1, *block.probs.shape[2:])

    def probability_errors(
        self, block: Block, probs: Tensor | None = None, underflow: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The relative error of each exponential, and that of their sum, which is the error of the LSE."""
        probs = self._probs(block) if probs is None else probs
        underflow = self.underflow(block, probs) if underflow is None else underflow
        lse = self.size(block.lse).nan_to_num_(posinf=0.0)
        e = self._logit_error(block).add_(self.g(0) * (1 + lse) + self.u)
        if self.int8:
            e += self.int8.of_p
        # Without the dots, e is one number for each row.
        mean = (probs * e).sum(-1, keepdim=True) if self._glance is None else e * probs.sum(-1, keepdim=True)
        b_lse = mean + self.g(self.k.shape[2]) + underflow.sum(-1, keepdim=True)
        for meaning in self.meanings:
            if (more := meaning.lse_error(self, block, lse)) is not None:
                b_lse += more
        return e, b_lse

    @cached_property
    def _glance(self) -> float | None:
        """The error that stands for every logit's, if one does. With no change to the logits, that is none at all.

        Under a smooth `score_mod` it is twice what some rows show, if they are all but right.
        """
        if not self._dots_are_negligible:
            return None
        if not self._changing_logits:
            return 0.0
        # The budget and sigma share it.
        known = self.attention.glances
        if self._arithmetic.u not in known:
            known[self._arithmetic.u] = self._glance_at_some_rows()
        return known[self._arithmetic.u]

    def _glance_at_some_rows(self) -> float | None:
        attention = self.attention
        places = sample_rows(attention.q.shape[2], _ROWS_GLANCED_AT, kv_heads=attention.q.shape[2])
        some = replace(attention, q=attention.q[:, :, places], visibility=attention.visibility.of_some(places))
        budget = Budget(some, self._arithmetic, power=1, right={"lse": some.blank()[1]})
        worst = 0.0
        step = max(1, _LOGITS_GLANCED_AT // (some.q.shape[:2].numel() * some.k.shape[2]))
        for start in range(0, len(places), step):
            block = some.block(slice(start, min(start + step, len(places))), slice(0, some.k.shape[2]))
            errors = (block.probs * budget._each_logits_error(block)).sum(-1)
            worst = max(worst, float(errors.nan_to_num_(nan=math.inf).max()))
        return 2 * worst if worst <= _GLANCE_ERROR else None

    def _logit_error(self, block: Block) -> Tensor:
        if self._glance is None:
            return self._each_logits_error(block)
        if not self._changing_logits:
            return torch.zeros_like(block.lse, dtype=torch.float32)
        for meaning in self._changing_logits:
            meaning.note_glance(block, dot_error=self._arithmetic.u / 4, logit_error=self._glance / 2)
        # A row that was not looked at can have far larger logits, and its LSE tells how large.
        lse = self.size(block.lse).nan_to_num_(posinf=0.0)
        return lse.mul_(self.g(self.q.shape[3])).add_(self._glance**self.power)

    def _each_logits_error(self, block: Block) -> Tensor:
        per_product = self.g(self.q.shape[3]) + self.us + self.stored
        e = per_query(per_product * self.s * self.q[:, :, block.rows], self.k[:, :, block.keys].mT)
        if self.int8:
            e += self.int8.of_logits(block)
        # In turn, since a later change to the logits magnifies the errors of an earlier one too.
        for meaning in self.meanings:
            e = meaning.dot_error(self, block, e)
            if (more := meaning.logit_error(self, block)) is not None:
                e += more
        if "logits" not in block.saved:
            block.saved["logits"] = block.logits.float().abs_().nan_to_num_(posinf=0.0)
        size = block.saved["logits"]
        if self.power == 1:
            return e.add_(size, alpha=per_product)
        size = size.clamp(max=1e18)  # so that its square is finite, and a weight of 0 makes that 0
        return e.addcmul_(size, size, value=per_product)

    def through_logits(self, block: Block, bound: Tensor) -> Tensor:
        """From the budget of dS to that of the gradient of the scaled dot product."""
        for meaning in self.meanings:
            if (gain := meaning.gradient_gain(self, block)) is not None:
                bound = bound * gain
        return bound

    def _add_qk(self, suffix: str, block: Block, dlogits: Tensor, bound: Tensor) -> None:
        rows = block.rows
        keys = block.keys
        bound = self.through_logits(block, bound)
        self.totals["dq" + suffix][:, :, rows].add_(per_query(bound, self.k[:, :, keys]), alpha=self.s)
        add_per_key(self.totals["dk" + suffix][:, :, keys], bound, self.q[:, :, rows], self.s)
        if self.int8:  # dS meets the rounded K and Q
            size = self.through_logits(block, self.size(dlogits))
            self.totals["dq" + suffix][:, :, rows].add_(size.sum(3, keepdim=True) * self.int8.of_k, alpha=self.s)
            of_q = self.int8.of_q.expand_as(self.q[:, :, rows])
            add_per_key(self.totals["dk" + suffix][:, :, keys], size, of_q, self.s)
        if self.group > 1:
            for meaning in reversed(self.meanings):
                dlogits = meaning.backward(block, dlogits)
            self._add_shares("dk" + suffix, block, dlogits, self.attention.scale * self.attention.q[:, :, rows])

    def _add_shares(self, name: str, block: Block, scores: Tensor, of_queries: Tensor) -> None:
        """Each head's share of a gradient may be rounded before its group is summed."""
        total = self.totals[name][:, :, block.keys]
        if self.group > 1 and scores.shape[2] == 1:  # a share is then one product, whose size needs no sum
            add_per_key(total, self.size(scores), self.size(of_queries), self.u)
        elif self.group > 1:
            step = max(1, 2**24 // total.numel())  # members of a group at a time
            by_member = (-1, self.group)
            left = scores.float().unflatten(1, by_member).split(step, 2)
            right = of_queries.float().unflatten(1, by_member).split(step, 2)
            for some_scores, some_of_queries in zip(left, right, strict=True):
                shares = some_scores.mT @ some_of_queries
                total.add_(self.size(shares).sum(2), alpha=self.u)

    def finish(self, name: str, right: Tensor) -> Tensor:
        """A result's budget, with its last rounding."""
        total = self.totals.pop(name)
        if name != "lse":
            total.add_(self.size(right), alpha=self.u)
        if name == "dq_lse" and self.power == 2 and self.operands:
            # This is a mean of the keys, so what truncation takes from every key alike does not average out.
            total.add_(self.size(right), alpha=self.us + self.operands)
        heads_summed = self.q.shape[1] // total.shape[1]
        total += self.eta * heads_summed + (self.out_floor if name == "out" else 0)
        # A term that overflowed float32 can leave NaN, which no error would ever exceed or be the worst beside.
        total.nan_to_num_(nan=_WIDEST, posinf=_WIDEST)
        return total if self.power == 1 else total.sqrt_()
