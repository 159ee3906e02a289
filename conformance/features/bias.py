"""A bias is added to the logits, and hides the keys where it is -inf."""

import math
from collections.abc import Iterator

from torch import Tensor

from attn_conformance.blocks import Block
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.features.meaning import Hypothesis, Meaning, Shape, check_tensor
from attn_conformance.rounding import Terms


class Bias(Meaning):
    hides = True

    def validate(self, shape: Shape) -> None:
        check_tensor("bias", self.value, shape)
        if not self.value.is_floating_point():
            raise InputError(f"bias must be floating point, not {self.value.dtype}; pass a boolean mask as mask")

    def keeps(self, block: Block) -> Tensor:
        return block.crop(self.value) != -math.inf

    def logits(self, block: Block, logits: Tensor) -> Tensor:
        return logits.add_(block.crop(self.value))

    def add_gradient(self, total: Tensor, block: Block, dlogits: Tensor) -> None:
        own = block.crop(total)
        own += dlogits.sum_to_size(own.shape)

    def logit_error(self, terms: Terms, block: Block) -> Tensor:
        return terms.size(block.crop(self.value)).nan_to_num_(posinf=0.0).mul_(terms.g(0) + terms.us)

    def add_gradient_error(self, terms: Terms, total: Tensor, block: Block, of_logits: Tensor, of_lse: Tensor) -> None:
        self.add_gradient(total, block, of_logits)

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        yield Hypothesis("bias-ignored", "bias ignored", {"bias": None})

    def script_logits(self) -> str:
        return "s + mine(bias)"


MEANING = Bias
