"""A softcap c turns each scaled dot product x into c tanh(x / c)."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attn_conformance.blocks import Block
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.features.meaning import Hypothesis, Meaning, Shape
from attn_conformance.rounding import Terms


class Softcap(Meaning):
    def validate(self, shape: Shape) -> None:
        if not 0 < self.value < math.inf:
            raise InputError(f"softcap must be positive and finite, or None for off, not {self.value}")

    def logits(self, block: Block, logits: Tensor) -> Tensor:
        block.saved["tanh"] = logits.div_(self.value).tanh_()
        return self.value * block.saved["tanh"]

    def backward(self, block: Block, dlogits: Tensor) -> Tensor:
        return dlogits * (1 - block.saved["tanh"] ** 2)

    def dot_error(self, terms: Terms, block: Block, error: Tensor) -> Tensor:
        cap = self.value**terms.power
        tanh = block.saved["tanh"]
        # Past the knee of tanh an error in the dot product no longer matters, unless it can reach back to the knee.
        slope = torch.where(error < cap / 4, 2 * terms.size(1 - tanh**2), 1).clamp_(max=1)
        error.mul_(slope / cap).add_(terms.size(tanh), alpha=terms.tanh + terms.us).add_(terms.g(0))
        block.saved["tanh error"] = error
        return cap * error

    def gradient_error(self, terms: Terms, block: Block) -> Tensor:
        return 2**terms.power * terms.size(block.saved["tanh"]) * block.saved["tanh error"]

    def gradient_underflow(self) -> float:
        return max(1.0, self.value)  # flash-attn 2 holds the gradient before the tanh

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        yield Hypothesis("softcap-ignored", "softcap ignored: matches uncapped logits", {"softcap": None})
        sentence = "softcap is applied after the mask, so hidden keys get the logit -softcap"
        yield Hypothesis("softcap-after-mask", sentence, hidden_logit=-self.value)

    def script_logits(self) -> str:
        return f"{self.value!r} * torch.tanh(s / {self.value!r})"


MEANING = Softcap
