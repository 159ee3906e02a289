"""The error budget: how far from the oracle rounding alone can put each element. docs/budget.md derives it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attn_conformance.oracle import Attention, Block, crop

ELEMENT_LIMIT = 2.0
RMS_LIMIT = 1.0
UNIT_ROUNDOFF = {torch.float64: 2.0**-53, torch.float32: 2.0**-24, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}
_APPROXIMATE_TANH = 2.0**-11  # the GPU's tanh instruction


def g(terms: int) -> float:
    """The relative error of a float32 sum."""
    return (4 + math.sqrt(terms)) * 2.0**-23


@dataclass(frozen=True)
class Arithmetic:
    u: float  # unit roundoff of P, dS and the results
    us: float  # of the scores, where they are narrower than float32
    eta: float  # what underflow can lose
    tanh: float
    operands: float = 0.0  # what each term of a product loses before it is summed

    @classmethod
    def of(cls, dtype: torch.dtype, precision: str) -> "Arithmetic":
        u = UNIT_ROUNDOFF[dtype]
        # 2^-60 stands in for 2^-126, whose square would vanish in float32.
        eta = 2.0**-25 if dtype == torch.float16 else 2.0**-60
        if dtype != torch.float32:
            return cls(u, u if precision == "scores16" else 0.0, eta, _APPROXIMATE_TANH)
        if precision == "tf32":  # both operands of each product are truncated to 10 bits
            return cls(2.0**-10, 2.0**-9, eta, _APPROXIMATE_TANH, operands=2.0**-9)
        return cls(u, 0.0, eta, g(0))


class Budget:
    """Adds up the budget of one problem, block by block.

    With power 1 the terms add as they are, which bounds each element. With power 2 they add in quadrature, which
    gives the standard deviation to expect of independent errors. `totals` holds the sums before the root.
    """

    def __init__(self, problem: Attention, arithmetic: Arithmetic, power: int, backward: bool) -> None:
        self.problem, self.power = problem, power
        self.u, self.us, self.eta, self.tanh, self.operands = (x**power for x in vars(arithmetic).values())
        self.s = abs(problem.scale) ** power
        self.q, self.k, self.v = self.size(problem.q), self.size(problem.k), self.size(problem.v)
        self.length = max(self.q.shape[2], self.k.shape[2])
        out, lse = problem.blank()
        sink = 0.0 if problem.sinks is None else self.size(lse)
        self.totals = {"out": out.float(), "lse": torch.zeros_like(lse).float() + self.g(0) * (1 + sink)}
        if backward:
            shapes = {"dq": self.q, "dk": self.k, "dv": self.v, "dq_lse": self.q, "dk_lse": self.k}
            self.totals |= {name: torch.zeros_like(like) for name, like in shapes.items()}

    def size(self, x: Tensor) -> Tensor:
        return x.float().abs() if self.power == 1 else x.float().square()

    def g(self, terms: int) -> float:
        return g(terms) ** self.power

    def add(self, block: Block, gradients: tuple[Tensor, Tensor, Tensor] | None) -> None:
        """`gradients` holds the block's rows of dO and of dLSE, and its dS for a loss on the output."""
        rows, keys, u = block.rows, block.keys, self.u
        probs = self.size(block.probs)
        lse = self.size(block.lse).nan_to_num_(posinf=0.0)
        underflow = probs.new_full((1, 1, 1, 1), self.eta) if block.visible is None else self.eta * block.visible
        underflow = underflow.expand(-1, -1, *probs.shape[2:])

        e, tanh_error = self._logit_error(block)
        e += self.g(0) * (1 + lse) + u
        b_lse = (probs * e).sum(-1, keepdim=True) + self.g(self.k.shape[2]) + underflow.sum(-1, keepdim=True)
        if self.problem.sinks is not None:
            b_lse += self.g(0) * (1 + lse + self.size(self.problem.sinks)[:, None, None])
        relative = e.add_(b_lse + self.g(self.length))
        if self.power == 1 and self.us:
            # Narrow scores can be off by more than 1, and then P grows by exp(error), though never past 1.
            relative = torch.maximum(relative, torch.minimum(relative.clamp(max=80).expm1_(), 1 / probs))
        b_probs = torch.addcmul(underflow, probs, relative)
        b_out = b_probs @ self.v[:, :, keys]
        self.totals["out"][:, :, rows], self.totals["lse"][:, :, rows] = b_out, b_lse
        if self.power == 2 and self.us:
            # All the keys of a row meet the same rounded Q, and TF32 truncates them all toward zero, so this part
            # of the error does not average out over the keys.
            mean_key = self.size(block.probs @ self.problem.k[:, :, keys])
            shared = (self.q[:, :, rows] * mean_key).sqrt_().sum(-1, keepdim=True).square_()
            self.totals["lse"][:, :, rows] += self.us * self.s * shared
        if gradients is None:
            return

        dout, dlse, dlogits = map(self.size, gradients)
        self.totals["dv"][:, :, keys] += b_probs.mT @ dout
        relative += u
        # P and s dS may each underflow. Under softcap, dS can be held as s dS / softcap, the gradient before the tanh.
        cap = max(1.0, self.problem.softcap or 1.0) ** self.power
        floor = 1 + (cap / self.s if self.s > 2.0**-60 else 0)
        dprobs = self.size(gradients[0].float() @ self.problem.v[:, :, keys].float().mT)
        b_delta = (dout * (b_out + u * self.size(block.out) + self.eta)).sum(-1, keepdim=True)
        per_product = self.g(self.v.shape[3]) + self.operands
        b_dprobs = ((per_product * dout) @ self.v[:, :, keys].mT).add_(b_delta).add_(dprobs, alpha=self.us)
        b_dlogits = b_dprobs.mul_(probs).addcmul_(underflow, dprobs.add_(floor))
        self._add_qk(block, "", dlogits, b_dlogits.addcmul_(dlogits, relative), tanh_error)
        dlogits = probs * dlse
        self._add_qk(block, "_lse", dlogits, (dlogits * relative).addcmul_(underflow, dlse + floor), tanh_error)

    def _logit_error(self, block: Block) -> tuple[Tensor, Tensor | None]:
        """The absolute error of each logit, and under softcap that of its tanh."""
        problem, rows, keys = self.problem, block.rows, block.keys
        assert block.logits is not None
        per_product = self.g(self.q.shape[3]) + self.us
        e, tanh_error = (per_product * self.s * self.q[:, :, rows]) @ self.k[:, :, keys].mT, None
        if block.tanh is not None and problem.softcap is not None:
            cap = problem.softcap**self.power
            # Past the knee of tanh an error in the dot product no longer matters, unless it can reach back to the knee.
            slope = torch.where(e < cap / 4, 2 * self.size(1 - block.tanh**2), 1).clamp_(max=1)
            tanh_error = e.mul_(slope / cap).add_(self.size(block.tanh), alpha=self.tanh + self.us).add_(self.g(0))
            e = cap * tanh_error
        e.add_(self.size(block.logits).nan_to_num_(posinf=0.0), alpha=per_product)
        if problem.bias is not None:
            e.add_(self.size(crop(problem.bias, rows, keys)).nan_to_num_(posinf=0.0), alpha=self.g(0) + self.us)
        if problem.alibi_slopes is not None:  # kernels may add slope * j and let the row's constant cancel
            e.add_(self.size(problem.alibi_slopes * self.length)[:, None, None], alpha=self.g(0) + self.us)
        return e, tanh_error

    def _add_qk(self, block: Block, suffix: str, dlogits: Tensor, bound: Tensor, tanh_error: Tensor | None) -> None:
        if block.tanh is not None and tanh_error is not None:
            bound = bound.addcmul_(dlogits, 2**self.power * self.size(block.tanh) * tanh_error)
        self.totals["dq" + suffix][:, :, block.rows].add_(bound @ self.k[:, :, block.keys], alpha=self.s)
        self.totals["dk" + suffix][:, :, block.keys].add_(bound.mT @ self.q[:, :, block.rows], alpha=self.s)

    def finish(self, name: str, right: Tensor, group: int) -> Tensor:
        """The budget of one result, given its right value for each query head."""
        total = self.totals.pop(name)
        if name != "lse":
            total = total.add_(self.size(right), alpha=self.u)
        total += self.eta
        if group > 1:  # each head's share may be rounded before the group is summed, and the sum once more
            total = sum_groups(total, group).add_(self.size(sum_groups(right, group)), alpha=self.u)
        return total if self.power == 1 else total.sqrt_()


def sum_groups(x: Tensor, group: int) -> Tensor:
    """[B, Hq, ...] to [B, Hkv, ...]."""
    return x if group == 1 else x.unflatten(1, (-1, group)).sum(2)
