"""A persistent attention kernel in Triton, and a twin that is wrong only from its second wave of tiles.

    attn-conformance run --backend benchmarks/planted/persistent.py:persistent-stale

With TRITON_INTERPRET=1 they run on the CPU, as though on a GPU with 132 SMs.
"""

import os
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_conformance import kernel

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
BLOCK = 64


@triton.jit(do_not_specialize=["tiles", "q_len", "kv_len", "heads", "group", "right"])
def _forward(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, tiles, q_len, kv_len, heads, group, right, scale,
    DIM: tl.constexpr, BLOCK: tl.constexpr, STALE: tl.constexpr,
):  # fmt: skip
    """A tile is BLOCK queries of one head. Each program takes one tile from each wave."""
    dims = tl.arange(0, DIM)
    per_head = tl.cdiv(q_len, BLOCK)
    shift = kv_len - q_len
    total = tl.zeros([BLOCK], tl.float32)
    peak = tl.full([BLOCK], float("-inf"), tl.float32)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        if not STALE:  # the fault: the last tile's softmax statistics are carried into this one
            total = tl.zeros([BLOCK], tl.float32)
            peak = tl.full([BLOCK], float("-inf"), tl.float32)
        acc = tl.zeros([BLOCK, DIM], tl.float32)
        first = tile % per_head * BLOCK
        head = tile // per_head % heads
        batch = tile // per_head // heads
        rows = (first + tl.arange(0, BLOCK)).to(tl.int64)
        real = rows < q_len
        q_at = ((batch * q_len + rows) * heads + head)[:, None] * DIM + dims[None, :]
        q = tl.load(q_ptr + q_at, mask=real[:, None], other=0.0)
        for start in range(0, tl.minimum(first + BLOCK + shift + right, kv_len), BLOCK):
            keys = (start + tl.arange(0, BLOCK)).to(tl.int64)
            present = keys < kv_len
            kv_at = ((batch * kv_len + keys) * (heads // group) + head // group)[:, None] * DIM + dims[None, :]
            k = tl.load(k_ptr + kv_at, mask=present[:, None], other=0.0)
            v = tl.load(v_ptr + kv_at, mask=present[:, None], other=0.0)
            visible = present[None, :] & (keys[None, :] <= rows[:, None] + shift + right)
            logits = tl.where(visible, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            origin = tl.where(new_peak == float("-inf"), 0.0, new_peak)
            weights = tl.exp(logits - origin[:, None])
            decay = tl.exp(peak - origin)
            total = total * decay + tl.sum(weights, 1)
            acc = acc * decay[:, None] + tl.dot(weights.to(v.dtype), v)
            peak = new_peak
        divisor = tl.where(total == 0, 1.0, total)
        tl.store(out_ptr + q_at, (acc / divisor[:, None]).to(out_ptr.dtype.element_ty), mask=real[:, None])
        tl.store(lse_ptr + (batch * heads + head) * q_len + rows, peak + tl.log(divisor), mask=real)


def attend(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, stale: bool) -> tuple[Tensor, Tensor]:
    q = q.contiguous()
    k = k.contiguous()
    v = v.contiguous()
    batch, q_len, heads, dim = q.shape
    _, kv_len, kv_heads, _ = k.shape
    out = q.new_empty(q.shape)
    lse = q.new_empty((batch, heads, q_len), dtype=torch.float32)
    if tiles := batch * heads * triton.cdiv(q_len, BLOCK):
        programs = 132 if INTERPRETED else torch.cuda.get_device_properties(q.device).multi_processor_count
        _forward[(programs,)](
            q, k, v, out, lse, tiles, q_len, kv_len, heads, heads // kv_heads, 0 if causal else q_len + kv_len,
            float(scale), DIM=dim, BLOCK=BLOCK, STALE=stale, num_stages=2,
        )  # fmt: skip
    return out, lse


# One format and no views, so that each twin compiles once. The interpreter has no bf16 arithmetic.
_declare = partial(
    kernel,
    device="cpu" if INTERPRETED else "cuda",
    dtypes=["fp16" if INTERPRETED else "bf16"],
    head_dims=[64 if INTERPRETED else 128],
    lacks=["views"],
)
_declare(partial(attend, stale=False), name="persistent-sound")
_declare(partial(attend, stale=True), name="persistent-stale")
