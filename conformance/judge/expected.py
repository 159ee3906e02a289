"""What a case should give: computed once, and only as far as some backend needs it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from attn_conformance.cases import tensors
from attn_conformance.cases.case import PLAIN, Case
from attn_conformance.cases.tensors import Inputs
from attn_conformance.judge.budget import Arithmetic, Budget, sum_groups
from attn_conformance.judge.problems import batches, dense, pack, problems, visible_counts, visible_sums
from attn_conformance.oracle import Attention
from attn_conformance.reports.records import Clause

# Results by name, packed like `Inputs`: out, lse ([Tq, Hq, 1]), dq, dk, dv, and dq_lse, dk_lse for a loss on the LSE.
Results = dict[str, Tensor]
PER_KEY = ("dk", "dv", "dk_lse")


@dataclass(frozen=True)
class Reference:
    arithmetic: Arithmetic
    right: Results
    budget: Results
    sigma: Results  # empty where the RMS rule does not apply


class Expected:
    def __init__(self, case: Case, device: str = "cpu") -> None:
        self.case, self.device = case, device
        self.group = case.heads // case.kv_heads
        # Who sees whom does not depend on Q, K or V, and for a case that no backend runs, nothing else is needed.
        bare = case.but(d=1, dv=1, values="normal", logits=None, views=PLAIN, fp8=False, latent=False)
        counts = [visible_counts(problem) for problem in problems(tensors.build(bare), device)]
        self.keys_seen = pack(per_row for per_row, _ in counts)
        self.empty = self.keys_seen == 0
        self.unseen = pack(sum_groups(per_key, self.group) for _, per_key in counts) == 0
        self.any_empty, self.any_unseen = bool(self.empty.any()), bool(self.unseen.any())
        self.any_live = not self.empty.all()
        self._references: dict[Arithmetic, Reference] = {}
        self._probes: dict[tuple[int, int], Tensor] = {}

    @cached_property
    def inputs(self) -> Inputs:
        return tensors.build(self.case)

    @cached_property
    def problems(self) -> list[Attention]:
        return problems(self.inputs, self.device)

    @cached_property
    def clauses(self) -> list[Clause]:
        """The clauses that this case exercises."""
        exercised = {
            **dict.fromkeys((Clause.EMPTY_OUTPUT, Clause.EMPTY_LSE), self.any_empty),
            Clause.EMPTY_GRAD: self.any_empty or self.any_unseen,
            **dict.fromkeys((Clause.OUTPUT, Clause.LSE, Clause.GRAD, Clause.LSE_GRAD, Clause.MASK), self.any_live),
            Clause.MERGE: self.case.parts is not None and sum(self.case.q) > 0,
            Clause.ISOLATION: sum(self.case.q) > 0,
        }
        return [clause for clause in Clause if exercised.get(clause, True)]

    def idle(self, name: str) -> Tensor | None:
        """Where result `name` belongs to an empty row or an unseen key; None if nowhere."""
        if name in PER_KEY:
            return self.unseen if self.any_unseen else None
        return self.empty if self.any_empty else None

    def locate(self, name: str, token: int) -> tuple[int, int]:
        """The sequence of a packed token, and its position there."""
        lengths = self.case.kv if name in PER_KEY else self.case.q
        sequence, stop = next((n, stop) for n, stop in enumerate(accumulate(lengths)) if token < stop)
        return sequence, token - stop + lengths[sequence]

    def upstream(self) -> Iterator[tuple[Tensor, Tensor]]:
        """dO and dLSE for each problem."""
        for batch in batches(self.case):
            dout, dlse = (dense(x, self.case.q, batch) for x in (self.inputs.dout, self.inputs.dlse[..., None]))
            yield dout.to(self.device).double().transpose(1, 2), dlse.to(self.device).double().transpose(1, 2)

    def reference(self, precision: str, backward: bool) -> Reference:
        arithmetic = Arithmetic.of(self.inputs.q.dtype, precision)
        kept = self._references.get(arithmetic)
        if kept is None or (backward and "dq" not in kept.right):
            solved = [
                self._solve(problem, arithmetic, upstream if backward else None)
                for problem, upstream in zip(self.problems, self.upstream(), strict=True)
            ]
            fields = (
                {name: pack(piece[name] for piece in pieces) for name in pieces[0]}
                for pieces in zip(*solved, strict=True)
            )
            kept = self._references[arithmetic] = Reference(arithmetic, *fields)
        return kept

    @cached_property
    def independent_errors(self) -> bool:
        """Whether the inputs are independent and zero-mean, with enough live rows for an RMS to mean something."""
        case = self.case
        plain = case.values == "normal" and case.logits is None and case.bias != "low" and "broadcast" not in case.views
        return plain and int((~self.empty).any(1).sum()) >= 16

    def _solve(
        self, problem: Attention, arithmetic: Arithmetic, upstream: tuple[Tensor, Tensor] | None
    ) -> tuple[Results, Results, Results]:
        powers = (1, 2) if self.independent_errors else (1,)
        budgets = [Budget(problem, arithmetic, power, upstream is not None) for power in powers]
        right = dict(zip(("out", "lse"), problem.blank(), strict=True))
        right |= {n: torch.zeros_like(x, dtype=torch.float64) for n, x in budgets[0].totals.items() if n not in right}
        for block in problem.blocks():
            right["out"][:, :, block.rows], right["lse"][:, :, block.rows] = block.out, block.lse
            gradients = None
            if upstream is not None:
                dout, dlse = (x[:, :, block.rows] for x in upstream)
                gradients = dout, dlse, problem.logit_gradient(block, dout)
                problem.add_qk_gradients(block, gradients[2], right["dq"], right["dk"])
                problem.add_qk_gradients(block, block.probs * dlse, right["dq_lse"], right["dk_lse"])
                right["dv"][:, :, block.keys] += block.probs.mT @ dout
            for budget in budgets:
                budget.add(block, gradients)
        groups = {name: self.group if name in PER_KEY else 1 for name in right}
        bound, *sigma = ({name: b.finish(name, x, groups[name]) for name, x in right.items()} for b in budgets)
        return {name: sum_groups(x, groups[name]) for name, x in right.items()}, bound, sigma[0] if sigma else {}

    @cached_property
    def value_range(self) -> tuple[Tensor, Tensor]:
        """For each output element, the least and greatest V among the keys that some query of its head sees."""
        lows, highs = [], []
        for problem in self.problems:
            unseen, shape = visible_counts(problem)[1] == 0, (-1, -1, problem.q.shape[2], -1)
            padded = torch.cat(
                [
                    problem.v.masked_fill(unseen, torch.nan),
                    problem.v.new_full(
                        (*problem.v.shape[:2], 1, problem.v.shape[3]), torch.nan if problem.sinks is None else 0.0
                    ),
                ],
                2,
            )
            lows.append(padded.nan_to_num(torch.inf).amin(2, keepdim=True).expand(shape))
            highs.append(padded.nan_to_num(-torch.inf).amax(2, keepdim=True).expand(shape))
        return pack(lows), pack(highs)

    def probe_counts(self, keys: tuple[int, int], under: list[Attention] | None = None) -> Tensor:
        """For a probe of `keys`, how many visible keys feed each output element."""
        if under is None and keys in self._probes:
            return self._probes[keys]
        one_hot = tensors.probe(self.inputs, *keys).v[:, 0].to(self.device).float()
        counts = pack(
            visible_sums(problem, dense(one_hot, self.case.kv, batch)[0])
            for problem, batch in zip(under or self.problems, batches(self.case), strict=True)
        )
        return counts if under else self._probes.setdefault(keys, counts)
