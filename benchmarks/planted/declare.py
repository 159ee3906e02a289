"""Declares the tiled kernel to the suite as a user would: a layout, some keywords and some dtypes."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.function import Kernel
from attn_conformance.cases import Case
from attn_conformance.cases.tensors import TORCH_DTYPES
from planted import extras, rows, tiled
from planted.tiled import Hooks, Sequence, Style

ALL = "scale causal window chunk softcap mask bias alibi_slopes sinks"
_LARGE_BATCH = 16
_LAYOUT_KEYWORDS = {"varlen": "cu_seqlens_q cu_seqlens_k", "paged": "cu_seqlens_q block_table kv_lens"}
_LAYOUT_KEYWORDS["cache"] = "cu_seqlens_q kv_lens"
FP8 = "k_scale v_scale q_scale out_scale"
MODS = "mask_mod score_mod"
APPEND = "k_new v_new rotary_cos rotary_sin rotary_interleaved"
# The keywords that are dealt with before the tiles are.
_LOADING = (
    f"{FP8} {APPEND} cu_seqlens_q cu_seqlens_k seqused_q seqused_k block_table kv_lens cache_leftpad indices".split()
)
Loading = tuple[Sequence, Callable[[], tuple[Tensor, ...]]]


@dataclass(frozen=True)
class Design:
    """What a kernel takes and returns, and how it computes."""

    keywords: str = ALL
    dtypes: tuple[str, ...] = ("fp32", "bf16", "fp16")
    layout: str = "bshd"
    align: str = "br"
    gqa: bool = True
    head_dims: tuple[int, ...] | None = None
    page_sizes: tuple[int, ...] | None = None
    lse: bool = True
    backward: bool = True
    e5m2: bool = False
    head_scales: bool = False
    kv_format: object = None
    style: Style = field(default_factory=Style)


def declare(
    name: str, design: Design, hooks: Hooks | None = None, when: Callable[[Sequence], Any] = lambda s: True
) -> Kernel:
    """A kernel that applies `hooks` to the sequences for which `when` holds."""

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        if design.layout == "bhsd":
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        dense = design.layout in ("bshd", "bhsd")
        answers = {}
        alike = defaultdict(list)
        starts = options.get("cu_seqlens_q")
        gapped = options.get("seqused_q") is not None
        for s, tensors in _sequences(design, q, k, v, options):
            s.hooks = hooks if hooks and when(s) else {}
            loaded = tensors()
            if s.hooks or s.batch < _LARGE_BATCH or s.listed is not None or s.mask_mod or s.score_mod:
                answers[s.index] = tiled.attend(s, *loaded)
            else:
                alike[s.sq, s.sk].append((s, loaded))
        for members in alike.values():
            answers |= _side_by_side(*zip(*members, strict=True))
        outs, lses = zip(*(answers[index] for index in range(len(answers))), strict=True)
        if gapped:
            rooms = [int(room) - len(x) for room, x in zip(starts.diff(), outs, strict=True)]
            outs = [torch.cat([x, x.new_empty(room, *x.shape[1:])]) for room, x in zip(rooms, outs, strict=True)]
            lses = [torch.nn.functional.pad(x, (0, room)) for room, x in zip(rooms, lses, strict=True)]
        out, lse = (torch.stack(outs), torch.stack(lses)) if dense else (torch.cat(outs), torch.cat(lses, 1))
        out = out.transpose(1, 2) if design.layout == "bhsd" else out
        return (out, lse) if design.lse else out

    names = f"q k v {design.keywords} {_LAYOUT_KEYWORDS.get(design.layout, '')}".split()
    attend.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    )
    shared = ("dtypes", "layout", "align", "gqa", "head_dims", "page_sizes", "backward", "e5m2", "head_scales")
    return Kernel(
        function=attend,
        name=name,
        device="cpu",
        lse_base="2" if design.style.exp2 else "e",
        precision=design.style.precision,
        kv_format=design.kv_format,
        **{option: getattr(design, option) for option in shared},
    )


def _side_by_side(
    sequences: tuple[Sequence, ...], tensors: tuple[tuple[Tensor, ...], ...]
) -> dict[int, tuple[Tensor, Tensor]]:
    """Runs sequences of one shape as the heads of a single one. The arithmetic is the same, and it is far quicker."""
    first = sequences[0]
    count = len(sequences)
    by_head = (name for name in ("mask", "bias", "alibi_slopes", "sinks", "kept") if getattr(first, name) is not None)
    joined = {name: torch.cat([getattr(s, name) for s in sequences]) for name in by_head}
    whole = replace(first, heads=count * first.heads, kv_heads=count * first.kv_heads, **joined)
    out, lse = tiled.attend(whole, *(torch.cat(each, 1) for each in zip(*tensors, strict=True)))
    answers = zip(out.chunk(count, 1), lse.chunk(count), strict=True)
    return {s.index: answer for s, answer in zip(sequences, answers, strict=True)}


def _pieces(x: Tensor, starts: Tensor | None, used: Tensor | None = None) -> tuple[Tensor, ...]:
    """Each sequence's share. One cut for all, because a slice for each makes the backward pass quadratic."""
    if starts is None:
        return x.unbind()
    pieces = x.split([*starts.diff().tolist(), len(x) - int(starts[-1])])[:-1]
    return pieces if used is None else tuple(piece[:n] for piece, n in zip(pieces, used.tolist(), strict=True))


def _sequences(design: Design, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Iterator[Loading]:
    """Each sequence, and how to load its [S, H, D] tensors once its hooks are set."""
    more = SimpleNamespace(**{name: options.pop(name, None) for name in _LOADING})
    kv_format = options.pop("kv_format", None)
    queries = _pieces(q, more.cu_seqlens_q, more.seqused_q)
    table = more.block_table
    cached = more.kv_lens is not None
    batch = len(queries)
    heads = q.shape[-2]
    d = q.shape[-1]
    if cached:
        new = [None if x is None else _pieces(x, more.cu_seqlens_q) for x in (more.k_new, more.v_new)]
        first = [0] * batch if more.cache_leftpad is None else more.cache_leftpad.tolist()
        ends = (more.kv_lens if more.k_new is None else more.kv_lens + more.cu_seqlens_q.diff()).tolist()
        table = torch.arange(batch)[:, None] if table is None else table
        counts = -(-torch.tensor(ends) // k.shape[1])
        owned = table[torch.arange(table.shape[1]) < counts[:, None]].long()
        pages, keys, values = (x.split(counts.tolist()) for x in (owned, _rows(k, owned), _rows(v, owned)))
    else:
        keys, values = (_pieces(x, more.cu_seqlens_k) for x in (k, v))
    settings = {"scale": d**-0.5, "align": design.align, "style": design.style, **options}
    if q.itemsize == 1:
        settings |= {"p_dtype": q.dtype, "out_dtype": q.dtype if more.out_scale else None}
    for n in range(batch):
        sq = len(queries[n])
        sk = ends[n] - first[n] if cached else len(keys[n]) if more.seqused_k is None else int(more.seqused_k[n])
        dtype = torch.bfloat16 if q.itemsize == 1 else q.dtype
        s = Sequence(sq, sk, heads, k.shape[-2], d, dtype, index=n, batch=batch, **settings)
        s.page = None if more.block_table is None else k.shape[1]
        for name in ("mask", "bias"):
            if (x := options.get(name)) is not None:
                x = x.view((1,) * (4 - x.ndim) + x.shape)
                setattr(s, name, x[n % len(x), :, :sq, :sk].expand(heads, sq, sk))

        def load(s: Sequence = s) -> tuple[Tensor, ...]:
            n = s.index
            own_q = queries[s.index]
            if not cached:
                own = [s.at("load", (x, pieces[n][: s.sk]))[-1] for x, pieces in ((k, keys), (v, values))]
                own = [s.at("room", (pieces[n], x))[-1] for x, pieces in zip(own, (keys, values), strict=True)]
                s.sk = len(own[0])
            else:
                own = [keys[n], values[n]]
                if "pages" in s.hooks or "table" in s.hooks:
                    own = [_rows(x, s.at("table", (table.long(), s.at("pages", pages[n])))[-1]) for x in (k, v)]
                start = s.at("leftpad", first[n])
                own = [s.at("paged", x.flatten(0, 1))[start : start + s.sk] for x in own]
            if more.k_new is not None:
                own_q, own = extras.append(s, more, own_q, own, [x[n] for x in new], (k, v), pages[n], first[n])
            extras.choose_keys(s, more.indices)
            if kv_format:
                return own_q, *rows.read(s, kv_format, *own)
            return extras.dequantised(s, more, own_q, *own)

        yield s, load


def _rows(x: Tensor, index: Tensor) -> Tensor:
    return x.view(torch.uint8)[index].view(x.dtype) if x.itemsize == 1 else x[index]


def outlines(design: Design, case: Case) -> Iterator[Sequence]:
    """The sequences that a case would give the kernel, without their tensors."""
    options = {name: getattr(case, name) for name in ("causal", "window", "chunk", "softcap", "mask", "bias", "splits")}
    options |= {"alibi_slopes": case.alibi or None, "sinks": case.sinks or None, "batch": case.batch}
    options |= {"dropout_p": case.dropout, "mask_mod": case.mask_mod, "score_mod": case.score_mod}
    sizes = (case.heads, case.kv_heads, case.d, TORCH_DTYPES[case.dtype], case.softmax_scale)
    page = case.page or (16 if 16 in (design.page_sizes or (16,)) else design.page_sizes[0])
    for n, (sq, sk) in enumerate(zip(case.q, case.kv, strict=True)):
        for length in {sk, *(case.parts or ())}:
            yield Sequence(sq, length, *sizes, index=n, page=page, align=design.align, style=design.style, **options)
