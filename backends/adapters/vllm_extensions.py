"""The options of vLLM's `unified_attention` that the suite has no keyword for.

Repro scripts copy these functions, and give them a plain namespace as their case.
"""

import math
from random import Random

import torch
from torch import Tensor

from attn_conformance.backends.extension import Extension
from attn_conformance.cases import Case

_SPANS = 3
_RECENT_KEYS = 24  # the kernel is compiled for each size of this window


def _first_positions(case: "Case") -> Tensor:
    return torch.tensor(case.kv) - torch.tensor(case.q)


def _near_an_edge(rng: Random, least: int, most: int) -> int:
    """Half of the time, beside the edge of a tile."""
    number = rng.randint(least, most)
    if rng.random() < 0.5:
        number = number // 16 * 16 + rng.randint(-1, 1)
    return min(max(number, least), most)


def _draw_spans(rng: Random, queries: int, keys: int, widest: int) -> list[tuple[int, int]]:
    """The first and the last token of each image, from the last image back. (0, 0) pads the list."""
    spans: list[tuple[int, int]] = []
    last = keys - 1 if rng.random() < 0.3 else _near_an_edge(rng, max(0, keys - max(queries, 1)), max(0, keys - 1))
    while last > 0 and len(spans) < _SPANS and rng.random() < 0.95:
        first = _near_an_edge(rng, max(0, last - min(widest, rng.choice((3, 40, 200)))), last - 1)
        spans.insert(0, (first, last))
        last = first - rng.choice((1, 2, 9))
    return spans + [(0, 0)] * (_SPANS - len(spans))


def _images(case: "Case", rng: Random, left: int | None) -> Extension:
    widest = left if left and rng.random() < 0.5 else 200  # a model's images fit in its window
    lengths = zip(case.q, case.kv, strict=True)
    spans = torch.tensor([_draw_spans(rng, queries, keys, widest) for queries, keys in lengths], dtype=torch.int32)
    first = _first_positions(case)

    def in_one_image(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        start = spans[b, :, 0]
        end = spans[b, :, 1]
        position = q_idx + first[b]
        return ((start < end) & (start <= position) & (position <= end) & (start <= kv_idx) & (kv_idx <= end)).any()

    return Extension({"mm_prefix_range": spans}, also_visible=in_one_image)


def image_spans(case: "Case", rng: Random) -> Extension | None:
    """The tokens of an image see one another, whatever causal masking and the window say."""
    if not case.causal or case.alibi or case.chunk:
        return None
    left, _ = case.window or (None, None)
    return _images(case, rng, left)


def image_spans_in_window(case: "Case", rng: Random) -> Extension | None:
    """As Gemma 4 has them: the window's left side holds within an image too."""
    left, _ = case.window or (None, None)
    if case.chunk:  # the kernel's window is then as long as a chunk
        left = case.chunk - 1
    if left is None or not case.causal or case.alibi:
        return None
    spans = _images(case, rng, left)
    first = _first_positions(case)
    return spans._replace(
        arguments={**spans.arguments, "mm_prefix_clamp_sliding_window": True},
        mask_mod=lambda b, h, q_idx, kv_idx: kv_idx >= q_idx + first[b] - left,
    )


def causal_flags(case: "Case", rng: Random) -> Extension | None:
    """Some sequences of a batch are causal, and some are not."""
    _, right = case.window or (None, None)
    if case.causal or right == 0:
        return None
    start = rng.randrange(2)
    flags = torch.tensor([(start + n) % 2 for n in range(case.batch)], dtype=torch.int32)
    first = _first_positions(case)
    return Extension(
        {"causal_flags": flags}, mask_mod=lambda b, h, q_idx, kv_idx: (flags[b] == 0) | (kv_idx <= q_idx + first[b])
    )


def window_with_prefix(case: "Case", rng: Random) -> Extension | None:
    """A query sees the whole of the prompt, and only the most recent of the tokens after it."""
    if not case.causal or case.window or case.chunk:
        return None
    lengths = torch.tensor([_near_an_edge(rng, 0, keys * 2 // 3) for keys in case.kv], dtype=torch.int32)
    first = _first_positions(case)
    return Extension(
        {"rswa_prefix_lens": lengths, "rswa_window": _RECENT_KEYS},
        mask_mod=lambda b, h, q_idx, kv_idx: (kv_idx < lengths[b]) | (q_idx + first[b] - kv_idx < _RECENT_KEYS),
    )


def query_bias(case: "Case", rng: Random) -> Extension | None:
    """A bias between the queries and their own keys. It is -inf where a tree of drafts has no edge."""
    size = max(case.q)
    if not case.causal or not 0 < size <= 1024:
        return None
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    bias = 2 * torch.randn(size, size, generator=generator)
    bias.masked_fill_((torch.rand(size, size, generator=generator) < 0.3).tril(-1), -math.inf)
    first = _first_positions(case)

    def biased(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        own = kv_idx - first[b]
        return score + torch.where(own >= 0, bias[q_idx, own.clamp(min=0)], 0)

    return Extension({"qq_bias": bias}, score_mod=biased)


def alibi_sqrt(case: "Case", rng: Random) -> Extension | None:
    """ALiBi by the square root of the distance."""
    if not case.causal or case.alibi:
        return None
    slopes = torch.tensor([rng.uniform(0.05, 0.8) for _ in range(case.heads)])
    first = _first_positions(case)
    return Extension(
        {"sqrt_slopes": slopes},
        score_mod=lambda score, b, h, q_idx, kv_idx: score - slopes[h] * (q_idx + first[b] - kv_idx).abs().sqrt(),
    )


def previous_chunk(case: "Case", rng: Random) -> Extension | None:
    """Under chunked attention, a query sees the chunk before its own too."""
    size = case.chunk
    if not size:
        return None
    first = _first_positions(case)
    return Extension(
        {"chunk_lookback": 1}, also_visible=lambda b, h, q_idx, kv_idx: kv_idx // size == (q_idx + first[b]) // size - 1
    )


OF_BOTH_PATHS = (image_spans, causal_flags, window_with_prefix, query_bias)
# The path that splits KV shares the code of these, and each would cost it further compilations.
ALL = (*OF_BOTH_PATHS, image_spans_in_window, alibi_sqrt, previous_chunk)
