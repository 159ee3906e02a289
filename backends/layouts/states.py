"""What a merge op is given."""

import math
from collections.abc import Collection
from typing import Any

from torch import Tensor

from attn_conformance.backends.layouts.packed import Layout, private
from attn_conformance.cases.capabilities import BASIC


def to_states(outs: Tensor, lses: Tensor, device: Any, dtype: Any, *, base: float) -> tuple[Tensor, Tensor]:
    """[parts, T, H, Dv] in the inputs' dtype, and [parts, T, H] in float32."""
    return private(outs.to(dtype), device), private((lses[..., 0] / math.log(base)).float(), device)


class States(Layout):
    """A merge op is given the right state of each part of a split KV, in place of Q, K and V."""

    name = "states"
    merges = True

    def features(self, keywords: Collection[str]) -> set[str]:
        # The states are finished, so any of these may have produced them.
        return {*BASIC, "causal", "scale", "softcap", "sinks", "mask", "bias"}
