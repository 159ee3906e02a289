"""The float64 oracle as users call it. It defines the right answer."""

import math
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from attn_conformance import features
from attn_conformance.attention import Attention, widened
from attn_conformance.backends import formats
from attn_conformance.cases.case import Window
from attn_conformance.cases.features import AXES, BY_KEYWORD
from attn_conformance.cases.kv_formats import MLA, MLA_DIMS
from attn_conformance.cases.mod_checks import try_functions
from attn_conformance.cases.mods import Mod
from attn_conformance.cases.user_input import InputError, one_of
from attn_conformance.features.meaning import Shape
from attn_conformance.features.mods import Part
from attn_conformance.visibility import Visibility

# Up to this many visited logits, backward reuses the forward pass's probabilities.
_KEPT_SCORES = 2**28


class _Differentiable(torch.autograd.Function):
    """Backward is written out, so that empty rows stay finite and no score matrix need be stored."""

    @staticmethod
    def forward(ctx: Any, attention: Attention, *leaves: Any) -> tuple[Tensor, Tensor]:
        """`leaves` are q, k, v, the value of each feature in use, and what those have captured."""
        visited = sum((rows.stop - rows.start) * (keys.stop - keys.start) for rows, keys in attention.spans())
        keep = any(ctx.needs_input_grad) and attention.q.shape[:2].numel() * visited <= _KEPT_SCORES
        ctx.attention = attention
        ctx.blocks = [] if keep else None
        if keep:
            for block in attention.blocks(roomy=True):
                del block.logits
                ctx.blocks.append(block)
        out, lse = attention.forward(ctx.blocks)
        ctx.save_for_backward(out, lse, *filter(torch.is_tensor, leaves))  # so that autograd notices a change in place
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        attention: Attention = ctx.attention
        out, lse, *_ = ctx.saved_tensors
        meanings = attention.visibility.meanings
        dq, dk, dv = (x.new_zeros(x.shape) for x in (attention.q, attention.k, attention.v))
        # The first four inputs are the attention, q, k and v.
        of_options = {
            meaning: torch.zeros_like(meaning.value, dtype=torch.float64)
            for meaning, needed in zip(meanings, ctx.needs_input_grad[4:], strict=False)
            if needed
        }
        of_captured = {each: [torch.zeros_like(x, dtype=torch.float64) for x in each.captured()] for each in meanings}
        # Whatever arrives at an empty row, even NaN, has nothing to flow into.
        dout = dout.masked_fill(attention.visibility.counts[0] == 0, 0)
        dlse = dlse.masked_fill(lse == -math.inf, 0)
        for block in ctx.blocks or attention.blocks():
            dlogits = attention.backward(block, dout[:, :, block.rows], dlse[:, :, block.rows], dq, dk, dv)
            for meaning, total in of_options.items():
                meaning.add_gradient(total, block, attention.gradient_after(meaning, block, dlogits))
            for meaning, totals in of_captured.items():
                if totals:
                    torch._foreach_add_(totals, meaning.captured_gradients(block, dlogits))
        for meaning, total in of_options.items():
            meaning.add_row_gradient(total, lse, dlse - (dout * out).sum(-1, keepdim=True))
        return None, dq, dk, dv, *map(of_options.get, meanings), *chain(*of_captured.values())


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    align: str = "br",
    window: Window | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    out_scale: float | None = None,
    kv_format: object = None,
    indices: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool | None = None,
    dropout_p: float | None = None,
    dropout_mask: Tensor | None = None,
    mask_mod: Mod | None = None,
    score_mod: Mod | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention in float64: `(out [B, Sq, Hq, Dv], lse [B, Hq, Sq])`, differentiable once through both.

    q is [B, Sq, Hq, D], k is [B, Sk, Hkv, D] and v is [B, Sk, Hkv, Dv]. mask (True keeps) and bias broadcast to
    [B, Hq, Sq, Sk]; alibi_slopes and sinks are [Hq]. A row with no visible key gives output 0 and LSE -inf.
    `mask_mod` and `score_mod` are FlexAttention's. docs/contract.md gives the meaning of each keyword.

    >>> q, k, v = torch.randn(3, 2, 128, 4, 64)
    >>> out, lse = reference_attention(q, k, v, causal=True, window=(31, None))
    >>> out.shape, lse.shape
    (torch.Size([2, 128, 4, 64]), torch.Size([2, 4, 128]))
    """
    given = locals()
    if kv_format is not None:
        k, v = _decoded(kv_format, k, v)
    _check_shapes(q, k, v)
    batch, queries, heads, d = q.shape
    keys = k.shape[1]
    options = checked_options(given, (batch, heads, queries, keys), d=d, kv_heads=k.shape[2])
    try_functions(options, (queries,) * batch, (keys,) * batch, heads=heads, device=q.device)
    options["part"] = Part(range(batch), range(heads), batch * queries * keys > 0, q.device, {})
    visibility = Visibility(options, queries, keys, range(queries), q.device)
    attention = Attention.of(widened(q), widened(k), widened(v), visibility)
    values = (meaning.value for meaning in attention.visibility.meanings)
    captured = (x for meaning in attention.visibility.meanings for x in meaning.captured())
    out, lse = _Differentiable.apply(attention, attention.q, attention.k, attention.v, *values, *captured)
    return out.transpose(1, 2).contiguous(), lse[..., 0]


def _decoded(kv_format: object, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if not (isinstance(k, Tensor) and isinstance(v, Tensor) and k.ndim == v.ndim == 4):
        raise InputError("with kv_format, k and v must be tensors of stored rows, [B, S, H, W]")
    k = formats.values_of_rows(kv_format, k, "k")
    v = formats.values_of_rows(kv_format, v, "v")
    return k, v[..., : MLA_DIMS[1]] if formats.name_of(kv_format) == MLA else v


def checked_options(given: dict[str, Any], shape: Shape, *, d: int, kv_heads: int) -> dict[str, Any]:
    """A user's keywords as a problem holds them: with a scale, and with four axes to a mask or bias."""
    options = {keyword: given.get(keyword) for keyword in (*BY_KEYWORD, *AXES)}
    options["align"] = one_of("align", options["align"], ("br", "tl"))
    options["causal"] = options["causal"] or False
    if options["scale"] is None:
        options["scale"] = 1 / math.sqrt(d)
    for meaning in features.in_use(options):
        meaning.validate(shape)
        meaning.validate_heads(d, kv_heads)
    if options["dropout_mask"] is not None and options["dropout_p"] is None:
        raise InputError("dropout_mask needs dropout_p, which says how the kept probabilities are scaled")
    for keyword, x in options.items():
        if AXES.get(keyword) == "bhqk" and x is not None:
            options[keyword] = x[(None,) * (4 - x.ndim)]
    return options


def merge_states(outs: Iterable[Tensor], lses: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Joins attention over parts of KV into attention over the whole, in float64. (0, -inf) is the identity.

    Each out is [..., Sq, H, D] and each lse is [..., H, Sq], as `reference_attention` returns them.

    >>> q, k, v = torch.randn(3, 2, 128, 4, 64)
    >>> parts = [reference_attention(q, k[:, keys], v[:, keys]) for keys in (slice(50), slice(50, None))]
    >>> out, lse = merge_states(*zip(*parts))
    >>> torch.allclose(out, reference_attention(q, k, v)[0])
    True
    """
    out = torch.stack([*outs]).double()
    lse = torch.stack([*lses]).double().mT[..., None]
    if out.shape[:-1] != lse.shape[:-1]:
        raise InputError(f"outputs of shape {tuple(out.shape[1:])} need as many LSEs of shape [..., H, Sq]")
    # Rows that are empty in every part take a detour through 0, which keeps their gradients finite.
    empty = (lse == -math.inf).all(0)
    total = lse.masked_fill(empty, 0).logsumexp(0)
    weights = (lse - total).exp()
    return (weights * out).sum(0), total.masked_fill(empty, -math.inf)[..., 0].mT


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in {"q": q, "k": k, "v": v}.items():
        if not isinstance(x, Tensor):
            raise InputError(f"{name} must be a tensor, not {type(x).__name__}")
    shapes = f"q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise InputError(f"q, k and v must be [B, S, H, D]; got {shapes}")
    if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise InputError(f"q and k must share B and D, and k and v must share B, S and H; got {shapes}")
    if not k.shape[2] or q.shape[2] % k.shape[2]:
        raise InputError(f"{k.shape[2]} KV heads do not divide {q.shape[2]} query heads; got {shapes}")
