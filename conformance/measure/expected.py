"""What one section of a problem should give: computed once, and only as far as some answer needs it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from attn_conformance import features
from attn_conformance.attention import Attention, widened
from attn_conformance.blocks import sum_groups
from attn_conformance.cases import variations
from attn_conformance.cases.problem import PER_KEY, Data, Problem, Results
from attn_conformance.cases.user_input import InputError
from attn_conformance.features.kv_format import attended
from attn_conformance.measure import int8_budget
from attn_conformance.measure.budget import Budget
from attn_conformance.measure.sections import Section
from attn_conformance.measure.sharpness import Sharpness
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
    # What `Comparison` has worked out of each result's, which is the same for many answers.
    sharpness: dict[Hashable, Sharpness | None] = field(default_factory=dict)


def arithmetic_of(problem: Problem, precision: str) -> Arithmetic:
    lined_up = problem.data in (Data.UNKNOWN, Data.INDEPENDENT_QKV)
    arithmetic = replace(Arithmetic.of(problem.dtype, precision), lined_up=lined_up)
    for meaning in features.in_use(problem.options):
        arithmetic = meaning.arithmetic(arithmetic, problem)
    return arithmetic


def _require_numbers(attention: Attention, right: Results, upstream: Sequence[Tensor | None]) -> None:
    """A kernel cannot be held to NaN that its `score_mod` makes of finite inputs."""
    if attention.visibility.options.get("score_mod") is None or not attention.is_finite:
        return
    if right["lse"].isnan().any():
        raise InputError("score_mod gives NaN or +inf for a key that a query sees, so there is no right answer")
    if "dq" in right and not right["dq"].isfinite().all() and all(x is None or x.isfinite().all() for x in upstream):
        raise InputError(
            "the derivative of score_mod is not finite for a key that a query sees, so there is no right gradient;"
            " both branches of a torch.where need a finite one"
        )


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
            unsampled = [batch._replace(rows=range(batch.queries)) for batch in self.section.batches]
            visibilities = [self.section.visibility(batch) for batch in unsampled]
        counts = [each.counts[1] for each in visibilities]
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
        if under is None:
            self._probes[keys] = counts
        return counts

    # The right results

    def wide(self, name: str, x: Tensor) -> list[Tensor]:
        """One of the problem's tensors, shaped like result `name`, in float64 for each batch."""
        return [*map(widened, self.section.split(name, self.section.cut(name, x)))]

    @cached_property
    def attentions(self) -> list[Attention]:
        return self._attentions_with(self.section.cut("dk", self.problem.k), self.section.cut("dv", self.problem.v))

    def reading(self, kv_head: Callable[[Tensor], Tensor], member: int) -> list[Attention]:
        """The attentions, with each group reading the KV head that `kv_head` gives to one of its members."""
        section = self.section
        query_heads = torch.arange(self.problem.heads)[section.heads()]
        read = kv_head(query_heads[member :: self.problem.group])
        tokens = section.tokens("dk")
        return self._attentions_with(self.problem.k[tokens][:, read], self.problem.v[tokens][:, read])

    @cached_property
    def largest_queries(self) -> list[Tensor]:
        """For each batch, the largest magnitude of each head, among all of a sequence's queries."""
        problem = self.problem
        if problem.options.get("q_scale") is not None:  # then the problem holds codes
            return [int8_budget.largest(attention.q) for attention in self.attentions]
        whole = replace(self.section, problem=replace(problem, sample=None), only=None)
        pieces = whole.split("dq", whole.cut("dq", problem.q))
        return [int8_budget.largest(piece.transpose(1, 2)).double() for piece in pieces]

    def _attentions_with(self, k: Tensor, v: Tensor) -> list[Attention]:
        ks, vs = ([*map(widened, self.section.split("dk", x))] for x in attended(self.problem, k, v))
        batches = zip(self.wide("dq", self.problem.q), ks, vs, self.visibilities, strict=True)
        return [Attention.of(q, k, v, visibility) for q, k, v, visibility in batches]

    def forward(self, attentions: list[Attention] | None = None) -> tuple[Tensor, Tensor]:
        """The output and the LSE."""
        states = [attention.forward() for attention in attentions or self.attentions]
        out = self.section.pack("out", [out for out, _ in states])
        lse = self.section.pack("lse", [lse for _, lse in states])
        return out, lse

    @cached_property
    def has_sinks(self) -> bool:
        """Whether something other than the keys takes a share of the softmax."""
        return any(attention.blank()[1].isfinite().any() for attention in self.attentions)

    def reference(self, precision: str, upstream: int) -> Reference:
        """`upstream` says how many losses to differentiate: none, that on the output, or that on the LSE too."""
        arithmetic = arithmetic_of(self.problem, precision)
        kept = self._references.get(arithmetic)
        needed = ("out", "dq", "dq_lse")[upstream]
        if kept is not None and needed in kept.right:
            return kept
        douts = self._upstream(self.problem.dout if upstream > 0 else None)
        dlses = self._upstream(self.problem.dlse if upstream > 1 else None)
        largest = self.largest_queries if arithmetic.int8 else [None] * len(douts)
        solved = [
            self.solve(arithmetic, attention, dout=dout, dlse=dlse, largest_q=largest_q)
            for attention, dout, dlse, largest_q in zip(self.attentions, douts, dlses, largest, strict=True)
        ]
        self._references[arithmetic] = Reference(
            arithmetic,
            right=self._packed([each.right for each in solved]),
            budget=self._packed([each.budget for each in solved]),
            sigma=self._packed([each.sigma for each in solved]),
        )
        return self._references[arithmetic]

    def _upstream(self, gradient: Tensor | None) -> Sequence[Tensor | None]:
        return [None] * len(self.attentions) if gradient is None else self.wide("out", gradient)

    def _packed(self, of_batches: list[Results]) -> Results:
        """Empties what it is given as it goes, so that no result is held twice for long."""
        names = list(of_batches[0])
        return {name: self.section.pack(name, [results.pop(name) for results in of_batches]) for name in names}

    @cached_property
    def live_queries(self) -> int:
        return int((~self.empty).any(1).sum())

    def solve(
        self,
        arithmetic: Arithmetic,
        attention: Attention,
        *,
        dout: Tensor | None,
        dlse: Tensor | None,
        largest_q: Tensor | None = None,
    ) -> Reference:
        """For one batch, and not yet packed. The results and their budgets come from one walk over the blocks."""
        out, lse = attention.blank()
        right = {"out": out, "lse": lse}
        shaped_like: Results = {}
        if dout is not None:
            shaped_like |= {"dq": attention.q, "dk": attention.k, "dv": attention.v}
        if dlse is not None:
            shaped_like |= {"dq_lse": attention.q, "dk_lse": attention.k}
        right |= {name: x.new_zeros(x.shape) for name, x in shaped_like.items()}
        budgets = [Budget(attention, arithmetic, power=1, right=right, largest_q=largest_q)]
        independent = [name for name in _INDEPENDENT.get(self.problem.data, ()) if name in right]
        if independent:
            unaligned = replace(arithmetic, lined_up=False)
            budgets.append(Budget(attention, unaligned, power=2, right=right, largest_q=largest_q))
        for block in attention.blocks():
            out[:, :, block.rows] = block.out
            lse[:, :, block.rows] = block.lse
            own_dout = None if dout is None else dout[:, :, block.rows]
            own_dlse = None if dlse is None else dlse[:, :, block.rows]
            dlogits = None
            if dout is not None:
                dlogits = attention.backward(block, own_dout, None, right["dq"], right["dk"], right["dv"])
            if dlse is not None:
                attention.backward(block, None, own_dlse, right["dq_lse"], right["dk_lse"])
            for budget in budgets:
                budget.add(block, dout=own_dout, dlogits=dlogits, dlse=own_dlse)
        _require_numbers(attention, right, (dout, dlse))
        bound = {name: budgets[0].finish(name, x) for name, x in right.items()}
        if arithmetic.us and self.problem.options.get("score_mod") and (lse.nan_to_num(0, 0, 0).abs() > 64).any():
            independent = []  # narrow scores of that size all lose the same bits
        sigma = {name: budgets[1].finish(name, right[name]) for name in independent}
        return Reference(arithmetic, right=right, budget=bound, sigma=sigma)

    @cached_property
    def value_range(self) -> tuple[Tensor, Tensor]:
        """For each output element, the least and greatest V among the keys that some query of its KV head sees."""
        lows = []
        highs = []
        for attention, viewers in zip(self.attentions, self._viewers, strict=True):
            seen = attention.v.masked_fill(viewers == 0, torch.nan)
            # A sink averages 0 in. The row of NaN only keeps a sequence with no keys from having no rows.
            seen = torch.nn.functional.pad(seen, (0, 0, 0, 1), value=0.0 if self.has_sinks else torch.nan)
            lows.append(seen.nan_to_num(torch.inf).amin(2, keepdim=True))
            highs.append(seen.nan_to_num(-torch.inf).amax(2, keepdim=True))
        return self.for_each_query(lows), self.for_each_query(highs)

    def for_each_query(self, pieces: list[Tensor]) -> Tensor:
        """Packs what is the same for all the queries of a KV head, given as [B, Hkv, 1, n]."""
        return self.section.pack("out", (x.repeat_interleave(self.problem.group, 1) for x in pieces))
