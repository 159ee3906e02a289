"""How long `check_attention` takes on a forward pass, beside plain float64 attention."""

import statistics
import time

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attn_conformance import check_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def seconds(action, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def plain(q, k, v, causal):
    """One KV head at a time, so that the scores fit."""
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=DEVICE).triu_(1)
    for group, keys, values in zip(q[0].chunk(k.shape[1]), k[0], v[0], strict=True):
        scores = (group.double() * q.shape[3] ** -0.5) @ keys.double().T
        if causal:
            scores.masked_fill_(hidden, -torch.inf)
        scores.softmax(2) @ values.double()


def timed(tokens, heads, kv_heads, d, causal, repeats):
    q, k, v = (torch.randn(1, n, tokens, d, device=DEVICE).bfloat16() for n in (heads, kv_heads, kv_heads))
    out = sdpa(q, *(x.repeat_interleave(heads // kv_heads, 1) for x in (k, v)), is_causal=causal)

    def check():
        result = check_attention(out, q, k, v, layout="bhsd", causal=causal)
        assert result.status == "right", result

    return seconds(check, repeats), seconds(lambda: plain(q, k, v, causal), repeats)


def speed():
    tiny, _ = timed(16, 2, 2, 64, True, 201)
    print(f"check_attention, {DEVICE}, 16 tokens and 2 heads: {tiny * 1e3:.1f} ms")
    for causal in (False, True):
        ours, theirs = timed(4096, 32, 8, 128, causal, 5 if DEVICE == "cuda" else 1)
        print(
            f"check_attention, {DEVICE}, 4,096 tokens and 32/8 heads, {'causal' if causal else 'dense'}:"
            f" {ours:.3f} s, plain float64 {theirs:.3f} s, {ours / theirs:.2f} times"
        )
