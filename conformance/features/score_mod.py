"""A `score_mod` gives each logit anew, after the other keywords. It hides the keys where it is -inf for any score.

The function gets scores in float64. What it computes from its indices and its own tensors alone is computed as it is
written, as in FlexAttention.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from attn_conformance.blocks import Block
from attn_conformance.cases.mod_checks import evaluated
from attn_conformance.cases.mods import OnDevice, modified_by
from attn_conformance.cases.problem import Problem
from attn_conformance.features.meaning import Hypothesis
from attn_conformance.features.mods import ModMeaning
from attn_conformance.features.score_traits import Rounding, Swapping, Tracing, Traits
from attn_conformance.rounding import Terms

_ANY_SCORES = (-1e4, 0.5, 1e4)
_LARGEST_JUMP = 20.0  # in a logit; past it, a key's weight may be anything


@contextmanager
def _recording() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _distance(a: Tensor, b: Tensor | float) -> Tensor:
    """Equal infinities are no distance apart. Any other has a finite square, which a weight of 0 makes 0."""
    return (a - b).float().abs_().nan_to_num_(nan=0).clamp_(max=1e18)


class ScoreMod(ModMeaning):
    name = "score_mod"
    script_functions = (modified_by,)

    @cached_property
    def traits(self) -> Traits:
        return self.remembered("traits", self.value, self._trace) if self.part.has_scores else Traits()

    def _trace(self) -> Traits:
        tracing = Tracing(self.part.device)
        with torch.no_grad():
            evaluated(self.name, tracing.of(self.value), self._score(0), *self.indices(None), mode=tracing)
            if tracing.traits.only_adds:  # unless a custom operation took the score out of sight
                step = self._at(None, self._score(1)) - self._at(None, self._score(0))
                tracing.traits.only_adds = bool(((step - 1).abs().nan_to_num(0) < 1e-6).all())
        return tracing.traits

    @property
    def hides(self) -> bool:  # type: ignore[override]
        return self.traits.may_hide

    @property
    def may_be_glanced_at(self) -> bool:  # type: ignore[override]
        return self.traits.is_smooth

    def _score(self, value: float, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.full((), value, dtype=dtype, device=self.part.device)

    def _at(self, block: Block | None, score: Tensor, mode: OnDevice | None = None) -> Tensor:
        values = self.evaluate(self.name, block, score, mode=mode)
        return score.new_zeros(1, 1, 1, 1) if values is None else values.to(score.dtype)

    # The oracle

    def keeps(self, block: Block | None) -> Tensor:
        if self.traits.compares:  # it may keep a key for a range of scores that no trial would hit
            return torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.part.device)
        scores = (0,) if self.traits.only_adds else _ANY_SCORES
        return reduce(torch.logical_or, (self._at(block, self._score(score)) != -math.inf for score in scores))

    def planes(self) -> tuple[int, ...]:
        return tuple(self.keeps(None).shape[:2])

    def added(self, block: Block) -> Tensor:
        """Of a function that only adds to the score."""
        return self._at(block, self._score(0))

    def logits(self, block: Block, logits: Tensor) -> Tensor:
        if self.traits.only_adds:
            block.saved["added"] = self.added(block)
            return logits.add_(block.saved["added"])
        block.saved["score"] = logits
        new = self._at(block, logits)
        is_own = new.shape == logits.shape and new.data_ptr() != logits.data_ptr() and new.numel() > 1
        # The caller masks it in place.
        block.saved["modified"] = new.contiguous() if is_own else torch.empty_like(logits).copy_(new)
        return block.saved["modified"]

    def _slope_at(self, block: Block, score: Tensor, mode: OnDevice | None = None) -> Tensor:
        """0 where a key has no weight, whatever the function does there."""
        with _recording():
            score = score.clone().requires_grad_()
            new = self._at(block, score, mode)
            if not new.requires_grad:
                return torch.zeros_like(score)
            (slope,) = torch.autograd.grad(new.expand_as(score).sum(), score, materialize_grads=True)
        return slope.masked_fill(block.saved["modified"] == -math.inf, 0)

    def _slope(self, block: Block) -> Tensor:
        if "slope" not in block.saved:
            block.saved["slope"] = self._slope_at(block, block.saved["score"])
        return block.saved["slope"]

    def _steepness(self, block: Block) -> Tensor:
        """0 where autograd finds no slope, as beside the unused branch of a `where`. `_jumps` then tells all."""
        return self._slope(block).abs().nan_to_num_(0, 0)

    def backward(self, block: Block, dlogits: Tensor) -> Tensor:
        return dlogits if self.traits.only_adds else dlogits * self._slope(block)

    def captured(self) -> list[Tensor]:
        return self.traits.learned

    def captured_gradients(self, block: Block, dlogits: Tensor) -> tuple[Tensor, ...]:
        with _recording():
            wide = {id(x): x.detach().double().requires_grad_() for x in self.traits.learned}
            score = block.saved.get("score", self._score(0))
            new = self._at(block, score, Swapping(self.part.device, wide))
            if not new.requires_grad:  # they only choose between values
                return tuple(map(torch.zeros_like, wide.values()))
            return torch.autograd.grad(new.expand_as(dlogits), [*wide.values()], dlogits, materialize_grads=True)

    # The budget

    def dot_error(self, terms: Terms, block: Block, error: Tensor) -> Tensor:
        if self.traits.only_adds:
            return error
        if terms.power == 1:
            block.saved["score error"] = error
        magnified = terms.size(self._steepness(block)).mul_(error)
        if terms.us or not self.traits.is_smooth:
            magnified += terms.size(self._jumps(block))
        return magnified

    def _nearby(self, block: Block) -> list[Tensor]:
        """The least and the greatest score that a kernel may have had."""
        score = block.saved["score"]
        return [torch.add(score, block.saved["score error"], alpha=side) for side in (-2, 2)]

    def _jumps(self, block: Block) -> Tensor:
        """The relative change of a weight that the slope does not tell of, as near a kink or a threshold."""
        if "jumps" not in block.saved:
            moves = [_distance(self._at(block, score), block.logits) for score in self._nearby(block)]
            beyond = torch.maximum(*moves) - 2 * self._steepness(block) * block.saved["score error"]
            block.saved["jumps"] = self._where_visible(block, beyond.clamp_(0, _LARGEST_JUMP).expm1_())
        return block.saved["jumps"]

    def note_glance(self, block: Block, *, dot_error: float, logit_error: float) -> None:
        block.saved.setdefault("score error", torch.tensor(dot_error))
        block.saved.setdefault("rounding", torch.tensor(logit_error))

    def _rounding(self, terms: Terms) -> Rounding:
        root = 1 / terms.power
        return Rounding(self.part.device, of_sums=terms.g(0) ** root + terms.us**root, of_tanh=terms.tanh**root)

    def logit_error(self, terms: Terms, block: Block) -> Tensor:
        if "rounding" not in block.saved:
            rounding = self._rounding(terms)
            if self.traits.only_adds:
                added = block.saved["added"]
                error = _distance(self._at(block, self._score(0, torch.float32), rounding), added)
                error = torch.maximum(error, _distance(rounding.of_sums * added, 0))
            else:
                error = _distance(self._at(block, block.saved["score"].float(), rounding), block.logits)
            block.saved["rounding"] = self._where_visible(block, error)
        return terms.size(block.saved["rounding"])

    def _where_visible(self, block: Block, error: Tensor) -> Tensor:
        return error if block.visible is None else torch.where(block.visible, error, 0)

    def lse_error(self, terms: Terms, block: Block, lse: Tensor) -> Tensor | None:
        if terms.power == 1:
            return None
        # The function may round all the keys of a row alike, which does not average out.
        rounding = block.saved["rounding"]
        return terms.size((block.probs * rounding).sum(-1, keepdim=True) if rounding.ndim else rounding)

    def _slope_error(self, terms: Terms, block: Block) -> Tensor:
        if "slope error" not in block.saved:
            slope = self._slope(block)
            rounding = self._rounding(terms)
            rounded = self._slope_at(block, block.saved["score"].float(), rounding)
            moves = [_distance(self._slope_at(block, score), slope) for score in self._nearby(block)]
            error = torch.maximum(*moves).add_(_distance(rounded, slope))
            block.saved["slope error"] = error.add_(self._steepness(block) + 1, alpha=rounding.of_sums)
        return block.saved["slope error"]

    def gradient_gain(self, terms: Terms, block: Block) -> Tensor | None:
        if self.traits.only_adds:
            return None
        return terms.size(self._steepness(block) + self._slope_error(terms, block))

    def gradient_error(self, terms: Terms, block: Block) -> Tensor | None:
        gain = self.gradient_gain(terms, block)
        return None if gain is None else terms.size(self._slope_error(terms, block)) / gain

    # Diagnoses and scripts

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        ignored, *others = super().hypotheses(problem)
        yield ignored
        yield from others

        def with_slope_1(score: Tensor, *indices: Tensor) -> Any:
            return self.value(score.detach(), *indices) + (score - score.detach())

        options = {"score_mod": lambda own: with_slope_1}
        yield Hypothesis(ignored.id, "the derivative of score_mod is ignored", options, counted=False)

    def script_logits(self) -> str:
        return "modified_by(score_mod, s, n, heads, rows, key)"


MEANING = ScoreMod
