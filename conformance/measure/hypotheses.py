"""Tests a failing kernel's results against the oracle under each hypothesis."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice

import torch
from torch import Tensor

from attn_conformance import features
from attn_conformance.attention import Attention
from attn_conformance.cases import variations
from attn_conformance.cases.problem import GRADIENTS, PER_KEY, Results
from attn_conformance.features.meaning import Hypothesis, OtherLse
from attn_conformance.measure import probes, tile_slips, wrong_scales
from attn_conformance.measure.budget import ELEMENT_LIMIT
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.misses import Miss
from attn_conformance.measure.output_rows import OutputRow
from attn_conformance.measure.sizes import norms
from attn_conformance.reports.clauses import Clause
from attn_conformance.visibility import Visibility

FORWARD = (Clause.MASK, Clause.OUTPUT, Clause.EMPTY_OUTPUT)
# Past this many logits, hypotheses are tried on a sample of the queries.
_SCORES = {"cpu": 2**22, "cuda": 2**27}
_SAMPLE = 64
# A hypothesis must leave less than this share of what it sets out to explain.
_LEFT_OVER = 1 / 3
# A wrong sum of weights only scales each row, and among fewer rows some tile size would give such factors by chance.
_FEWEST_ROWS = 4


def _under(hypothesis: Hypothesis, expected: Expected, member: int = 0) -> list[Attention]:
    """Other KV heads hold for one `member` of each group at a time: a copy for each query head would not fit."""
    if hypothesis.problem:
        expected = expected.of(replace(hypothesis.problem, sample=expected.problem.sample))
    attentions = expected.reading(hypothesis.kv_head, member) if hypothesis.kv_head else expected.attentions
    return [each.but(hypothesis.options, hypothesis.hidden_logit) for each in attentions]


def _plainest(fitting: list[Hypothesis]) -> list[Hypothesis]:
    ids = {hypothesis.id for hypothesis in fitting}
    return [hypothesis for hypothesis in fitting if hypothesis.unless not in ids]


def fits(comparison: Comparison, name: str, other: Tensor, *, skip: Tensor | None, failing: bool) -> bool:
    """Whether a result is `other` up to rounding. A `failing` one must also be far nearer to it than to the truth."""
    got = comparison.got[name]
    residual = comparison.error(name, got, other)
    error = comparison.error(name, got)
    if skip is not None:
        residual = residual.masked_fill(skip, 0)
        error = error.masked_fill(skip, 0)
    # The budget is that of the problem asked, so the difference between the two gets rounding of its own.
    apart = (other - comparison.right[name]).abs().nan_to_num(0, 0, 0)
    if name == "lse":
        apart += other.abs().nan_to_num(0, 0, 0) / 8
    share = max(8 * comparison.arithmetic.u, 1e-3)
    slack = ELEMENT_LIMIT * comparison.budget(name) + share * (apart + apart.mean(2, keepdim=True) + apart.mean())
    if not (residual <= slack).all():
        return False
    # An output that is far too small is about as far from the truth as any other that is.
    at_stake = min(error.norm(), other.norm()) if name == "out" else error.norm()
    return not (failing and residual.norm() >= _LEFT_OVER * at_stake)


def _without_lse(expected: Expected) -> Tensor | None:
    """The rows whose LSE is a sentinel, which is a matter of its own."""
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
        if not self._is_too_large():
            return self._whole
        section = self._whole.section
        of_queries = [miss for miss in self.misses.values() if miss.first and miss.name not in PER_KEY]
        bad = tuple(section.place_of_own("out", miss.first[0])[1] for miss in of_queries)
        sample = replace(section, problem=replace(self.problem, sample=_SAMPLE), also=bad)
        return Comparison(Expected(sample), self._whole.answer)

    def _is_too_large(self) -> bool:
        problem = self.problem
        if problem.sample or max(problem.q_lens) <= _SAMPLE:
            return False
        section = self._whole.section
        heads = len(section.kv_heads) * problem.group
        scores = heads * sum(len(batch.sequences) * len(batch.rows) * batch.keys for batch in section.batches)
        return scores > _SCORES.get(problem.q.device.type, 0)

    @property
    def expected(self) -> Expected:
        return self.comparison.expected

    @property
    def got(self) -> Results:
        return self.comparison.got

    @cached_property
    def forward(self) -> list[Hypothesis]:
        """Those that explain a failure of the forward pass."""
        if self.misses.keys().isdisjoint(FORWARD):
            return []
        of_scales = wrong_scales.hypotheses(self._whole, self.misses.get(Clause.OUTPUT))
        fitted = [self._fitted_forward(hypothesis) for hypothesis in chain(self._hypotheses(), of_scales)]
        named = _plainest([hypothesis for hypothesis in fitted if hypothesis])
        # A feature's own fault can look like a slip in the tiles by chance, so it has the first claim.
        # Padding all but hides a short sequence's keys, which a dropped tile would also seem to explain.
        return named or self._padding() or self.dropped_tile or self._missing_rescale()

    @cached_property
    def dropped_tile(self) -> list[Hypothesis]:
        """The first form that fits, if any does."""
        only_probes_show_it = Clause.MASK in self.misses and Clause.OUTPUT not in self.misses
        if self._wrong_row is None and not only_probes_show_it:
            return []
        for hypothesis in tile_slips.dropped_tiles(self.problem, self._wrong_row):
            if fitted := self._fitted_forward(hypothesis):
                return [fitted]
        return []

    def _padding(self) -> list[Hypothesis]:
        may_smooth = self._whole.arithmetic.int8 and Clause.OUTPUT in self.misses
        fitted = map(self._fitted_forward, tile_slips.attended_padding(self.problem, may_smooth))
        return list(islice(filter(None, fitted), 1))

    def _missing_rescale(self) -> list[Hypothesis]:
        # With equal logits the maximum never grows, so the probes must be right.
        if self._wrong_row is None or Clause.MASK in self.misses:
            return []
        empty = self.expected.empty
        for form in tile_slips.missing_rescales(self._wrong_row):
            if not form.of_values and int((~empty).sum()) < _FEWEST_ROWS:
                continue
            out, lse = form.forward(self.expected)
            if not fits(self.comparison, "out", out, skip=empty, failing=True):
                continue
            if "lse" not in self.got or fits(self.comparison, "lse", lse, skip=empty, failing=False):
                return [form.hypothesis()]
        return []

    @cached_property
    def _wrong_row(self) -> tile_slips.WrongRow | None:
        """The output's worst row that holds numbers. NaN or zeros say too little to choose a form by."""
        miss = self.misses.get(Clause.OUTPUT)
        if miss is None:
            return None
        whole = self._whole
        got = whole.got["out"]
        errors = norms(got - whole.right["out"]).nan_to_num_(0, 0, 0)
        errors *= miss.bad.any(2, keepdim=True) & got.any(2, keepdim=True)
        if not errors.any():
            return None
        token, head = divmod(int(errors.argmax()), got.shape[1])
        return tile_slips.WrongRow(OutputRow(whole.expected, token, head), got[token, head].double())

    @cached_property
    def backward(self) -> list[Hypothesis]:
        """Those that explain wrong gradients after a right forward pass."""
        named = _plainest([hypothesis for hypothesis in self._hypotheses() if self._fits_backward(hypothesis)])
        lost_keys = ~self.got["dv"].any(2) & self.comparison.right["dv"].any(2)
        if named or not lost_keys.any():
            return named
        dropped = filter(self._fits_backward, tile_slips.dropped_tiles(self.problem, None))
        return list(islice(dropped, 1))

    @cached_property
    def lse(self) -> list[OtherLse]:
        """Those that explain a wrong LSE beside a right output."""
        skip = _without_lse(self.expected)
        fitting = []
        for other, values in self._other_lses():
            if fits(self.comparison, "lse", values, skip=skip, failing=True):
                fitting.append(other)
        if self._lse_is_transposed():
            fitting.append(OtherLse("lse-layout", "the LSE is stored as [Sq, H] and read as [H, Sq]"))
        return fitting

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

    def _later_members(self, hypothesis: Hypothesis) -> range:
        """The members of a group, past the first, that need a pass of their own. See `_under`."""
        return range(1, self.problem.group if hypothesis.kv_head else 1)

    # The LSE

    def _other_lses(self) -> Iterator[tuple[OtherLse, Tensor]]:
        yield self._rebased(self.comparison.right["lse"])
        for meaning in features.in_use(self.problem.options):
            for other in meaning.other_lses():
                yield other, self._values_of(other)

    def _values_of(self, other: OtherLse) -> Tensor:
        expected = self.expected
        values = self.comparison.right["lse"]
        if other.options:
            _, values = expected.forward(_under(Hypothesis(other.id, other.sentence, other.options), expected))
        if other.offset:
            offsets = [other.offset(each.options, each.position)[None] for each in expected.visibilities]
            values = values + expected.section.pack("lse", offsets)
        return values

    def _rebased(self, lse: Tensor) -> tuple[OtherLse, Tensor]:
        if self.comparison.answer.lse_base == "e":
            return OtherLse("lse-base-2", "LSE is base 2"), lse / math.log(2)
        return OtherLse("lse-base-2", "LSE is declared base 2, and is the natural log"), lse * math.log(2)

    def _lse_is_transposed(self) -> bool:
        """It can be told only where the section holds all the queries and heads of sequences of one length."""
        whole = self._whole
        batch, *others = whole.section.batches
        right = whole.right["lse"]
        if others or right.shape[:2] != (len(batch.sequences) * batch.queries, self.problem.heads):
            return False
        misread = right.reshape(len(batch.sequences), self.problem.heads, batch.queries).mT.reshape(right.shape)
        return fits(whole, "lse", misread, skip=_without_lse(whole.expected), failing=True)

    # The forward pass

    def _fitted_forward(self, hypothesis: Hypothesis) -> Hypothesis | None:
        """The hypothesis if the output, the LSE and the probes all agree with it, and with any word on the LSE."""
        attentions = _under(hypothesis, self.expected)
        leaks = hypothesis.hidden_logit is not None
        visibilities = [each.visibility.unmasked() if leaks else each.visibility for each in attentions]
        seen = self.expected.count_keys(visibilities)
        if not seen.any():  # an output of nothing but zeros has too many possible causes
            return None
        out, lse = self._forward_under(hypothesis, attentions)
        failing = not self.misses.keys().isdisjoint((Clause.OUTPUT, Clause.EMPTY_OUTPUT))
        empty = seen == 0
        # NaN in a row that the kernel takes for empty is a second fault, and no evidence against the first.
        if not fits(self.comparison, "out", out, skip=empty & self.got["out"].isnan(), failing=failing):
            return None
        if "lse" in self.got and not fits(self.comparison, "lse", lse, skip=empty, failing=False):
            # A first try at declaring a kernel often has the LSE's base wrong as well.
            base, rebased = self._rebased(lse)
            if not fits(self.comparison, "lse", rebased, skip=empty, failing=False):
                return None
            hypothesis = hypothesis._replace(sentence=f"{hypothesis.sentence}; also, the {base.sentence}")
        if hypothesis.problem:  # a probe has other scales
            return hypothesis
        if leaks or not hypothesis.counted or probes.are_weighted(self.problem):
            agrees = failing or self._probes_leak(hypothesis)
        else:
            agrees = self._probes_count(visibilities, seen)
        return hypothesis if agrees else None

    def _forward_under(self, hypothesis: Hypothesis, attentions: list[Attention]) -> tuple[Tensor, Tensor]:
        out, lse = self.expected.forward(attentions)
        for member in self._later_members(hypothesis):
            heads = slice(member, None, self.problem.group)
            members_out, members_lse = self.expected.forward(_under(hypothesis, self.expected, member))
            out[:, heads] = members_out[:, heads]
            lse[:, heads] = members_lse[:, heads]
        return out, lse

    def _probes_count(self, visibilities: list[Visibility], seen: Tensor) -> bool:
        """Whether the probes count the keys that these let through."""
        for keys, got in probes.outputs(self.comparison).items():
            counts = self.expected.probe_counts(keys, visibilities)
            if probes.miscounted(self.comparison.arithmetic, got=got, counts=counts, keys_seen=seen).any():
                return False
        return True

    def _probes_leak(self, hypothesis: Hypothesis) -> bool:
        """Whether the probes show hidden keys at the weight that the hypothesis gives them."""
        for keys, got in probes.outputs(self.comparison).items():
            probe = self.problem.changed(variations.probe(self.problem, *keys))
            probed = self.expected.of(replace(probe, decoded=True))  # a probe is read as if its format were exact
            out, _ = probed.forward(_under(hypothesis, probed))
            if not torch.allclose(got.double(), out, rtol=0.03, atol=1e-6):
                return False
        return True

    # The backward pass

    def _fits_backward(self, hypothesis: Hypothesis) -> bool:
        """A backward pass may go on from the output and the LSE that it saved, or work them out again."""
        return any(self._gradients_fit(self._gradients(hypothesis, saved=saved)) for saved in (True, False))

    def _gradients_fit(self, gradients: Results) -> bool:
        failing = {miss.name for miss in self.misses.values()}
        names = GRADIENTS if self.comparison is self._whole else ("dq",)  # a sample gives no key its whole gradient
        if failing.isdisjoint(names):
            return False
        # Gradients that have all but vanished agree with any hypothesis under which they vanish.
        left_over = sum(float((self.got[name] - gradients[name]).norm()) for name in names)
        size = sum(float(self.got[name].double().norm()) for name in names)
        if not left_over < _LEFT_OVER * size:
            return False
        return all(fits(self.comparison, name, gradients[name], skip=None, failing=name in failing) for name in names)

    def _gradients(self, hypothesis: Hypothesis, *, saved: bool) -> Results:
        """The gradients of another problem; with `saved`, from the right forward pass's output and LSE."""
        total = self._gradients_of(0, hypothesis, saved=saved)
        for member in self._later_members(hypothesis):
            for name, share in self._gradients_of(member, hypothesis, saved=saved).items():
                total[name] = total[name] + share
        return total

    def _gradients_of(self, member: int, hypothesis: Hypothesis, *, saved: bool) -> Results:
        assert self.problem.dout is not None
        section = self.expected.section
        attentions = _under(hypothesis, self.expected, member)
        douts = self.expected.wide("out", self.problem.dout)
        outs = section.split("out", self.comparison.right["out"])
        lses = section.split("lse", self.comparison.right["lse"])
        pieces = []
        for attention, dout, out, lse in zip(attentions, douts, outs, lses, strict=True):
            if hypothesis.kv_head:
                is_member = torch.arange(dout.shape[1]) % self.problem.group == member
                dout = dout * is_member.to(dout)[:, None, None]
            state = (out.transpose(1, 2), lse.transpose(1, 2)) if saved else None
            pieces.append(_backward(attention, dout, state))
        return {name: section.pack(name, [piece[name] for piece in pieces]) for name in GRADIENTS}


def _backward(attention: Attention, dout: Tensor, state: tuple[Tensor, Tensor] | None) -> Results:
    """`state` is an output and an LSE, which take the place of the attention's own."""
    dq = torch.zeros_like(attention.q)
    dk = attention.k.new_zeros(attention.k.shape)
    dv = attention.v.new_zeros(attention.v.shape)
    for block in attention.blocks():
        if state:
            block.out = state[0][:, :, block.rows]
            lse = state[1][:, :, block.rows]
            block.probs *= (block.lse - lse).exp().masked_fill(lse == -math.inf, 0)
        attention.backward(block, dout[:, :, block.rows], None, dq, dk, dv)
    return {"dq": dq, "dk": dk, "dv": dv}
