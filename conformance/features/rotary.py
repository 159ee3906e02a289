"""Rotary embedding turns pairs of columns of Q and of the last Sq keys. Token i of them is at position Sk - Sq + i."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.features.meaning import Hypothesis, Inputs, Meaning, Shape
from attn_conformance.rounding import Arithmetic

_TABLES = ("rotary_cos", "rotary_sin")


class Rotary(Meaning):
    def validate(self, shape: Shape) -> None:
        cos = self.options.get("rotary_cos")
        sin = self.options.get("rotary_sin")
        if not (isinstance(cos, Tensor) and isinstance(sin, Tensor) and cos.ndim == 2 and cos.shape == sin.shape):
            raise InputError("rotary embedding needs rotary_cos and rotary_sin, each a tensor [positions, pairs]")
        if len(cos) < shape[3]:
            raise InputError(f"rotary_cos has {len(cos):,} positions, too few for {shape[3]:,} keys")
        if shape[2] > shape[3]:
            raise InputError("rotary embedding turns a new key for each query, so it needs as many keys as queries")

    def validate_heads(self, d: int, kv_heads: int) -> None:
        if not 0 < 2 * self.value.shape[1] <= d:
            said = f"rotary_cos has {self.value.shape[1]} columns"
            raise InputError(f"{said}; it takes one for each pair, and a head dim of {d} has {d // 2} pairs")

    def turned(self, x: Tensor, position: Tensor) -> Tensor:
        cos = self.options["rotary_cos"][position].to(x)
        sin = self.options["rotary_sin"][position].to(x)
        pairs = cos.shape[1]
        interleaved = self.options.get("rotary_interleaved")
        shape = (pairs, 2) if interleaved else (2, pairs)
        axis = -1 if interleaved else -2
        a, b = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
        return torch.cat([turned, x[..., 2 * pairs :]], 3)

    def inputs(self, inputs: Inputs, position: Tensor, queries: int) -> Inputs:
        q, k, v = inputs
        held = k.shape[2] - queries
        new = torch.arange(held, held + queries, device=k.device)
        position = position[:, 0]
        if self.options["align"] == "tl":  # the angles count the stored keys, whatever the mask does
            position = position + held
        k = torch.cat([k[:, :, :held], self.turned(k[:, :, held:], new)], 2)
        return self.turned(q, position), k, v

    def arithmetic(self, arithmetic: Arithmetic, problem: Problem) -> Arithmetic:
        # Q and K are each rounded once they are turned.
        return replace(arithmetic, us=arithmetic.us + 2 * arithmetic.u, narrow_q=True)

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        off = dict.fromkeys((*_TABLES, "rotary_interleaved"))
        yield Hypothesis("rotary-ignored", "rotary embedding is ignored", off)
        other = not self.options.get("rotary_interleaved")
        pairs = "each even column with the next" if other else "the first half of the columns with the second"
        yield Hypothesis("rotary-pairs", f"rotary embedding pairs {pairs}", {"rotary_interleaved": other})
        shifts = {
            "count from 0, and leave out the keys already stored": lambda own: own.keys - own.queries,
            "count the new keys twice": lambda own: -own.queries,
            "are one too low": lambda own: 1,
            "are one too high": lambda own: -1,
        }
        for words, by in shifts.items():
            tables = {name: lambda own, x=self.options[name], by=by: x.roll(by(own), 0) for name in _TABLES}
            yield Hypothesis("rotary-position", f"rotary positions {words}", tables, unless="rotary-ignored")

    def script_inputs(self) -> Iterator[str]:
        pairs = self.value.shape[1]
        interleaved = self.options.get("rotary_interleaved")
        a = f"0:{2 * pairs}:2" if interleaved else f":{pairs}"
        b = f"1:{2 * pairs}:2" if interleaved else f"{pairs}:{2 * pairs}"
        yield "held = kv_lens[n] - q_lens[n]"
        yield "qs, ks = qs.clone(), ks.clone()"
        yield "for x, at in ((qs, held + rows), (ks[held:, None], key[held:])):"
        yield "    cos, sin = rotary_cos[at, None].double(), rotary_sin[at, None].double()"
        yield f"    a, b = x[..., {a}].clone(), x[..., {b}].clone()"
        yield f"    x[..., {a}], x[..., {b}] = a * cos - b * sin, a * sin + b * cos"


MEANING = Rotary
