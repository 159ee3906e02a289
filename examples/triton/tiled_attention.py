"""Attention forward in Triton: online softmax over tiles, with grouped KV heads, causal masks and sliding windows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 64


# Sizes are not specialised on, so that a new length does not mean a new compilation.
@triton.jit(do_not_specialize=["q_len", "kv_len", "group", "left", "right"])
def _forward(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr,
    q_batch, q_token, q_head, k_batch, k_token, k_head, v_batch, v_token, v_head,
    q_len, kv_len, group, left, right, scale,
    DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program serves BLOCK queries of one head. The query at position p sees the keys in [p - left, p + right]."""
    first = tl.program_id(0) * BLOCK
    # 64-bit indices: in a large cache, index * stride passes 2^31.
    head, batch, heads = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64), tl.num_programs(1)
    rows, dims = (first + tl.arange(0, BLOCK)).to(tl.int64), tl.arange(0, DIM)
    real = rows < q_len
    q_ptr += batch * q_batch + head * q_head
    k_ptr += batch * k_batch + head // group * k_head
    v_ptr += batch * v_batch + head // group * v_head
    q = tl.load(q_ptr + rows[:, None] * q_token + dims[None, :], mask=real[:, None], other=0.0)

    shift = kv_len - q_len  # the diagonal ends at the bottom right
    start = tl.maximum(first + shift - left, 0)
    stop = tl.minimum(first + BLOCK + shift + right, kv_len)
    peak = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, DIM], tl.float32)
    for tile in range(start, stop, BLOCK):
        keys = (tile + tl.arange(0, BLOCK)).to(tl.int64)
        present = keys < kv_len
        k = tl.load(k_ptr + keys[None, :] * k_token + dims[:, None], mask=present[None, :], other=0.0)
        v = tl.load(v_ptr + keys[:, None] * v_token + dims[None, :], mask=present[:, None], other=0.0)
        ahead = keys[None, :] - (rows[:, None] + shift)
        visible = present[None, :] & (ahead >= -left) & (ahead <= right)
        logits = tl.where(visible, tl.dot(q, k) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        # Until a row meets a visible key its peak is -inf, and -inf - -inf is NaN.
        origin = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights, decay = tl.exp(logits - origin[:, None]), tl.exp(peak - origin)
        total = total * decay + tl.sum(weights, 1)
        acc = acc * decay[:, None] + tl.dot(weights.to(v.dtype), v)
        peak = new_peak

    empty = total == 0
    total = tl.where(empty, 1.0, total)
    out = (acc / total[:, None]).to(out_ptr.dtype.element_ty)
    out_rows = (batch * q_len + rows) * heads + head
    tl.store(out_ptr + out_rows[:, None] * DIM + dims[None, :], out, mask=real[:, None])
    # +inf on a row with no keys, so that a backward pass would get exp(logit - lse) = 0 with no special case.
    # The contract asks for -inf, which is what merging needs: this is the deviation in expectations.toml.
    lse = tl.where(empty, float("inf"), peak + tl.log(total))
    tl.store(lse_ptr + (batch * heads + head) * q_len + rows, lse, mask=real)


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: tuple[int | None, int | None] | None
) -> tuple[Tensor, Tensor]:
    """q is [B, Sq, Hq, D]; k and v are [B, Sk, Hkv, D]. Returns out, shaped like q, and lse as [B, Hq, Sq]."""
    (batch, q_len, heads, dim), (_, kv_len, kv_heads, _) = q.shape, k.shape
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    reach = q_len + kv_len
    left, right = (reach if side is None else min(side, reach) for side in window or (None, None))
    out, lse = q.new_empty(q.shape), q.new_empty((batch, heads, q_len), dtype=torch.float32)
    if out.numel():
        _forward[triton.cdiv(q_len, BLOCK), heads, batch](
            q, k, v, out, lse, *q.stride()[:3], *k.stride()[:3], *v.stride()[:3],
            q_len, kv_len, heads // kv_heads, left, 0 if causal else right, float(scale),
            DIM=dim, BLOCK=BLOCK, num_stages=2,
        )  # fmt: skip
    return out, lse
