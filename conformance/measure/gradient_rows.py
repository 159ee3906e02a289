"""One row of a gradient, looked at closely: whether rounding can explain its error, whatever the data.

A row is a sum of terms, each a scalar times a vector: over the keys for dQ, and over the queries for dK and dV.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from attn_conformance.cases.problem import Results
from attn_conformance.measure.budget import Budget
from attn_conformance.measure.expected import Expected, Reference
from attn_conformance.measure.output_rows import DEVIATIONS, alike, runs, summed_by


class GradientRow:
    """`token` and `head` are within the section."""

    def __init__(
        self, expected: Expected, reference: Reference, got: Results, name: str, token: int, head: int
    ) -> None:
        section = expected.section
        group = expected.problem.group
        self.section = section
        self.reference = reference
        self.got = got
        self.name = name
        self.row = (token, head)
        self.sequence, position = section.place(name, int(section.in_problem(name, torch.tensor(token))))
        kv_head, query = (head // group, position) if name == "dq" else (head, None)
        self.heads, sequences = slice(kv_head * group, (kv_head + 1) * group), range(self.sequence, self.sequence + 1)
        own = replace(section, sequences=sequences, kv_heads=section.kv_heads[kv_head:][:1], only=query)
        (attention,) = Expected(own).attentions
        keys = slice(0, attention.k.shape[2]) if name == "dq" else slice(position, position + 1)
        self.attention = attention
        self.block = attention.block(slice(0, attention.q.shape[2]), keys)
        self.block.lse = self._of_queries(reference.right["lse"])
        self.block.probs = (self.block.logits - self.block.lse).exp().nan_to_num_(0)
        self.budget = Budget(attention, reference.arithmetic, 1, {"lse": self.block.lse})
        assert expected.problem.dout is not None
        self.dout = self._of_queries(section.cut("out", expected.problem.dout))

    def _of_queries(self, x: Tensor) -> Tensor:
        """From the section's [T, H, n] to the block's [1, group, rows, n]."""
        if self.name == "dq":
            x = x[self.row[0]][None]
        else:
            pieces = zip(self.section.batches, self.section.split("out", x), strict=True)
            x = next(own[b.sequences.index(self.sequence)] for b, own in pieces if self.sequence in b.sequences)
        return x[None, :, self.heads].transpose(1, 2).double()

    def _each(self, x: Tensor | float) -> Tensor:
        """From what broadcasts to the block, a value for each term."""
        x = (x + torch.zeros_like(self.block.probs))[0]
        return x[self.row[1] - self.heads.start, 0] if self.name == "dq" else x.flatten()

    def limit(self) -> float:
        """The largest norm of the error that rounding explains, or as much of that as explains the error at hand."""
        error = self.got[self.name][self.row] - self.reference.right[self.name][self.row]
        size = float(error.norm())
        limit = math.inf
        for limit in self._limits(error):
            if not size > limit:
                break
        return limit

    def _limits(self, error: Tensor) -> Iterator[float]:
        """Ever larger, as more of the ways in which roundings can line up are counted."""
        each = self._each
        block = self.block
        budget = self.budget
        right = self.reference.right
        u = self.budget.u
        lse_error = each(self._of_queries(self.reference.budget["lse"]))
        if lse_error.max() > 1:  # the model is of the first order
            return
        out = self._of_queries(right["out"])
        v = self.attention.v[:, :, block.keys]
        probs = each(block.probs)
        relative = each(budget.probability_errors(block)[0])
        weights = each(self._weights())
        dprobs = each(self.dout @ v.mT)
        delta = each((self.dout * out).sum(3, keepdim=True))
        gain = each(1.0 if block.gain is None else block.gain)
        dprobs *= gain
        scalars = probs * gain if self.name == "dv" else weights * (dprobs - delta)
        vectors = {"dq": self.attention.k, "dk": self.attention.q, "dv": self.dout}[self.name][0].flatten(0, 1)
        term = torch.arange(len(probs), device=probs.device)
        per_head = len(probs) if self.name == "dq" else out.shape[2]

        # What does not average out: float32 sums, underflow, an error that all terms share, and the last rounding.
        sums = (budget.g(len(term)) * scalars.abs() + each(self._slack(out, v))) @ vectors.abs()
        fixed = sums.norm() + (2 * lse_error.max() + 3 * u) * right[self.name][self.row].norm() + u * error.norm()
        fixed += budget.eta * (len(term) / per_head + 1) * math.sqrt(len(error))
        # What does: each rounding of each term at its largest, and that of a sum over a run of terms.
        roundings = [relative * scalars]
        rounded = [probs]
        of_runs = [u * scalars[:, None] * vectors]
        along = 0.0
        if self.name != "dq":
            roundings.append(lse_error * scalars)
        if self.name != "dv":
            roundings += [u * scalars, u * weights * dprobs]
            rounded += [scalars, dprobs]
        if self.name == "dq":
            # An error in delta moves the row along the mean key. That direction is left to the element rule.
            mean = torch.nn.functional.normalize(weights @ vectors, dim=0, eps=1e-300)
            vectors = vectors - (vectors @ mean)[:, None] * mean
            along = float(error @ mean)
        elif self.name == "dk":
            # A kernel takes delta from its own output, or from sums that are as inexact.
            shift = (self.dout * (self._of_queries(self.got["out"]) - out)).sum(3, keepdim=True)
            noise = (self.dout * self._of_queries(self.reference.budget["out"])).norm(dim=3, keepdim=True) / 3
            fixed += 2 * ((weights * each(shift)) @ vectors).norm()
            roundings.append(weights * each(noise))
            of_runs.append((weights * delta * lse_error)[:, None] * vectors)
        errors = (torch.stack(roundings, 1)[:, :, None] * vectors[:, None]).flatten(1)

        def spreads() -> Iterator[Tensor]:
            yield errors.norm()
            yield from (summed_by(sets, torch.cat(of_runs, 1)) for sets in (*runs(term), term // per_head))
            yield from (summed_by(sets, errors) for x in rounded for sets in alike(x.abs().log(), u))

        yield from (math.hypot(along, fixed + DEVIATIONS * widest) for widest in accumulate(spreads(), max))

    def _weights(self) -> Tensor:
        """The gradient of each dot product is its weight times dP - delta."""
        weights = self.block.probs
        for meaning in reversed(self.budget.meanings):
            weights = meaning.backward(self.block, weights)
        return self.attention.scale * weights

    def _slack(self, out: Tensor, v: Tensor) -> Tensor | float:
        """Each scalar's errors that are too small to be worth a finer account."""
        block = self.block
        budget = self.budget
        lost = budget.eta * (1 if block.visible is None else block.visible.double())
        gain = 1 if block.gain is None else block.gain
        if self.name == "dv":
            return lost * gain
        slopes = sum(more for meaning in budget.meanings if (more := meaning.gradient_error(budget, block)) is not None)
        sizes = gain * (self.dout.abs() @ v.abs().mT) + (self.dout * out).abs().sum(3, keepdim=True)
        own = lost * (1 + sizes) + block.probs * sizes * (budget.g(v.shape[3]) + slopes)
        return budget.s * own + lost * max(meaning.gradient_underflow() for meaning in budget.meanings)
