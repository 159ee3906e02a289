"""A boolean mask keeps the keys where it is True."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attn_conformance.blocks import Block
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.features.meaning import Hypothesis, Meaning, Shape, check_tensor


def _whole_tiles(mask: Tensor, tile: int) -> Tensor:
    if not mask.numel():
        return mask
    tiles = torch.nn.functional.max_pool2d(mask.float(), tile, ceil_mode=True).bool()
    row = torch.arange(mask.shape[2], device=mask.device) // tile
    key = torch.arange(mask.shape[3], device=mask.device) // tile
    return tiles[:, :, row[:, None], key]


class Mask(Meaning):
    hides = True

    def validate(self, shape: Shape) -> None:
        check_tensor("mask", self.value, shape)
        if self.value.dtype != torch.bool:
            raise InputError(f"mask must be bool, not {self.value.dtype}; pass an additive mask as bias")

    def keeps(self, block: Block) -> Tensor:
        return block.crop(self.value)

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        yield Hypothesis("mask-ignored", "mask ignored: hidden keys are attended to", {"mask": None})
        if not problem.options["causal"] and max(problem.q_lens) > 1:
            causal = {"mask": None, "causal": True, "align": "br"}
            yield Hypothesis("mask-as-causal", "a causal mask takes the mask's place", causal, unless="mask-ignored")
        if problem.sample:  # a tile's other rows are not at hand
            return
        for tile in (16, 32, 64, 128):
            sentence = f"a tile of {tile} by {tile} in which the mask keeps some key is kept whole"
            coarse = {"mask": lambda own, tile=tile: _whole_tiles(own.options["mask"], tile)}
            yield Hypothesis("mask-by-tiles", sentence, coarse, unless="mask-ignored")

    def script_hidden(self) -> str:
        return "~mine(mask)"


MEANING = Mask
