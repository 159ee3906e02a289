"""After the softmax, the probabilities outside `dropout_mask` become 0, and the others are divided by 1 - p."""

from collections.abc import Iterator
from dataclasses import replace
from numbers import Real

import torch
from torch import Tensor

from attn_conformance.blocks import Block
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.features.meaning import Asked, Hypothesis, Meaning, OtherLse, Shape, check_tensor
from attn_conformance.rounding import Arithmetic


def _kept_and_visible(own: Asked) -> Tensor:
    kept = own.options["dropout_mask"]
    mask = own.options.get("mask")
    return kept if mask is None else kept & mask


_AS_A_MASK = {"dropout_p": None, "mask": _kept_and_visible}


class Dropout(Meaning):
    def validate(self, shape: Shape) -> None:
        if not (isinstance(self.value, Real) and 0 <= float(self.value) < 1):
            raise InputError(f"dropout_p takes a probability from 0 up to but not including 1, not {self.value!r}")
        kept = self.options.get("dropout_mask")
        if kept is None:
            if self.value:
                raise InputError("a call with dropout cannot be judged without dropout_mask, which says what was kept")
            return
        check_tensor("dropout_mask", kept, shape)
        if kept.dtype != torch.bool:
            raise InputError(f"dropout_mask must be bool, with True where a probability is kept, not {kept.dtype}")

    def gain(self, block: Block) -> Tensor | None:
        kept = self.options.get("dropout_mask")
        return None if kept is None else block.crop(kept).double() / (1 - self.value)

    def arithmetic(self, arithmetic: Arithmetic, problem: Problem) -> Arithmetic:
        return replace(arithmetic, u=2 * arithmetic.u)  # P may be rounded before it is scaled, and after

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        if self.options.get("dropout_mask") is None:
            return
        yield Hypothesis("dropout-ignored", "dropout is ignored", {"dropout_p": None})
        sentence = "the kept probabilities are not divided by 1 - p"
        yield Hypothesis("dropout-unscaled", sentence, {"dropout_p": 0.0}, unless="dropout-ignored")
        sentence = "keys are dropped before the softmax, so the rest share their weight"
        yield Hypothesis("dropout-before-softmax", sentence, _AS_A_MASK, counted=False, unless="dropout-ignored")

    def other_lses(self) -> Iterator[OtherLse]:
        if self.options.get("dropout_mask") is not None:
            yield OtherLse("lse-after-dropout", "the LSE leaves out the dropped keys", _AS_A_MASK)

    def script_weights(self) -> str:
        return f"p * mine(dropout_mask) / (1 - {self.value!r})"


MEANING = Dropout
