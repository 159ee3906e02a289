"""Tests a failing kernel's results against the oracle under each hypothesis."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from attn_conformance import features
from attn_conformance.attention import Attention
from attn_conformance.cases import variations
from attn_conformance.cases.problem import GRADIENTS, PER_KEY, Results
from attn_conformance.features.meaning import Hypothesis, OtherLse
from attn_conformance.measure import probes
from attn_conformance.measure.budget import ELEMENT_LIMIT
from attn_conformance.measure.compare import Comparison, Miss
from attn_conformance.measure.expected import Expected
from attn_conformance.reports.clauses import Clause

FORWARD = (Clause.MASK, Clause.OUTPUT, Clause.EMPTY_OUTPUT)
# Past this many logits, hypotheses are tried on a sample of the queries.
_SCORES = {"cpu": 2**22, "cuda": 2**27}
_SAMPLE = 64
# A hypothesis must leave less than this share of what it sets out to explain.
_LEFT_OVER = 1 / 3


def _under(hypothesis: Hypothesis, expected: Expected, member: int = 0) -> list[Attention]:
    """Other KV heads hold for one `member` of each group at a time: a copy for each query head would not fit."""
    attentions = expected.reading(hypothesis.kv_head, member) if hypothesis.kv_head else expected.attentions
    return [each.but(hypothesis.options, hypothesis.hidden_logit) for each in attentions]


def _plainest(fitting: list[Hypothesis]) -> list[Hypothesis]:
    ids = {hypothesis.id for hypothesis in fitting}
    return [hypothesis for hypothesis in fitting if hypothesis.unless not in ids]


def _fits(comparison: Comparison, name: str, other: Tensor, skip: Tensor | None, failing: bool) -> bool:
    """Whether a result is `other` up to rounding. A failing one must also be far nearer to it than to the truth."""
    got = comparison.got[name]
    residual = comparison.error(name, got, other)
    error = comparison.error(name, got)
    # The budget is that of the problem asked, so the difference between the two gets rounding of its own.
    apart = (other - comparison.right[name]).abs().nan_to_num(0, 0, 0)
    if name == "lse":
        apart += other.abs().nan_to_num(0, 0, 0) / 8
    share = max(8 * comparison.arithmetic.u, 1e-3)
    slack = ELEMENT_LIMIT * comparison.budget(name) + share * (apart + apart.mean(2, keepdim=True) + apart.mean())
    if skip is not None:
        residual = residual.masked_fill(skip, 0)
        error = error.masked_fill(skip, 0)
    # An output that is far too small is about as far from the truth as any other that is.
    at_stake = min(error.norm(), other.norm()) if name == "out" else error.norm()
    return bool((residual <= slack).all()) and not (failing and residual.norm() >= _LEFT_OVER * at_stake)


def _without_lse(expected: Expected) -> Tensor | None:
    return None if expected.has_sinks else expected.empty


class Fits:
    """The hypotheses that agree with all that a kernel returned on one section."""

    def __init__(self, comparison: Comparison, misses: Mapping[Clause, Miss]) -> None:
        self._whole = comparison
        self.misses = misses
        self.problem = comparison.problem

    @cached_property
    def comparison(self) -> Comparison:
        """A hypothesis may see every key, so a large section is cut down to a sample with its first bad rows."""
        whole = self._whole
        problem = self.problem
        section = whole.section
        heads = len(whole.section.kv_heads) * problem.group
        scores = heads * sum(len(batch.sequences) * len(batch.rows) * batch.keys for batch in section.batches)
        if problem.sample or scores <= _SCORES.get(problem.q.device.type, 0) or max(problem.q_lens) <= _SAMPLE:
            return whole
        firsts = (miss for miss in self.misses.values() if miss.first and miss.name not in PER_KEY)
        bad = (section.place("out", int(section.in_problem("out", torch.tensor(miss.first[0]))))[1] for miss in firsts)
        sample = replace(section, problem=replace(problem, sample=_SAMPLE), also=tuple(bad))
        return Comparison(Expected(sample), whole.answer)

    @property
    def expected(self) -> Expected:
        return self.comparison.expected

    @property
    def got(self) -> Results:
        return self.comparison.got

    @cached_property
    def forward(self) -> list[Hypothesis]:
        if not self.misses.keys() & {*FORWARD}:
            return []
        return _plainest([*filter(None, map(self._fitted_forward, self._hypotheses()))])

    @cached_property
    def backward(self) -> list[Hypothesis]:
        def fits(hypothesis: Hypothesis) -> bool:
            return any(self._fits_backward(self._gradients(hypothesis, saved)) for saved in (True, False))

        return _plainest([*filter(fits, self._hypotheses())])

    @cached_property
    def lse(self) -> list[OtherLse]:
        skip = _without_lse(self.expected)
        transposed = OtherLse("lse-layout", "the LSE is stored as [Sq, H] and read as [H, Sq]")
        fitting = [other for other, values in self._other_lses() if _fits(self.comparison, "lse", values, skip, True)]
        return fitting + [transposed] * self._lse_is_transposed()

    def mean_of_v(self, rows: Tensor) -> bool:
        """Whether these rows of the output hold the mean of all their sequence's V."""
        expected = self._whole.expected
        mean = expected.for_each_query([each.v.mean(2, keepdim=True) for each in expected.attentions])
        size = expected.for_each_query([each.v.abs().mean(2, keepdim=True) for each in expected.attentions])
        near = (self._whole.got["out"] - mean).abs() <= (4 * self._whole.arithmetic.u + 1e-5) * size
        return bool((near | ~rows).all())

    def _hypotheses(self) -> Iterator[Hypothesis]:
        problem = self.problem
        for meaning in features.in_use(problem.options):
            yield from meaning.hypotheses(problem)
        if 1 < problem.kv_heads < problem.heads:
            sentence = "query head h reads KV head h % Hkv, not h // (Hq / Hkv)"
            yield Hypothesis("gqa-order", sentence, kv_head=lambda heads: heads % problem.kv_heads)

    def _other_lses(self) -> Iterator[tuple[OtherLse, Tensor]]:
        expected = self.expected
        problem = self.problem
        right = self.comparison.right["lse"]
        yield self._rebased(right)
        for other in (other for meaning in features.in_use(problem.options) for other in meaning.other_lses()):
            values = (
                expected.forward(_under(Hypothesis("", "", other.options), expected))[1] if other.options else right
            )
            if other.offset:
                offsets = (other.offset(each.options, each.position)[None] for each in expected.visibilities)
                values = values + expected.section.pack("lse", offsets)
            yield other, values

    def _lse_is_transposed(self) -> bool:
        whole = self._whole
        batch, *others = whole.section.batches
        right = whole.right["lse"]
        if others or right.shape[:2] != (len(batch.sequences) * batch.queries, self.problem.heads):
            return False
        by_token = right.reshape(len(batch.sequences), self.problem.heads, batch.queries).mT.reshape(right.shape)
        return _fits(whole, "lse", by_token, _without_lse(whole.expected), failing=True)

    def _fitted_forward(self, hypothesis: Hypothesis) -> Hypothesis | None:
        expected = self.expected
        other = _under(hypothesis, self.expected)
        leaks = hypothesis.hidden_logit is not None
        visibilities = [each.visibility.unmasked() if leaks else each.visibility for each in other]
        seen = expected.count_keys(visibilities)
        if not seen.any():  # an output of nothing but zeros has too many possible causes
            return None
        out, lse = expected.forward(other)
        failing = bool(self.misses.keys() & {Clause.OUTPUT, Clause.EMPTY_OUTPUT})
        for member in range(1, self.problem.group if hypothesis.kv_head else 1):
            own = slice(None), slice(member, None, self.problem.group)
            out[own], lse[own] = (x[own] for x in expected.forward(_under(hypothesis, expected, member)))
        # NaN in a row that the kernel takes for empty is a second fault, and no evidence against the first.
        if not _fits(self.comparison, "out", out, (seen == 0) & self.got["out"].isnan(), failing):
            return None
        if "lse" in self.got and not _fits(self.comparison, "lse", lse, seen == 0, failing=False):
            # A first try at declaring a kernel often has the LSE's base wrong as well.
            base, rebased = self._rebased(lse)
            if not _fits(self.comparison, "lse", rebased, seen == 0, failing=False):
                return None
            hypothesis = hypothesis._replace(sentence=f"{hypothesis.sentence}; also, the {base.sentence}")
        if leaks or not hypothesis.counted:
            return hypothesis if failing or self._probes_leak(hypothesis) else None
        for keys, got in probes.outputs(self.comparison).items():
            counts = expected.probe_counts(keys, visibilities)
            if probes.miscounted(self.comparison.arithmetic, got=got, counts=counts, keys_seen=seen).any():
                return None
        return hypothesis

    def _rebased(self, lse: Tensor) -> tuple[OtherLse, Tensor]:
        if self.comparison.answer.lse_base == "e":
            return OtherLse("lse-base-2", "LSE is base 2"), lse / math.log(2)
        return OtherLse("lse-base-2", "LSE is declared base 2, and is the natural log"), lse * math.log(2)

    def _probes_leak(self, hypothesis: Hypothesis) -> bool:
        """Whether the probes show hidden keys at the weight that the hypothesis gives them."""
        for keys, got in probes.outputs(self.comparison).items():
            probed = self.expected.of(self.problem.changed(variations.probe(self.problem, *keys)))
            if not torch.allclose(got.double(), probed.forward(_under(hypothesis, probed))[0], rtol=0.03, atol=1e-6):
                return False
        return True

    def _fits_backward(self, gradients: Results) -> bool:
        failing = {miss.name for miss in self.misses.values()}
        names = GRADIENTS if self.comparison is self._whole else ("dq",)  # a sample gives no key its whole gradient
        # Gradients that have all but vanished agree with any hypothesis under which they vanish.
        left_over = sum(float((self.got[name] - gradients[name]).norm()) for name in names)
        if failing.isdisjoint(names) or not left_over < _LEFT_OVER * sum(
            float(self.got[n].double().norm()) for n in names
        ):
            return False
        return all(_fits(self.comparison, name, gradients[name], None, name in failing) for name in names)

    def _gradients(self, hypothesis: Hypothesis, saved: bool) -> Results:
        """The gradients of another problem; with `saved`, from the right forward pass's output and LSE."""
        total = self._gradients_of(0, hypothesis, saved)
        for member in range(1, self.problem.group if hypothesis.kv_head else 1):
            total = {name: x.add_(total[name]) for name, x in self._gradients_of(member, hypothesis, saved).items()}
        return total

    def _gradients_of(self, member: int, hypothesis: Hypothesis, saved: bool) -> Results:
        assert self.problem.dout is not None
        section = self.expected.section
        douts = self.expected.wide("out", self.problem.dout)
        if hypothesis.kv_head:
            douts = [x * (torch.arange(x.shape[1]) % self.problem.group == member).to(x)[:, None, None] for x in douts]
        states = (section.split(name, self.comparison.right[name]) for name in ("out", "lse"))
        pieces = []
        for attention, dout, *state in zip(_under(hypothesis, self.expected, member), douts, *states, strict=True):
            dq, dk, dv = (x.new_zeros(x.shape) for x in (attention.q, attention.k, attention.v))
            for block in attention.blocks():
                if saved:
                    block.out, lse = (x.transpose(1, 2)[:, :, block.rows] for x in state)
                    block.probs *= (block.lse - lse).exp().masked_fill(lse == -math.inf, 0)
                attention.backward(block, dout[:, :, block.rows], None, dq, dk, dv)
            pieces.append((dq, dk, dv))
        return {name: section.pack(name, each) for name, each in zip(GRADIENTS, zip(*pieces, strict=True), strict=True)}
