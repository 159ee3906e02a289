"""Tiled online-softmax attention on one sequence, with its backward pass. It shares no code with the oracle.

Values pass through `s.at(stage, value)`, which returns them unchanged unless a fault is planted at that stage.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

Hooks = Mapping[str, Callable[[Any, "Sequence"], Any]]
LOG2E = math.log2(math.e)


@dataclass(frozen=True)
class Int8:
    """Q and K are rounded to 8 bits, in blocks of so many tokens."""

    queries: int
    keys: int
    smooth: bool = False  # K's mean is taken out first
    fp8: float = 0  # P is multiplied by this and rounded to fp8, and so is V, with each column's largest value as 1


@dataclass(frozen=True)
class Style:
    """Choices that change the rounding and not the answer."""

    tile: tuple[int, int] = (128, 64)  # queries, keys
    splits: int = 1
    exp2: bool = False  # and a base-2 LSE
    round_p: bool = False  # P and dS are rounded to the input dtype before each product
    precision: str = "fp32"
    scale_first: bool = False  # Q is scaled and rounded to the input dtype before the product
    narrow_steps: bool = False  # dequantising, rotating and scaling by 1 / (1 - p) are done in the input dtype
    int8: Int8 | None = None


@dataclass
class Sequence:
    """One sequence of a call, and where in it the kernel is working."""

    sq: int
    sk: int
    heads: int
    kv_heads: int
    d: int
    dtype: torch.dtype
    scale: float
    index: int = 0
    batch: int = 1
    page: int | None = None
    align: str = "br"
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    chunk: int | None = None
    softcap: float | None = None
    mask: Any = None  # [H, Sq, Sk]
    bias: Any = None
    alibi_slopes: Any = None
    sinks: Any = None
    mask_mod: Any = None
    score_mod: Any = None
    splits: int | None = None
    listed: Any = None  # [Sq, Sk]: how often each query lists each key
    dropout_p: float | None = None
    kept: Any = None  # [H, Sq, Sk]
    p_dtype: torch.dtype | None = None  # an fp8 dtype that P is rounded to
    out_dtype: torch.dtype | None = None
    style: Style = Style()
    hooks: Hooks = field(default_factory=dict)
    rows: slice | None = None
    keys: slice | None = None
    mod_slope: Any = None  # of the score_mod, in the current tile
    # Kept for hooks to read.
    unmasked: Any = None
    inputs: Any = None
    lse: Any = None
    total: Any = None
    top: Any = None

    def at(self, stage: str, value: Any) -> Any:
        return self.hooks[stage](value, self) if stage in self.hooks else value

    def with_changes(self, *stages: str) -> "Sequence":
        changes = {}
        for stage in stages:
            changes = self.at(stage, changes)
        return replace(self, **changes)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def shift(self) -> int:
        return self.at("shift", self.sk - self.sq if self.align == "br" else 0)

    @property
    def reach(self) -> tuple[float, float]:
        """How many keys a query sees before and after its own position."""
        left, right = (math.inf if side is None else side for side in self.window or (None, None))
        return self.at("reach", (left, min(right, 0) if self.causal else right))

    @property
    def ahead(self) -> Tensor:
        """For the current tile, how far each key lies past each query's position."""
        position = torch.arange(self.rows.start, self.rows.stop) + self.shift
        return torch.arange(self.keys.start, self.keys.stop) - position[:, None]

    @property
    def indices(self) -> tuple[Tensor, ...]:
        """b, h, q_idx and kv_idx of the current tile."""
        rows = torch.arange(self.rows.start, self.rows.stop)[:, None]
        keys = torch.arange(self.keys.start, self.keys.stop)
        return self.at("indices", (torch.tensor(self.index), torch.arange(self.heads)[:, None, None], rows, keys))

    def row_tiles(self) -> Iterator[slice]:
        for start in range(0, self.sq, self.style.tile[0]):
            self.rows = slice(start, min(start + self.style.tile[0], self.sq))
            yield self.rows

    def key_tiles(self) -> list[slice]:
        """The tiles that the current rows can reach."""
        left, right = self.reach
        width = self.style.tile[1]
        first = max(0, self.rows.start + self.shift - left)
        stop = min(self.sk, self.rows.stop + self.shift + right)
        starts = range(first // width * width, stop, width)
        return self.at("tiles", [slice(start, min(start + width, self.sk)) for start in starts])

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        if self.style.precision == "tf32" and self.dtype == torch.float32:
            a, b = ((x.view(torch.int32) & -(1 << 13)).view(torch.float32) for x in (a, b))
        return a @ b

    def narrow(self, x: Tensor) -> Tensor:
        return x.to(self.p_dtype or self.dtype).float() if self.style.round_p or self.p_dtype else x

    def in_fp8(self, x: Tensor) -> Tensor:
        gain = self.style.int8 and self.style.int8.fp8
        return (x * gain).to(torch.float8_e4m3fn).float() / gain if gain else x

    def dropped(self, x: Tensor) -> Tensor:
        """The current tile's share of something that dropout thins."""
        if self.kept is None:
            return x
        gain = self.at("gain", 1 / (1 - self.dropout_p))
        x = x.to(self.dtype) * torch.tensor(gain, dtype=self.dtype) if self.style.narrow_steps else x * gain
        return x.float() * self.at("kept", self.kept[:, self.rows, self.keys])

    def exp(self, x: Tensor) -> Tensor:
        return x.exp2() if self.style.exp2 else x.exp()

    def log(self, x: Tensor) -> Tensor:
        return x.log2() if self.style.exp2 else x.log()

    @property
    def unit(self) -> float:
        return LOG2E if self.style.exp2 else 1.0


def _in_int8(x: Tensor, tokens: int) -> Tensor:
    blocks = x.split(tokens, 1)
    steps = [block.abs().amax((1, 2), keepdim=True).clamp(min=1e-30) / 127 for block in blocks]
    return torch.cat([(block / step).round() * step for block, step in zip(blocks, steps, strict=True)], 1)


def _rounded_to_8_bits(s: Sequence, int8: Int8, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean = k.mean(1, keepdim=True).to(s.dtype).float() if int8.smooth else 0
    largest = v.abs().amax(1, keepdim=True).clamp(min=1e-30)
    if int8.fp8 == 1:  # about as noise is cast with no scale
        largest = largest.amax(2, keepdim=True) / 4
    smoothed = (k - mean).to(s.dtype).float()
    return _in_int8(q, int8.queries), _in_int8(smoothed, int8.keys) + mean, s.in_fp8(v / largest) * largest


def _widen(s: Sequence, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """[S, H, D] inputs as float32 [Hq, S, D], and the KV head of each query head."""
    owner = s.at("kv_head", torch.arange(s.heads) // s.group)
    q, k, v = (s.at(name, x).transpose(0, 1).float() for name, x in zip("qkv", (q, k, v), strict=True))
    if (int8 := s.at("int8", s.style.int8)) and s.sq and s.sk:
        q, k, v = _rounded_to_8_bits(s, int8, q, k, v)
    return q, k[owner], v[owner], owner


def _scores(s: Sequence, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor | None]:
    """The current tile's masked logits in the exponent's base, and the slope of the softcap."""
    q = q[:, s.rows]
    k = k[:, s.keys].mT
    slope = None
    left, right = s.reach
    if s.style.scale_first:
        x = (q * s.scale).to(s.dtype).float() @ k
    elif s.style.precision == "scores16":
        x = (q @ k).to(s.dtype).float() * s.scale
    else:
        x = s.product(q, k) * s.scale
    x = s.at("dots", x)
    if s.softcap is not None:
        bent = torch.tanh(x / s.softcap)
        x = bent * s.softcap
        slope = 1 - bent * bent
    if s.bias is not None:
        x = x + s.at("bias", s.bias[:, s.rows, s.keys].float())
    if s.alibi_slopes is not None:
        x = x - s.alibi_slopes[:, None, None] * s.at("distance", s.ahead.abs())
    if s.score_mod is not None:
        with torch.enable_grad():
            before = x.detach().requires_grad_()
            x = s.score_mod(before, *s.indices)
            (s.mod_slope,) = torch.autograd.grad(x.sum(), before)
        x = x.detach()
    hidden = None
    if min(left, right) < math.inf:
        ahead = s.ahead
        hidden = (ahead < -left) | (ahead > right)
    if s.chunk is not None:
        key = torch.arange(s.keys.start, s.keys.stop)
        origin = s.at("chunk_origin", 0)
        apart = (key - origin) // s.chunk != (key - s.ahead - origin) // s.chunk
        hidden = apart if hidden is None else hidden | apart
    if s.mask is not None:
        dropped = ~s.at("mask", s.mask[:, s.rows, s.keys])
        hidden = dropped if hidden is None else hidden | dropped
    if s.mask_mod is not None:
        dropped = ~s.mask_mod(*s.indices)
        hidden = dropped if hidden is None else hidden | dropped
    if s.listed is not None:
        times = s.listed[s.rows, s.keys]
        x = x + times.clamp(min=1).log()
        hidden = times == 0 if hidden is None else hidden | (times == 0)
    s.unmasked = x
    if hidden is not None:
        x = x.masked_fill(hidden, s.at("minus_inf", -math.inf))
    return x * s.unit, slope


def _sweep(s: Sequence, q: Tensor, k: Tensor, v: Tensor, tiles: list[slice]) -> tuple[Tensor, Tensor, Tensor]:
    """The running maximum, sum and weighted values of the current rows over `tiles`."""
    shape = (s.heads, s.rows.stop - s.rows.start)
    top = torch.full((*shape, 1), s.at("first_max", -math.inf))
    total = torch.zeros(*shape, 1)
    acc = torch.zeros(*shape, v.shape[2])
    for s.keys in tiles:
        x, _ = _scores(s, q, k)
        new_top = torch.maximum(top, s.at("tile_max", x.amax(2, keepdim=True)))
        base = s.at("base", (new_top, new_top.masked_fill(new_top == -math.inf, 0)))[-1]
        p = s.at("p", s.exp(x - base))
        decay = s.exp(top - base)
        s.top = base
        total = s.at("total", total * s.at("total_decay", decay) + p.sum(2, keepdim=True))
        acc = s.at("acc", acc * s.at("decay", decay) + s.product(s.in_fp8(s.narrow(s.dropped(p))), v[:, s.keys]))
        top = new_top
    return top, total, acc


def forward(s: Sequence, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output [Sq, Hq, Dv] and the LSE [Hq, Sq]."""
    s = s.with_changes("options")
    q, k, v, _ = _widen(s, q, k, v)
    out = torch.empty(s.heads, s.sq, v.shape[2])
    lse = torch.empty(s.heads, s.sq, 1)
    for rows in s.row_tiles():
        tiles = s.key_tiles()
        each = max(1, -(-len(tiles) // (s.splits or s.style.splits)))
        states = [_sweep(s, q, k, v, tiles[n : n + each]) for n in range(0, max(1, len(tiles)), each)]
        if s.sinks is not None:
            top, total, acc = states[0]
            states.append((s.sinks[:, None, None].float().expand_as(top) * s.unit, torch.ones_like(total), acc * 0))
        states = s.at("states", states)
        top, total, acc = states[0]
        if len(states) > 1:
            tops, totals, accs = map(torch.stack, zip(*states, strict=True))
            top = tops.amax(0)
            weights = s.at("weights", s.exp(tops - top.masked_fill(top == -math.inf, 0)))
            total = (weights * totals).sum(0)
            acc = (weights * accs).sum(0)
        s.total = total
        out[:, rows] = acc / s.at("divisor", total.masked_fill(total == 0, 1))
        lse[:, rows] = top + s.log(total)
    return out.transpose(0, 1).to(s.out_dtype or s.dtype, memory_format=torch.contiguous_format), lse[..., 0]


def backward(s: Sequence, saved: tuple[Tensor, ...], dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
    """dQ, dK, dV, and the gradients of the bias and the sinks."""
    s = s.with_changes("options", "backward_options")
    s.hooks = {**s.hooks, **{name.removeprefix("backward_"): hook for name, hook in s.hooks.items()}}
    q, k, v, owner = _widen(s, *saved[:3])
    out, dout = (x.transpose(0, 1).float() for x in (saved[3], s.at("dout", dout)))
    lse = s.at("saved_lse", saved[4].masked_fill(saved[4] == -math.inf, math.inf))[..., None]
    delta = (out * dout).sum(2, keepdim=True) - s.at("dlse", dlse)[..., None] * s.unit
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    dbias = None if s.bias is None or not s.bias.requires_grad else torch.zeros(s.bias.shape)
    for rows in s.row_tiles():
        tiles = s.key_tiles()
        for s.keys in tiles:
            x, slope = _scores(s, q, k)
            p = s.exp(x - lse[:, rows])
            ds = p * (s.dropped(s.product(dout[:, rows], v[:, s.keys].mT)) - delta[:, rows])
            if s.mod_slope is not None:
                ds = ds * s.at("mod_slope", s.mod_slope)
            if dbias is not None:
                dbias[:, rows, s.keys] = ds
            ds = s.narrow(ds if slope is None else ds * s.at("slope", slope))
            dv[:, s.keys] += s.product(s.narrow(s.dropped(p)).mT, dout[:, rows])
            dk[:, s.keys] += s.product(ds.mT, q[:, rows]) * s.at("dk_scale", s.scale)
            dq[:, rows] = s.at("dq_acc", dq[:, rows] + s.product(ds, k[:, s.keys]) * s.scale)
    dk, dv = (x.new_zeros(s.kv_heads, *x.shape[1:]).index_add_(0, owner, s.at("shares", x)) for x in (dk, dv))
    dbias = None if dbias is None else s.at("dbias", dbias.to(s.dtype))
    dsinks = None
    if s.sinks is not None and s.sinks.requires_grad:
        dsinks = s.at("sink_terms", -s.exp(s.sinks[:, None, None].float() * s.unit - lse) * delta).sum((1, 2))
    return *(s.at(n, x.transpose(0, 1).to(s.dtype)) for n, x in (("dq", dq), ("dk", dk), ("dv", dv))), dbias, dsinks


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, s: Sequence, q: Tensor, k: Tensor, v: Tensor, *learned: Any) -> tuple[Tensor, Tensor]:
        out, lse = forward(s, q, k, v)
        ctx.sequence = s
        ctx.saved = (q.detach(), k.detach(), v.detach(), out, lse)
        s.inputs = ctx.saved[:3]
        s.lse = lse
        return s.at("out", out.clone()), s.at("lse", lse.clone())

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        return None, *backward(ctx.sequence, ctx.saved, dout, dlse)


def attend(s: Sequence, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return Attend.apply(s, q, k, v, s.bias, s.sinks)
