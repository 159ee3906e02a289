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
) -> Any:
    """Attention in float64 on [batch, tokens, heads, head dim]. A row with no visible key has 0 and an LSE of -inf."""
    import torch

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
    s = s.masked_fill(hidden if mask is None else hidden | ~mask, -torch.inf)
    s = s if sinks is None else torch.cat([s, sinks[:, None, None].expand(*s.shape[:3], 1)], 3)
    empty = s.isneginf().all(3, keepdim=True)
    lse = s.masked_fill(empty, 0).logsumexp(3, keepdim=True)
    out = torch.einsum("bhqk,bkhd->bqhd", (s - lse).exp()[..., : len(key)], v)
    return out.contiguous(), lse.masked_fill(empty, -torch.inf)[..., 0]


def merge_states(outs: Any, lses: Any) -> Any:
    """Joins attention over parts of the keys, in float64."""
    import torch

    weights = torch.stack([*lses]).double().mT[..., None]
    empty = weights.isneginf().all(0)
    lse = weights.masked_fill(empty, 0).logsumexp(0)
    return (torch.stack([*outs]) * (weights - lse).exp()).sum(0), lse.masked_fill(empty, -torch.inf)[..., 0].mT
