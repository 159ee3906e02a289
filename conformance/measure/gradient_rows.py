"""One row of a gradient, looked at closely: whether rounding can explain its error, whatever the data.

A row is a sum of terms, each a scalar times a vector:

    dQ[i] = sum over the keys j    of  dS[i, j] K[j]
    dK[j] = sum over the queries i of  dS[i, j] Q[i]     with dS = weight x (dP - delta)
    dV[j] = sum over the queries i of  P[i, j] dO[i]

The element budget takes every term's rounding to push the same way, so it grows with the number of terms while the row
does not. The limit here adds them as independent errors, but for the sets of terms that could line up: those with
nearly the same value, which round alike, and runs of neighbours, whose partial sum a kernel may round.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attn_conformance.measure.budget import Budget
from attn_conformance.measure.expected import Expected, Reference
from attn_conformance.measure.output_rows import DEVIATIONS, alike, runs, summed_by


@dataclass(frozen=True, kw_only=True)
class _Terms:
    """What the row is summed from. Each tensor has one entry for each term."""

    probs: Tensor
    weights: Tensor  # the gradient of a dot product, over dP - delta
    dprobs: Tensor
    delta: Tensor
    scalars: Tensor
    vectors: Tensor  # [terms, D]
    exp_error: Tensor  # the relative error of the term's exponential
    lse_error: Tensor  # that of its query's sum of exponentials
    head: Tensor  # the member of the group that the term comes from


class GradientRow:
    """`token` and `head` are within the section. `out` is the section's output, as the kernel gave it."""

    def __init__(
        self, expected: Expected, reference: Reference, *, name: str, token: int, head: int, out: Tensor
    ) -> None:
        self.section = expected.section
        self.reference = reference
        self.name = name
        self.token = token
        self.head = head
        self.sequence, position = self.section.place_of_own(name, token)
        group = expected.problem.group
        kv_head = head // group if name == "dq" else head
        self.heads = slice(kv_head * group, (kv_head + 1) * group)

        # One block holds all the terms: one query against every key for dQ, and every query against one key otherwise.
        own = replace(
            self.section,
            sequences=range(self.sequence, self.sequence + 1),
            kv_heads=self.section.kv_heads[kv_head : kv_head + 1],
            only=position if name == "dq" else None,
        )
        (self.attention,) = Expected(own).attentions
        keys = slice(0, self.attention.k.shape[2]) if name == "dq" else slice(position, position + 1)
        self.block = self.attention.block(slice(0, self.attention.q.shape[2]), keys)
        # The block's own softmax is over its keys alone, so it is normalised again with the LSE over all.
        self.block.lse = self._of_queries(reference.right["lse"])
        self.block.probs = (self.block.logits - self.block.lse).exp().nan_to_num_(0)
        self.budget = Budget(self.attention, reference.arithmetic, power=1, right={"lse": self.block.lse})

        assert expected.problem.dout is not None
        self.dout = self._of_queries(self.section.cut("out", expected.problem.dout))
        self.out = self._of_queries(reference.right["out"])
        self.kernels_out = self._of_queries(out)
        self.v = self.attention.v[:, :, keys]
        self.terms = self._terms()

    def _of_queries(self, x: Tensor) -> Tensor:
        """From the section's [T, H, n] to the block's [1, group, rows, n]."""
        own = x[self.token][None] if self.name == "dq" else self.section.of_sequence("out", x, self.sequence)
        return own[None, :, self.heads].transpose(1, 2).double()

    def _each(self, x: Tensor | float) -> Tensor:
        """From what broadcasts to the block, a value for each term."""
        full = (x + torch.zeros_like(self.block.probs))[0]
        if self.name == "dq":
            return full[self.head - self.heads.start, 0]
        return full.flatten()

    def _terms(self) -> _Terms:
        block = self.block
        probs = self._each(block.probs)
        gain = self._each(1.0 if block.gain is None else block.gain)
        weights = block.probs
        for meaning in reversed(self.budget.meanings):
            weights = meaning.backward(block, weights)
        weights = self._each(self.attention.scale * weights)
        dprobs = gain * self._each(self.dout @ self.v.mT)
        delta = self._each((self.dout * self.out).sum(3, keepdim=True))
        vectors = {"dq": self.attention.k, "dk": self.attention.q, "dv": self.dout}[self.name]
        terms_per_head = len(probs) if self.name == "dq" else self.out.shape[2]
        exp_error, _ = self.budget.probability_errors(block)
        # A query that no loss reaches adds nothing, however wrong its weights are.
        lse_error = self._of_queries(self.reference.budget["lse"]).masked_fill(~self.dout.any(3, keepdim=True), 0)
        return _Terms(
            probs=probs,
            weights=weights,
            dprobs=dprobs,
            delta=delta,
            scalars=probs * gain if self.name == "dv" else weights * (dprobs - delta),
            vectors=vectors[0].flatten(0, 1),
            exp_error=self._each(exp_error),
            lse_error=self._each(lse_error),
            head=torch.arange(len(probs), device=probs.device) // terms_per_head,
        )

    def limit(self, error: Tensor) -> float:
        """The largest norm of an error that rounding explains, or as much of that as explains `error`."""
        if self.terms.lse_error.max() > 1:  # the model is of the first order
            return math.inf
        vectors = self.terms.vectors
        along = 0.0
        if self.name == "dq":
            # An error in delta moves the row along the mean key. That direction is left to the element rule.
            mean_key = torch.nn.functional.normalize(self.terms.weights @ vectors, dim=0, eps=1e-300)
            vectors = vectors - (vectors @ mean_key)[:, None] * mean_key
            along = float(error @ mean_key)
        fixed = self._fixed_error(error)
        size = float(error.norm())
        widest = 0.0
        # Each way for errors to line up costs a pass over the terms, so stop at the first that is enough.
        for deviation in self._deviations(vectors):
            widest = max(widest, float(deviation))
            limit = math.hypot(along, fixed + DEVIATIONS * widest)
            if not size > limit:
                break
        return limit

    def _fixed_error(self, error: Tensor) -> float:
        """What does not average out over the terms."""
        terms = self.terms
        budget = self.budget
        right = self.reference.right[self.name][self.token, self.head]
        of_scalars = budget.g(len(terms.scalars)) * terms.scalars.abs() + self._each(self._slack())
        float32_sums = (of_scalars @ terms.vectors.abs()).norm()
        shared_by_all = (2 * terms.lse_error.max() + 3 * budget.u) * right.norm()
        last_rounding = budget.u * error.norm()
        heads = int(terms.head[-1]) + 1
        underflow = budget.eta * (heads + 1) * math.sqrt(len(error))
        total = float32_sums + shared_by_all + last_rounding + underflow
        if self.name == "dk":
            # A kernel takes delta from its own output, whose error is known.
            shift = (self.dout * (self.kernels_out - self.out)).sum(3, keepdim=True)
            total += 2 * ((terms.weights * self._each(shift)) @ terms.vectors).norm()
        return float(total)

    def _deviations(self, vectors: Tensor) -> Iterator[Tensor]:
        """The norm of what does average out: first with independent terms, and then for each way of lining up."""
        terms = self.terms
        u = self.budget.u
        # The largest error that each rounding can leave in a term's scalar.
        roundings = [terms.exp_error * terms.scalars]
        # The values that are rounded. Terms that agree in one of them can round alike.
        rounded = [terms.probs]
        # The errors that neighbouring terms can share.
        of_runs = [u * terms.scalars[:, None] * terms.vectors]
        if self.name != "dq":  # each term has another query, and so another LSE
            roundings.append(terms.lse_error * terms.scalars)
        if self.name != "dv":
            roundings += [u * terms.scalars, u * terms.weights * terms.dprobs]
            rounded += [terms.scalars, terms.dprobs]
        if self.name == "dk":
            # In place of its output, a kernel may take delta from sums that are as inexact.
            noise = (self.dout * self._of_queries(self.reference.budget["out"])).norm(dim=3, keepdim=True) / 3
            roundings.append(terms.weights * self._each(noise))
            of_runs.append((terms.weights * terms.delta * terms.lse_error)[:, None] * vectors)
        errors = (torch.stack(roundings, 1)[:, :, None] * vectors[:, None]).flatten(1)

        yield errors.norm()
        number = torch.arange(len(errors), device=errors.device)
        for sets in (*runs(number), terms.head):
            yield summed_by(sets, torch.cat(of_runs, 1))
        for values in rounded:
            for sets in alike(values.abs().log(), u):
                yield summed_by(sets, errors)

    def _slack(self) -> Tensor | float:
        """Each scalar's errors that are too small to be worth a finer account."""
        block = self.block
        budget = self.budget
        underflow = budget.eta * (1 if block.visible is None else block.visible.double())
        gain = 1 if block.gain is None else block.gain
        if self.name == "dv":
            return underflow * gain
        relative: Tensor | float = budget.g(self.v.shape[3])
        for meaning in budget.meanings:
            more = meaning.gradient_error(budget, block)
            if more is not None:
                relative = relative + more
        size_of_dprobs = gain * (self.dout.abs() @ self.v.abs().mT)
        size_of_delta = (self.dout * self.out).abs().sum(3, keepdim=True)
        size = size_of_dprobs + size_of_delta
        of_dlogits = budget.through_logits(block, underflow * (1 + size) + block.probs * size * relative)
        held_smaller = max(meaning.gradient_underflow() for meaning in budget.meanings)
        return budget.s * of_dlogits + underflow * held_smaller
