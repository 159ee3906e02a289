"""A `mask_mod` keeps the keys where it gives True. An extension's `also_visible` opens keys outside the band."""

import torch
from torch import Tensor

from attn_conformance.blocks import Block
from attn_conformance.cases.mods import masked_by
from attn_conformance.features.mods import ModMeaning


class MaskMod(ModMeaning):
    name = "mask_mod"
    further_names = ("also_visible",)
    hides = True
    is_sparse = True
    script_functions = (masked_by,)

    @property
    def widens(self) -> bool:  # type: ignore[override]
        return self.options.get("also_visible") is not None

    def keeps(self, block: Block) -> Tensor:
        return self._values("mask_mod", block)

    def opens(self, block: Block) -> Tensor:
        return self._values("also_visible", block)

    def planes(self) -> tuple[int, ...]:
        return torch.broadcast_shapes(*(self._values(name, None).shape[:2] for name in self.functions))

    def _values(self, name: str, block: Block | None) -> Tensor:
        values = self.evaluate(name, block) if name in self.functions else None
        return torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.part.device) if values is None else values

    def script_hidden(self) -> str:
        return "masked_by(mask_mod, n, heads, rows, key)" if self.value is not None else ""

    def script_closed(self) -> str:
        return "masked_by(also_visible, n, heads, rows, key)" if self.widens else ""


MEANING = MaskMod
