"""What a copy of a kernel file gets in place of the names that it imports from this package.

Each is copied alone, perhaps under another name, so it imports what it needs and does not call the others.
"""

from typing import Any

KERNELS_BY_NAME: dict[str, Any] = {}


def kernel(function: Any = None, /, *, name: str = "", **options: Any) -> Any:
    def declare(function: Any) -> Any:
        KERNELS_BY_NAME[name or function.__name__] = function
        return function

    return declare if function is None else declare(function)


class Unsupported(Exception):
    """The kernel declines the call."""


def reference_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: Any = None,
    causal: Any = False,
    align: Any = "br",
    window: Any = None,
    chunk: Any = None,
    softcap: Any = None,
    mask: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    out_scale: Any = None,
    indices: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    rotary_interleaved: Any = None,
    dropout_p: Any = None,
    dropout_mask: Any = None,
) -> Any:
    """Attention in float64 on [batch, tokens, heads, head dim]. A row with no visible key has 0 and an LSE of -inf."""
    import torch

    def scaled(x: Any, by: Any) -> Any:
        by = torch.as_tensor(1 if by is None else by, dtype=torch.float64, device=x.device).reshape(-1, 1)
        return x.double() * by.repeat_interleave(x.shape[2] // len(by), 0)

    q = scaled(q, q_scale)
    k = scaled(k, k_scale)
    v = scaled(v, v_scale) / (out_scale or 1)
    if rotary_cos is not None:
        held = k.shape[1] - q.shape[1]
        pairs = torch.arange(rotary_cos.shape[1])
        a, b = (2 * pairs, 2 * pairs + 1) if rotary_interleaved else (pairs, pairs + len(pairs))
        cos, sin = (x[held : k.shape[1], None].double() for x in (rotary_cos, rotary_sin))
        for x in (q, k[:, held:]):
            x[..., a], x[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., a] * sin + x[..., b] * cos
    k, v = (x.double().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    s = torch.einsum("bqhd,bkhd->bhqk", q.double(), k) * (q.shape[3] ** -0.5 if scale is None else scale)
    key = torch.arange(k.shape[1], device=q.device)
    position = torch.arange(q.shape[1], device=q.device)[:, None] + (k.shape[1] - q.shape[1]) * (align == "br")
    s = s if softcap is None else softcap * torch.tanh(s / softcap)
    s = s if bias is None else s + bias
    s = s if alibi_slopes is None else s - alibi_slopes[:, None, None].double() * (position - key).abs()
    left, right = (torch.inf if side is None else side for side in window or (None, None))
    hidden = (key < position - left) | (key > position + (0 if causal else right))
    hidden = hidden if chunk is None else hidden | (key // chunk != position // chunk)
    hidden = hidden if indices is None else hidden | (indices[:, None, :, :, None] != key).all(3)
    s = s.masked_fill(hidden if mask is None else hidden | ~mask, -torch.inf)
    s = s if sinks is None else torch.cat([s, sinks[:, None, None].expand(*s.shape[:3], 1)], 3)
    empty = s.isneginf().all(3, keepdim=True)
    lse = s.masked_fill(empty, 0).logsumexp(3, keepdim=True)
    p = (s - lse).exp()[..., : len(key)]
    out = torch.einsum("bhqk,bkhd->bqhd", p if dropout_mask is None else p * dropout_mask / (1 - dropout_p), v)
    return out.contiguous(), lse.masked_fill(empty, -torch.inf)[..., 0]


def merge_states(outs: Any, lses: Any) -> Any:
    """Joins attention over parts of the keys, in float64."""
    import torch

    weights = torch.stack([*lses]).double().mT[..., None]
    empty = weights.isneginf().all(0)
    lse = weights.masked_fill(empty, 0).logsumexp(0)
    return (torch.stack([*outs]) * (weights - lse).exp()).sum(0), lse.masked_fill(empty, -torch.inf)[..., 0].mT
