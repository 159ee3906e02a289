"""ALiBi takes slope x |position - key| off each logit."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attn_conformance.blocks import Block
from attn_conformance.cases.problem import Problem
from attn_conformance.features.meaning import Hypothesis, Meaning, OtherLse, Shape, check_tensor
from attn_conformance.rounding import Terms


def _distance(block: Block) -> Tensor:
    key = torch.arange(block.keys.start, block.keys.stop, dtype=torch.float64, device=block.position.device)
    return (block.position - key).abs_()


class Alibi(Meaning):
    def validate(self, shape: Shape) -> None:
        check_tensor("alibi_slopes", self.value, shape[1:2], broadcasts=False)

    def logits(self, block: Block, logits: Tensor) -> Tensor:
        return logits.sub_(self.value[:, None, None] * _distance(block))

    def add_gradient(self, total: Tensor, block: Block, dlogits: Tensor) -> None:
        total -= (dlogits * _distance(block)).sum((0, 2, 3))

    def logit_error(self, terms: Terms, block: Block) -> Tensor:
        # Kernels may add slope x key, and let the row's constant cancel.
        return (terms.g(0) + terms.us) * terms.size(self.value * terms.length)[:, None, None]

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        yield Hypothesis("alibi-ignored", "ALiBi slopes ignored", {"alibi_slopes": None})

    def other_lses(self) -> Iterator[OtherLse]:
        yield OtherLse(
            "lse-alibi-shift",
            "with ALiBi the LSE is high by slope x position",
            offset=lambda options, position: options["alibi_slopes"].double()[:, None, None] * position,
        )

    def script_logits(self) -> str:
        return "s - alibi_slopes[heads, None, None].double() * (position - key).abs()"


MEANING = Alibi
