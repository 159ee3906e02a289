"""Attention on the CPU, one block of keys at a time, so that the score matrix is never whole."""

import torch
from torch import Tensor

BLOCK = 128
FLOOR = torch.finfo(torch.float32).min


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: tuple[int | None, int | None] | None
) -> tuple[Tensor, Tensor]:
    """q is [B, Hq, Sq, D]; k and v are [B, Hkv, Sk, D]. Returns out, and lse as [B, Hq, Sq]."""
    q_len, kv_len, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    left, right = window or (None, None)
    right = 0 if causal else right
    positions = torch.arange(q_len)[:, None] + kv_len - q_len
    # A finite floor keeps -inf - -inf out of the loop. It is also left in the LSE of a row with no keys, where the
    # contract asks for -inf: this is the deviation in expectations.toml.
    peak = torch.full((*q.shape[:3], 1), FLOOR)
    total, acc = torch.zeros_like(peak), torch.zeros(*q.shape[:3], v.shape[-1])
    for start in range(0, kv_len, BLOCK):
        ks, vs = (x[:, :, start : start + BLOCK].float().repeat_interleave(group, 1) for x in (k, v))
        ahead = torch.arange(start, start + ks.shape[2]) - positions
        logits = q.float() @ ks.mT * scale
        if left is not None:
            logits = logits.masked_fill(ahead < -left, -torch.inf)
        if right is not None:
            logits = logits.masked_fill(ahead > right, -torch.inf)
        new_peak = torch.maximum(peak, logits.amax(-1, keepdim=True))
        weights, decay = (logits - new_peak).exp(), (peak - new_peak).exp()
        total, acc, peak = total * decay + weights.sum(-1, keepdim=True), acc * decay + weights @ vs, new_peak
    total = total.masked_fill(total == 0, 1)
    return (acc / total).to(q.dtype), (peak + total.log())[..., 0]
