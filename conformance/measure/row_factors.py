"""The factor rule, for `precision="int8"`: rounding scatters a row about its right value, and hardly scales it."""

import math
from dataclasses import replace

import torch

from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.int8_rows import Int8Row
from attn_conformance.measure.misses import Measure
from attn_conformance.measure.sharpness import Sharpness
from attn_conformance.measure.sizes import norms

_SUSPECT = 0.025  # a smaller factor is within nearly every row's limit
_ROWS = 4  # each takes a pass over its keys


def with_factor_rule(comparison: Comparison, measure: Measure) -> Measure:
    got = comparison.got["out"]
    right = comparison.right["out"]
    sizes = norms(right)
    factors = (((got - right) * right).sum(2, keepdim=True) / sizes.square()).nan_to_num_(0, 0, 0).flatten()
    live = sizes.flatten().nonzero()[:, 0]
    if not len(live):
        return measure

    # From the worst row to the mildest of those that are off: the worst may have the widest limit too.
    suspects = live[factors[live].abs() > _SUSPECT]
    suspects = suspects[factors[suspects].abs().argsort(descending=True)]
    chosen = suspects[:: max(1, len(suspects) // _ROWS)][:_ROWS].tolist()
    typical = int(live[sizes.flatten()[live].argsort()[len(live) // 2]])
    least = math.inf
    for place in dict.fromkeys([*chosen, typical]):
        token, head = divmod(place, got.shape[1])
        limit = Int8Row(comparison.expected, token, head).factor_allowance(comparison.arithmetic)
        least = min(least, limit)
        if abs(factors[place]) > limit:
            bad = torch.zeros_like(sizes, dtype=torch.bool)
            bad[token, head] = True
            why = f"lie in a row that is {1 + factors[place]:.3g} times its right value, which no rounding explains"
            miss = comparison.miss("out", bad, got, why, limit=limit * sizes / math.sqrt(got.shape[2]))
            return Measure(miss and miss.leading(index=miss.lead.index[:2]), measure.ratio)
    sharpness = {name: each.or_else(Sharpness.of(least)) for name, each in measure.sharpness.items()}
    return replace(measure, sharpness=sharpness)
