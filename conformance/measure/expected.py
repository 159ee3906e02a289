"""What one section of a problem should give: computed once, and only as far as some answer needs it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from attn_conformance import features
from attn_conformance.attention import Attention, widened
from attn_conformance.blocks import sum_groups
from attn_conformance.cases import variations
from attn_conformance.cases.problem import PER_KEY, Data, Problem, Results
from attn_conformance.measure.budget import Budget
from attn_conformance.measure.sections import Section
from attn_conformance.rounding import Arithmetic
from attn_conformance.visibility import Visibility

# The results whose rounding errors are independent. dV sums dO with weights of one sign, so it needs dO to be noise.
_INDEPENDENT = {
    Data.INDEPENDENT: ("out", "lse", "dq", "dk", "dv", "dq_lse", "dk_lse"),
    Data.INDEPENDENT_QKV: ("out", "lse", "dq", "dk"),
}


@dataclass(frozen=True)
class Reference:
    arithmetic: Arithmetic
    right: Results
    budget: Results
    sigma: Results  # of the results whose errors are independent
    # By result: whether its budget would catch zeros, and a small error. That is the same for every answer.
    catches: dict[str, tuple[bool, bool]] = field(default_factory=dict)


def arithmetic_of(problem: Problem, precision: str) -> Arithmetic:
    lined_up = problem.data in (Data.UNKNOWN, Data.INDEPENDENT_QKV)
    arithmetic = replace(Arithmetic.of(problem.q.dtype, precision), lined_up=lined_up)
    for meaning in features.in_use(problem.options):
        arithmetic = meaning.arithmetic(arithmetic, problem)
    return arithmetic


class Expected:
    def __init__(self, section: Section) -> None:
        self.section = section
        self.problem = section.problem
        self.visibilities = [section.visibility(batch) for batch in section.batches]
        self._references: dict[Arithmetic, Reference] = {}
        self._probes: dict[tuple[int, int], Tensor] = {}

    def of(self, problem: Problem) -> "Expected":
        """The same section of a variation."""
        return Expected(replace(self.section, problem=problem))

    # Who sees whom

    @cached_property
    def keys_seen(self) -> Tensor:
        return self.count_keys(self.visibilities)

    def count_keys(self, visibilities: list[Visibility]) -> Tensor:
        return self.section.pack("out", (each.counts[0] for each in visibilities))

    @cached_property
    def empty(self) -> Tensor:
        return self.keys_seen == 0

    @cached_property
    def _viewers(self) -> list[Tensor]:
        """How many queries of its group see each key."""
        visibilities = self.visibilities
        if self.problem.sample:
            visibilities = [self.section.visibility(b._replace(rows=range(b.queries))) for b in self.section.batches]
        counts = (each.counts[1] for each in visibilities)
        return [x if x.shape[1] == 1 else sum_groups(x, len(self.section.kv_heads)) for x in counts]

    @cached_property
    def unseen(self) -> Tensor:
        return self.section.pack("dk", (x == 0 for x in self._viewers))

    @cached_property
    def any_empty(self) -> bool:
        return not all(each.counts[0].all() for each in self.visibilities)

    @cached_property
    def any_unseen(self) -> bool:
        return not all(x.all() for x in self._viewers)

    @cached_property
    def any_live(self) -> bool:
        return any(each.counts[0].any() for each in self.visibilities)

    def idle(self, name: str) -> Tensor | None:
        """Where result `name` belongs to an empty row or an unseen key; None if nowhere."""
        if name in PER_KEY:
            return self.unseen if self.any_unseen else None
        return self.empty if self.any_empty else None

    def probe_counts(self, keys: tuple[int, int], under: list[Visibility] | None = None) -> Tensor:
        """For a probe of `keys`, how many visible keys feed each output element."""
        if under is None and keys in self._probes:
            return self._probes[keys]
        marks = variations.one_hot(keys[1] - keys[0], self.problem.v.shape[2], self.problem.q.device).float()

        def count(visibility: Visibility) -> Tensor:
            own = slice(min(keys[0], visibility.keys), min(keys[1], visibility.keys))
            return visibility.grid(slice(0, len(visibility.rows)), own).float() @ marks[: own.stop - own.start]

        counts = self.section.pack("out", map(count, under or self.visibilities))
        return counts if under else self._probes.setdefault(keys, counts)

    # The right results

    def wide(self, name: str, x: Tensor) -> list[Tensor]:
        """One of the problem's tensors, shaped like result `name`, in float64 for each batch."""
        return [*map(widened, self.section.split(name, self.section.cut(name, x)))]

    @cached_property
    def attentions(self) -> list[Attention]:
        tensors = self.wide("dq", self.problem.q), self.wide("dk", self.problem.k), self.wide("dv", self.problem.v)
        return [Attention.of(*each) for each in zip(*tensors, self.visibilities, strict=True)]

    def reading(self, kv_head: Callable[[Tensor], Tensor], member: int) -> list[Attention]:
        """The attentions, with each group reading the KV head that `kv_head` gives to one of its members."""
        section = self.section
        heads = kv_head(torch.arange(self.problem.heads)[section.heads()][member :: self.problem.group])
        k, v = (section.split("dk", x[section.tokens("dk")][:, heads]) for x in (self.problem.k, self.problem.v))
        tensors = self.wide("dq", self.problem.q), map(widened, k), map(widened, v)
        return [Attention.of(*each) for each in zip(*tensors, self.visibilities, strict=True)]

    def forward(self, attentions: list[Attention] | None = None) -> tuple[Tensor, Tensor]:
        outs, lses = zip(*(attention.forward() for attention in attentions or self.attentions), strict=True)
        return self.section.pack("out", outs), self.section.pack("lse", lses)

    @cached_property
    def has_sinks(self) -> bool:
        """Whether something other than the keys takes a share of the softmax."""
        return any(attention.blank()[1].isfinite().any() for attention in self.attentions)

    def reference(self, precision: str, upstream: int) -> Reference:
        """`upstream` says how many losses to differentiate: none, that on the output, or that on the LSE too."""
        arithmetic = arithmetic_of(self.problem, precision)
        kept = self._references.get(arithmetic)
        if kept is None or not {"out", *("dq", "dq_lse")[:upstream]} <= kept.right.keys():
            given = [self.wide("out", x) for x in (self.problem.dout, self.problem.dlse)[:upstream] if x is not None]
            solved = [self._solve(arithmetic, *each) for each in zip(self.attentions, *given, strict=True)]
            right, budget, sigma = (
                {name: self.section.pack(name, [piece.pop(name) for piece in pieces]) for name in [*pieces[0]]}
                for pieces in zip(*solved, strict=True)
            )
            kept = self._references[arithmetic] = Reference(arithmetic, right, budget, sigma)
        return kept

    @cached_property
    def live_queries(self) -> int:
        return int((~self.empty).any(1).sum())

    def _solve(
        self, arithmetic: Arithmetic, attention: Attention, dout: Tensor | None = None, dlse: Tensor | None = None
    ) -> tuple[Results, Results, Results]:
        right = dict(zip(("out", "lse"), attention.blank(), strict=True))
        like = {} if dout is None else {"dq": attention.q, "dk": attention.k, "dv": attention.v}
        like |= {} if dlse is None else {"dq_lse": attention.q, "dk_lse": attention.k}
        right |= {name: x.new_zeros(x.shape) for name, x in like.items()}
        budgets = [Budget(attention, arithmetic, 1, right)]
        if independent := _INDEPENDENT.get(self.problem.data):
            budgets.append(Budget(attention, replace(arithmetic, lined_up=False), 2, right))
        for block in attention.blocks():
            right["out"][:, :, block.rows], right["lse"][:, :, block.rows] = block.out, block.lse
            own_dout, own_dlse, dlogits = *(None if x is None else x[:, :, block.rows] for x in (dout, dlse)), None
            if dout is not None:
                dlogits = attention.backward(block, own_dout, None, right["dq"], right["dk"], right["dv"])
            if dlse is not None:
                attention.backward(block, None, own_dlse, right["dq_lse"], right["dk_lse"])
            for budget in budgets:
                budget.add(block, own_dout, dlogits, own_dlse)
        bound, *sigma = ({name: budget.finish(name, x) for name, x in right.items()} for budget in budgets)
        return right, bound, {name: sigma[0][name] for name in independent or () if name in right}

    @cached_property
    def value_range(self) -> tuple[Tensor, Tensor]:
        """For each output element, the least and greatest V among the keys that some query of its KV head sees."""
        lows = []
        highs = []
        for attention, viewers in zip(self.attentions, self._viewers, strict=True):
            seen = attention.v.masked_fill(viewers == 0, torch.nan)
            seen = torch.nn.functional.pad(seen, (0, 0, 0, 1), value=0.0 if self.has_sinks else torch.nan)
            lows.append(seen.nan_to_num(torch.inf).amin(2, keepdim=True))
            highs.append(seen.nan_to_num(-torch.inf).amax(2, keepdim=True))
        return self.for_each_query(lows), self.for_each_query(highs)

    def for_each_query(self, pieces: list[Tensor]) -> Tensor:
        """Packs what is the same for all the queries of a KV head, given as [B, Hkv, 1, n]."""
        return self.section.pack("out", (x.repeat_interleave(self.problem.group, 1) for x in pieces))
