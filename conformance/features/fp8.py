"""Each of Q, K and V is its stored value times its scale, and the output is stored divided by its own."""

import math
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.features.meaning import Hypothesis, Inputs, Meaning
from attn_conformance.rounding import Arithmetic

_SCALES = ("q_scale", "k_scale", "v_scale", "out_scale")
_FP8_SUMS = 2.0**-10  # Hopper's tensor cores add fp8 products in about 14 bits


def _scaled(x: Tensor, scale: Any) -> Tensor:
    if isinstance(scale, Tensor):
        scale = scale.to(x).flatten().repeat_interleave(x.shape[1] // scale.numel())[:, None, None]
    return x if scale is None else x * scale


def _roundoff(dtype: torch.dtype) -> tuple[float, float]:
    """The unit roundoff, and half of the least subnormal number."""
    info = torch.finfo(dtype)
    return info.eps / 2, info.smallest_normal * info.eps / 2


class Fp8(Meaning):
    @property
    def scales(self) -> dict[str, Any]:
        return {name: x for name in _SCALES if (x := self.options.get(name)) is not None}

    def validate_heads(self, d: int, kv_heads: int) -> None:
        for name, x in self.scales.items():
            if name == "out_scale" and not (isinstance(x, Real) and math.isfinite(x) and x):
                raise InputError(f"out_scale takes a finite number other than 0, not {x!r}")
            fits_the_heads = isinstance(x, Tensor) and x.shape in ((), (1,), (kv_heads,))
            if not isinstance(x, Real) and not fits_the_heads:
                raise InputError(f"{name} takes a number, or a tensor with one for each KV head")

    def inputs(self, inputs: Inputs, position: Tensor, queries: int) -> Inputs:
        q, k, v = inputs
        scales = self.scales
        v = _scaled(v, scales.get("v_scale"))
        if "out_scale" in scales:  # the output is linear in V
            v = v / scales["out_scale"]
        return _scaled(q, scales.get("q_scale")), _scaled(k, scales.get("k_scale")), v

    def arithmetic(self, arithmetic: Arithmetic, problem: Problem) -> Arithmetic:
        u = arithmetic.u
        if "q" in problem.fp8:  # P is rounded to fp8 for its product with V
            u, flush = _roundoff(problem.fp8.get("v", problem.fp8["q"]))
            arithmetic = replace(arithmetic, u=u, us=max(arithmetic.us, _FP8_SUMS), flush=flush)
        elif not all(_is_power_of_two(scale) for scale in self.scales.values()):
            # K and V may be dequantised into the input dtype, which rounds them unless the scale is a power of two.
            arithmetic = replace(arithmetic, u=2 * u, us=arithmetic.us + u)
        if "out" in problem.fp8:
            last, floor = _roundoff(problem.fp8["out"])
            arithmetic = replace(arithmetic, u=max(arithmetic.u, last), out_floor=floor)
        return arithmetic

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        scales = {name: x for name, x in self.scales.items() if torch.as_tensor(x != 1).any()}
        for name, x in scales.items():
            yield Hypothesis("fp8-scale-ignored", f"{name} is ignored", {name: None})
            inverse = {name: lambda own, name=name: 1 / own.options[name]}
            if torch.as_tensor(x != 0).all():
                how = "multiplies" if name == "out_scale" else "divides"
                sentence = f"the kernel {how} by {name}"
                yield Hypothesis("fp8-scale-inverted", sentence, inverse, unless="fp8-scale-ignored")
        if len(scales) > 1:
            yield Hypothesis("fp8-scale-ignored", "the fp8 scales are all ignored", dict.fromkeys(scales))
        if {"k_scale", "v_scale"} <= self.scales.keys():
            swapped = {"k_scale": lambda own: own.options["v_scale"], "v_scale": lambda own: own.options["k_scale"]}
            yield Hypothesis("fp8-scales-swapped", "k_scale and v_scale are swapped", swapped)
        firsts = {name: x[0] for name, x in scales.items() if isinstance(x, Tensor) and x.numel() > 1}
        groups: list[tuple[str, ...]] = [(name,) for name in firsts]
        if len(firsts) > 1:
            groups.insert(0, tuple(firsts))
        for names in groups:
            sentence = f"every head gets the first head's {' and '.join(names)}"
            yield Hypothesis("fp8-first-head", sentence, {name: firsts[name] for name in names})

    def script_inputs(self) -> Iterator[str]:
        for name, x in self.scales.items():
            scale = f"{name}.expand(k.shape[1])[kv_head]" if isinstance(x, Tensor) else repr(x)
            yield f"vs = vs / {scale}" if name == "out_scale" else f"{name[0]}s = {name[0]}s * {scale}"


def _is_power_of_two(scale: Any) -> bool:
    values = scale.float() if isinstance(scale, Tensor) else torch.as_tensor(float(scale))
    return bool((values.frexp().mantissa == 0.5).all())


MEANING = Fp8
