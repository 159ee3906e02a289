"""A boolean mask keeps the keys where it is True."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attn_conformance.blocks import Block
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.words import InputError
from attn_conformance.features.meaning import Hypothesis, Meaning, Shape, check_tensor


class Mask(Meaning):
    per_score = True

    def validate(self, shape: Shape) -> None:
        check_tensor("mask", self.value, shape)
        if self.value.dtype != torch.bool:
            raise InputError(f"mask must be bool, not {self.value.dtype}; pass an additive mask as bias")

    def keeps(self, block: Block) -> Tensor:
        return block.crop(self.value)

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        yield Hypothesis("mask-ignored", "mask ignored: hidden keys are attended to", {"mask": None})

    def script_hidden(self) -> str:
        return "~mine(mask)"


MEANING = Mask
