"""A sink is one more logit for each head. It takes its share of the softmax, and has no value."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attn_conformance.blocks import Block, share
from attn_conformance.cases.problem import Problem
from attn_conformance.features.meaning import Hypothesis, Meaning, OtherLse, Shape, check_tensor
from attn_conformance.rounding import Terms

_RANGE_OF_EXP = 89  # in float32: a weight against a logit any further below overflows


class Sinks(Meaning):
    def validate(self, shape: Shape) -> None:
        check_tensor("sinks", self.value, shape[1:2], broadcasts=False)

    def lse(self, lse: Tensor) -> Tensor:
        return torch.logaddexp(lse, self.value.double()[:, None, None])

    def add_row_gradient(self, total: Tensor, lse: Tensor, dlse: Tensor) -> None:
        total += (share(self.value[:, None, None], lse) * dlse).sum((0, 2, 3))

    def lse_error(self, terms: Terms, block: Block, lse: Tensor) -> Tensor:
        """A kernel may weigh the sink against the keys' largest logit, and add that back at the end."""
        sink = self.value[:, None, None]
        largest = torch.maximum(block.logits.amax(-1, keepdim=True).nan_to_num(neginf=0.0), sink - _RANGE_OF_EXP)
        of_sink = terms.size(sink).nan_to_num_(posinf=0.0)
        of_largest = terms.size(largest).nan_to_num_(posinf=0.0)
        return terms.g(0) * (1 + lse + (of_sink + of_largest))

    def add_gradient_error(self, terms: Terms, total: Tensor, block: Block, of_logits: Tensor, of_lse: Tensor) -> None:
        total += (terms.size(share(self.value[:, None, None], block.lse)) * of_lse).sum((0, 2, 3))

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        yield Hypothesis("sinks-ignored", "sinks ignored", {"sinks": None})

    def other_lses(self) -> Iterator[OtherLse]:
        yield OtherLse("lse-without-sink", "the LSE leaves out the sink", {"sinks": None})

    def script_softmax(self) -> str:
        return "torch.cat([s, sinks[heads, None, None].expand(-1, s.shape[1], 1)], 2)"


MEANING = Sinks
