"""What the tiled kernel does to one sequence before its tiles: appending, rotating, dequantising and choosing keys."""

from typing import Any

import torch
from torch import Tensor

from planted.tiled import Sequence


def _rotated(s: Sequence, x: Tensor, more: Any) -> Tensor:
    positions = s.at("positions", torch.arange(s.sk - s.sq, s.sk))
    dtype = s.dtype if s.style.narrow_steps else torch.float32
    cos, sin = (table[positions, None].to(dtype) for table in (more.rotary_cos, more.rotary_sin))
    pair = torch.arange(cos.shape[2])
    a, b = (2 * pair, 2 * pair + 1) if s.at("interleaved", more.rotary_interleaved) else (pair, pair + len(pair))
    x = x.to(dtype, copy=True)
    x[..., a], x[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return x.to(s.dtype)


def append(
    s: Sequence, more: Any, q: Tensor, own: list[Tensor], new: list[Tensor], caches: Any, pages: Tensor, first: int
) -> tuple[Tensor, list[Tensor]]:
    """Writes the new keys and values, and gives the Q, K and V to attend with."""
    given = new
    if s.at("rotates", more.rotary_cos is not None):
        q = _rotated(s, q, more)
        new = [_rotated(s, new[0], more), new[1]]
    places = first + torch.arange(s.sk - s.sq, s.sk)
    page = caches[0].shape[1]
    slots = s.at("slots", pages[places // page] * page + places % page)
    for cache, x in zip(caches, s.at("stored", (given, new))[-1], strict=True):
        cache[slots // page, slots % page] = x[torch.arange(len(slots)).clamp(max=s.sq - 1)]
    return q, [torch.cat([x[: s.sk - s.sq], newest]) for x, newest in zip(own, new, strict=True)]


def dequantised(s: Sequence, more: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    if more.k_scale is None:
        return q, k, v
    scales = s.at("fp8", {name: getattr(more, f"{name}_scale") for name in ("q", "k", "v", "out")})

    def scaled(x: Tensor, by: Any) -> Tensor:
        by = torch.as_tensor(1.0 if by is None else by).reshape(-1, 1)
        return x.float() * by.repeat_interleave(x.shape[1] // len(by), 0)

    q = scaled(q, scales["q"])
    k = scaled(k, scales["k"])
    v = scaled(v, scales["v"]) / (scales["out"] or 1)
    return (q, k.to(s.dtype), v.to(s.dtype)) if s.style.narrow_steps and not s.p_dtype else (q, k, v)


def choose_keys(s: Sequence, indices: Tensor | None) -> None:
    if indices is not None:
        lists = s.at("lists", indices[s.index, : s.sq].long())
        s.listed = s.at(
            "listed", torch.zeros(s.sq, s.sk + 1).scatter_add_(1, lists + 1, torch.ones(lists.shape))[:, 1:]
        )
    if s.dropout_p:
        draws = torch.rand(s.heads, s.sq, s.sk, generator=s.at("generator", None))
        s.kept = s.at("draws", draws) >= s.at("rate", s.dropout_p)
