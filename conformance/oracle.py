"""The float64 oracle, which defines the right answer.

It walks the queries in blocks and visits only the keys that a block's band can reach, so memory is linear in length.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attn_conformance.cases.case import Window
from attn_conformance.cases.words import InputError, one_of

# Up to this many visited logits, backward reuses the forward pass's probabilities.
_KEPT_SCORES = 2**28


@dataclass(frozen=True)
class Block:
    """Some consecutive queries against every key that they may see."""

    rows: slice
    keys: slice
    visible: Tensor | None  # None when all are
    probs: Tensor
    out: Tensor
    lse: Tensor  # [B, H, rows, 1]
    tanh: Tensor | None  # under softcap
    logits: Tensor | None


@dataclass(frozen=True)
class Attention:
    """One dense problem. q, k and v are float64 [B, Hq, S, D], with KV heads already repeated."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    shift: int  # query i sits at key position i + shift
    causal: bool = False
    window: Window | None = None
    softcap: float | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    roomy: bool = False  # larger blocks are faster on a GPU, and cost nothing where every block is kept

    @classmethod
    def of(cls, q: Tensor, k: Tensor, v: Tensor, *, align: str, **options: Any) -> "Attention":
        """From [B, S, H, D] tensors of any float dtype."""
        group, shift = q.shape[2] // k.shape[2], k.shape[1] - q.shape[1] if align == "br" else 0
        q, k, v = (x.transpose(1, 2).to(torch.float64, memory_format=torch.contiguous_format) for x in (q, k, v))
        if group > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        return cls(q, k, v, shift=shift, **options)

    @property
    def band(self) -> Window:
        left, right = self.window or (None, None)
        return left, min(right or 0, 0) if self.causal else right

    def spans(self) -> Iterator[tuple[slice, slice]]:
        """The rows and keys of each block. Rows whose band misses every key are in no block."""
        (batch, heads, queries, _), keys, (left, right) = self.q.shape, self.k.shape[2], self.band
        first = 0 if right is None else max(0, -right - self.shift)
        last = queries if left is None else min(queries, keys + left - self.shift)
        scores, banded_rows = (2**27 if self.roomy else 2**25, 512) if self.q.is_cuda else (2**22, 256)
        width = keys if left is None or right is None else min(keys, left + right + banded_rows)
        step = max(1, scores // max(1, batch * heads * width))
        if left is not None or right is not None:
            step = min(step, banded_rows)
        for start in range(first, last if keys else 0, step):
            stop = min(start + step, last)
            low = 0 if left is None else max(0, start + self.shift - left)
            high = keys if right is None else min(keys, stop + self.shift + right)
            if low < high:
                yield slice(start, stop), slice(low, high)

    def visible(self, rows: slice, keys: slice) -> Tensor | None:
        """Which keys each query sees, broadcastable to [B, H, rows, keys]; None when it sees them all."""
        (left, right), diagonal = self.band, rows.start + self.shift - keys.start
        visible = None
        if left is not None or right is not None:
            shape = (1, 1, rows.stop - rows.start, keys.stop - keys.start)
            visible = torch.ones(shape, dtype=torch.bool, device=self.q.device)
            if right is not None:
                visible.tril_(diagonal + right)
            if left is not None:
                visible.triu_(diagonal - left)
        if self.mask is not None:
            kept = crop(self.mask, rows, keys)
            visible = kept if visible is None else visible & kept
        if self.bias is not None:
            kept = crop(self.bias, rows, keys) != -math.inf
            visible = kept if visible is None else visible & kept
        return visible

    def distance(self, rows: slice, keys: slice) -> Tensor:
        position, key = (torch.arange(s.start, s.stop, dtype=torch.float64, device=self.q.device) for s in (rows, keys))
        return (position[:, None] + self.shift - key).abs()

    def logits(self, rows: slice, keys: slice) -> tuple[Tensor, Tensor | None]:
        """The logits before masking, and the tanh inside them under softcap."""
        logits, tanh = (self.scale * self.q[:, :, rows]) @ self.k[:, :, keys].mT, None
        if self.softcap is not None:
            tanh = logits.div_(self.softcap).tanh_()
            logits = self.softcap * tanh
        if self.bias is not None:
            logits += crop(self.bias, rows, keys)
        if self.alibi_slopes is not None:
            logits -= self.alibi_slopes[:, None, None] * self.distance(rows, keys)
        return logits, tanh

    def blocks(self) -> Iterator[Block]:
        for rows, keys in self.spans():
            (logits, tanh), visible = self.logits(rows, keys), self.visible(rows, keys)
            if visible is not None:
                logits.masked_fill_(~visible, -math.inf)
            probs = logits.softmax(-1)
            top, where = logits.max(-1, keepdim=True)
            lse = top - probs.gather(-1, where).log_()
            if visible is not None and (self.mask is not None or self.bias is not None):
                # Emptiness comes from the mask, never from a threshold on logits.
                empty = ~visible.any(-1, keepdim=True)
                probs.masked_fill_(empty, 0)
                lse.masked_fill_(empty, -math.inf)
            if self.sinks is not None:
                keys_alone, lse = lse, torch.logaddexp(lse, self.sinks.double()[:, None, None])
                probs *= _share(keys_alone, lse)
            yield Block(rows, keys, visible, probs, probs @ self.v[:, :, keys], lse, tanh, logits)

    def blank(self) -> tuple[Tensor, Tensor]:
        """The output and LSE if every row were empty."""
        lse = self.q.new_full((*self.q.shape[:3], 1), -math.inf)
        if self.sinks is not None:
            lse[:] = self.sinks[:, None, None]
        return self.q.new_zeros(*self.q.shape[:3], self.v.shape[3]), lse

    def forward(self, blocks: Iterable[Block] | None = None) -> tuple[Tensor, Tensor]:
        out, lse = self.blank()
        for block in self.blocks() if blocks is None else blocks:
            out[:, :, block.rows], lse[:, :, block.rows] = block.out, block.lse
        return out, lse

    def logit_gradient(self, block: Block, dout: Tensor, dlse: Tensor | float = 0.0) -> Tensor:
        """dS of one block, from that block's rows of dO and dLSE."""
        terms = dlse - (dout * block.out).sum(-1, keepdim=True), dout, self.v[:, :, block.keys].mT
        return torch.baddbmm(*(x.flatten(0, 1) for x in terms)).view_as(block.probs).mul_(block.probs)

    def add_qk_gradients(self, block: Block, dlogits: Tensor, dq: Tensor, dk: Tensor) -> None:
        ddots = dlogits if block.tanh is None else dlogits * (1 - block.tanh**2)
        add_product(dq[:, :, block.rows], ddots, self.k[:, :, block.keys], self.scale)
        add_product(dk[:, :, block.keys], ddots.mT, self.q[:, :, block.rows], self.scale)


def crop(x: Tensor, rows: slice, keys: slice) -> Tensor:
    """Part of a 4-D mask or bias, leaving alone the axes that broadcast."""
    return x[:, :, rows if x.shape[2] > 1 else slice(None), keys if x.shape[3] > 1 else slice(None)]


def add_product(total: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> None:
    """total += scale * a @ b for [B, H, ...] tensors, without storing the product."""
    total.view(total.shape[:2].numel(), *total.shape[2:]).baddbmm_(a.flatten(0, 1), b.flatten(0, 1), alpha=scale)


def _share(part: Tensor, whole: Tensor) -> Tensor:
    """exp(part - whole) for two LSEs, and 0 where both are -inf."""
    return (part - whole.masked_fill(whole == -math.inf, 0)).exp()


class _Differentiable(torch.autograd.Function):
    """Backward is written out, so that empty rows stay finite and no score matrix need be stored."""

    @staticmethod
    def forward(ctx: Any, problem: Attention, *leaves: Tensor | None) -> tuple[Tensor, Tensor]:
        visited = ((rows.stop - rows.start) * (keys.stop - keys.start) for rows, keys in problem.spans())
        keep = any(ctx.needs_input_grad) and problem.q.shape[:2].numel() * sum(visited) <= _KEPT_SCORES
        ctx.problem = problem
        ctx.blocks = [replace(block, logits=None) for block in replace(problem, roomy=True).blocks()] if keep else None
        out, lse = problem.forward(ctx.blocks)
        ctx.save_for_backward(lse, *leaves)  # so that autograd notices a leaf changed in place
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        problem: Attention = ctx.problem
        lse, *leaves = ctx.saved_tensors
        dq, dk, dv = (x.new_zeros(x.shape) for x in leaves[:3])
        dbias, dslopes, dsinks = (
            torch.zeros_like(x, dtype=torch.float64) if needed else None
            for x, needed in zip(leaves[3:], ctx.needs_input_grad[4:], strict=True)
        )
        # Whatever arrives at an LSE of -inf, even NaN, has nothing to flow into.
        dlse = dlse.masked_fill(lse == -math.inf, 0)
        pull_on_sink = dlse.clone()
        for block in ctx.blocks or problem.blocks():
            rows, keys = block.rows, block.keys
            block_dout = dout[:, :, rows]
            if block.visible is not None and (problem.mask is not None or problem.bias is not None):
                block_dout = block_dout.masked_fill(~block.visible.any(-1, keepdim=True), 0)
            dlogits = problem.logit_gradient(block, block_dout, dlse[:, :, rows])
            problem.add_qk_gradients(block, dlogits, dq, dk)
            add_product(dv[:, :, keys], block.probs.mT, block_dout)
            if dbias is not None:
                target = crop(dbias, rows, keys)
                target += dlogits.sum_to_size(target.shape)
            if dslopes is not None:
                dslopes -= (dlogits * problem.distance(rows, keys)).sum((0, 2, 3))
            if dsinks is not None:
                pull_on_sink[:, :, rows] -= (block_dout * block.out).sum(-1, keepdim=True)
        if dsinks is not None:
            dsinks += (_share(leaves[5][:, None, None], lse) * pull_on_sink).sum((0, 2, 3))
        return None, dq, dk, dv, dbias, dslopes, dsinks


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    align: str = "br",
    window: Window | None = None,
    softcap: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention in float64: `(out [B, Sq, Hq, Dv], lse [B, Hq, Sq])`, differentiable once through both.

    q is [B, Sq, Hq, D], k is [B, Sk, Hkv, D] and v is [B, Sk, Hkv, Dv]. mask (True keeps) and bias broadcast to
    [B, Hq, Sq, Sk]; alibi_slopes and sinks are [Hq]. A row with no visible key gives output 0 and LSE -inf.
    """
    _check_shapes(q, k, v, {"mask": mask, "bias": bias}, {"alibi_slopes": alibi_slopes, "sinks": sinks})
    if isinstance(causal, str):
        raise InputError(f"causal takes True or False; for {causal!r}, pass causal=True, align={causal!r}")
    if window is not None and not (
        isinstance(window, tuple | list) and len(window) == 2 and all(side is None or side >= 0 for side in window)
    ):
        raise InputError(f"window takes (left, right), each at least 0 or None for unbounded, not {window}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise InputError(f"softcap must be positive and finite, or None for off, not {softcap}")
    if mask is not None and mask.dtype != torch.bool:
        raise InputError(f"mask must be bool, not {mask.dtype}; pass an additive mask as bias")
    if bias is not None and not bias.is_floating_point():
        raise InputError(f"bias must be floating point, not {bias.dtype}; pass a boolean mask as mask")
    mask, bias = (None if x is None else x[(None,) * (4 - x.ndim)] for x in (mask, bias))
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    problem = Attention.of(
        q,
        k,
        v,
        align=one_of("align", align, ("br", "tl")),
        scale=scale,
        causal=causal,
        window=window,
        softcap=softcap,
        mask=mask,
        bias=bias,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
    )
    out, lse = _Differentiable.apply(problem, problem.q, problem.k, problem.v, bias, alibi_slopes, sinks)
    return out.transpose(1, 2).contiguous(), lse[..., 0]


def merge_states(outs: Iterable[Tensor], lses: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Joins attention over parts of KV into attention over the whole, in float64. (0, -inf) is the identity.

    Each out is [..., Sq, H, D] and each lse is [..., H, Sq], as `reference_attention` returns them.
    """
    out, lse = torch.stack([*outs]).double(), torch.stack([*lses]).double().mT[..., None]
    if out.shape[:-1] != lse.shape[:-1]:
        raise InputError(f"outputs of shape {tuple(out.shape[1:])} need as many LSEs of shape [..., H, Sq]")
    # Rows that are empty in every part take a detour through 0, which keeps their gradients finite.
    empty = (lse == -math.inf).all(0)
    total = lse.masked_fill(empty, 0).logsumexp(0)
    return ((lse - total).exp() * out).sum(0), total.masked_fill(empty, -math.inf)[..., 0].mT


def _check_shapes(
    q: Tensor, k: Tensor, v: Tensor, per_score: dict[str, Tensor | None], per_head: dict[str, Tensor | None]
) -> None:
    for name, x in {"q": q, "k": k, "v": v, **per_score, **per_head}.items():
        if not isinstance(x, Tensor | None):
            raise InputError(f"{name} must be a tensor, not {type(x).__name__}")
    shapes = f"q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise InputError(f"q, k and v must be [B, S, H, D]; got {shapes}")
    if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise InputError(f"q and k must share B and D, and k and v must share B, S and H; got {shapes}")
    if not k.shape[2] or q.shape[2] % k.shape[2]:
        raise InputError(f"{k.shape[2]} KV heads do not divide {q.shape[2]} query heads; got {shapes}")
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    for name, x in per_score.items():
        if x is not None and (
            x.ndim > 4 or any(n not in (1, m) for n, m in zip(x.shape[::-1], full[::-1], strict=False))
        ):
            raise InputError(f"{name} {tuple(x.shape)} does not broadcast to [B, Hq, Sq, Sk] = {full}")
    for name, x in per_head.items():
        if x is not None and x.shape != (q.shape[2],):
            raise InputError(f"{name} must be [Hq] = ({q.shape[2]},), not {tuple(x.shape)}")
