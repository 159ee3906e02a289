"""A paged attention kernel in Triton, and twins whose values are right and whose conduct is not.

    attn-conformance run --backend benchmarks/planted/device.py --profile smoke

With TRITON_INTERPRET=1 they run on the CPU, where only the two that read past an input can be caught.
"""

import os
from contextlib import nullcontext
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_conformance import kernel

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ROWS = 4
KEYS = 32
SPLITS = 2 if INTERPRETED else 8
FAULTS = ("unmasked-load", "store-past-result", "read-past-table", "default-stream", "baked-length", "atomics")


@triton.jit
def _logits(
    q, k_ptr, table_row, start, kv_len, limit, kv_at, row_stride, page, scale, KEYS: tl.constexpr, FAULT: tl.constexpr
):
    """Of one tile of keys, with where its keys lie."""
    keys = start + tl.arange(0, KEYS)
    present = keys < kv_len
    if FAULT == "read-past-table":
        pages = tl.load(table_row + keys // page, volatile=True)
    else:
        pages = tl.load(table_row + keys // page, mask=present, other=0)
    at = (pages.to(tl.int64) * page + keys % page)[:, None] * row_stride + kv_at[None, :]
    k = tl.load(k_ptr + at, mask=present[:, None], other=0.0).to(tl.float32)
    logits = tl.sum(q[:, None, :] * k[None, :, :], 2) * scale
    return tl.where(present[None, :] & (keys[None, :] <= limit[:, None]), logits, float("-inf")), at, present


@triton.jit(do_not_specialize=["tokens", "tiles", "heads", "group", "page", "table_width", "right"])
def _forward(
    q_ptr, k_ptr, v_ptr, sum_ptr, lse_ptr, starts_ptr, lens_ptr, table_ptr,
    tokens, tiles, heads, group, page, table_width, right, scale,
    DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    """Each program finds the LSE of ROWS queries of one head, and then sums V over its share of the keys."""
    sequence = tl.program_id(0) // tiles
    head = tl.program_id(1)
    split = tl.program_id(2)
    first = tl.load(starts_ptr + sequence)
    kv_len = tl.load(lens_ptr + sequence)
    q_len = tl.load(starts_ptr + sequence + 1) - first
    rows = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, DIM)
    real = rows < q_len
    row_at = (first + rows).to(tl.int64) * heads + head
    q_at = row_at[:, None] * DIM + dims[None, :]
    if FAULT == "unmasked-load":
        q = tl.load(q_ptr + q_at).to(tl.float32)
    else:
        q = tl.load(q_ptr + q_at, mask=real[:, None], other=0.0).to(tl.float32)
    table_row = table_ptr + sequence * table_width
    limit = rows + kv_len - q_len + right
    kv_at = head // group * DIM + dims
    row_stride = heads // group * DIM
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    for start in range(0, kv_len, KEYS):
        logits, at, present = _logits(
            q, k_ptr, table_row, start, kv_len, limit, kv_at, row_stride, page, scale, KEYS, FAULT
        )
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        origin = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        total = total * tl.exp(peak - origin) + tl.sum(tl.exp(logits - origin[:, None]), 1)
        peak = new_peak
    origin = tl.where(total == 0, 0.0, peak)
    divisor = tl.where(total == 0, 1.0, total)
    acc = tl.zeros([ROWS, DIM], tl.float32)
    for start in range(split * KEYS, kv_len, SPLITS * KEYS):
        logits, at, present = _logits(
            q, k_ptr, table_row, start, kv_len, limit, kv_at, row_stride, page, scale, KEYS, FAULT
        )
        v = tl.load(v_ptr + at, mask=present[:, None], other=0.0).to(tl.float32)
        acc += tl.sum(tl.exp(logits - origin[:, None])[:, :, None] * v[None, :, :], 1)
    if FAULT == "atomics":
        tl.atomic_add(sum_ptr + q_at, acc / divisor[:, None], mask=real[:, None])
    else:
        tl.store(sum_ptr + split * tokens * heads * DIM + q_at, acc / divisor[:, None], mask=real[:, None])
    stored = real
    if FAULT == "store-past-result":
        stored = real | (first + rows >= tokens)
    tl.store(lse_ptr + row_at, peak + tl.log(divisor), mask=stored)


_last_lengths: list[int] = []


def _baked(kv_lens: Tensor) -> Tensor:
    """Reading lengths on the host is not allowed during a capture, so it makes do with the last call's."""
    if not (kv_lens.is_cuda and torch.cuda.is_current_stream_capturing()):
        _last_lengths[:] = kv_lens.tolist()
    baked = torch.empty_like(kv_lens)
    for place, length in enumerate(_last_lengths):
        baked[place].fill_(length)
    return baked


def attend(q, k, v, *, scale, causal, cu_seqlens_q, max_seqlen_q, kv_lens, block_table, fault):
    tokens, heads, dim = q.shape
    _, page, kv_heads, _ = k.shape
    kv_lens = _baked(kv_lens) if fault == "baked-length" else kv_lens
    astray = fault == "default-stream" and q.is_cuda
    right = 0 if causal else 2**30
    with torch.cuda.stream(torch.cuda.default_stream()) if astray else nullcontext():
        sums = q.new_zeros((SPLITS, *q.shape), dtype=torch.float32)
        lse = q.new_empty((tokens, heads), dtype=torch.float32)
        tiles = triton.cdiv(max_seqlen_q, ROWS)
        if tokens:
            _forward[len(kv_lens) * tiles, heads, SPLITS](
                q, k, v, sums, lse, cu_seqlens_q, kv_lens, block_table,
                tokens, tiles, heads, heads // kv_heads, page, block_table.shape[1], right, float(scale),
                DIM=dim, ROWS=ROWS, KEYS=KEYS, SPLITS=SPLITS, FAULT=fault, num_stages=1,
            )  # fmt: skip
        # One after another: torch's own sum chooses its order by the shape.
        return sum(sums.unbind()).to(q.dtype), lse.T


for name in ("sound", *FAULTS):
    kernel(
        partial(attend, fault=name),
        name=name,
        device="cpu" if INTERPRETED else "cuda",
        layout="paged",
        dtypes=["fp32"],
        head_dims=[32],
        lacks=["views"],
        declines=lambda case: "too slow" if case.scores > 2**24 or max(case.q) * case.batch > 2**14 else None,
        deterministic=True,
        batch_invariant=name != "atomics",
    )
