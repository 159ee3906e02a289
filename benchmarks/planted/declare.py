"""Declares the tiled kernel to the suite as a user would: a layout, some keywords and some dtypes."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.function import Kernel
from attn_conformance.cases import Case
from attn_conformance.cases.tensors import TORCH_DTYPES
from planted.tiled import Attend, Hooks, Sequence, Style

ALL = "scale causal window chunk softcap mask bias alibi_slopes sinks"
_LARGE_BATCH = 16
_LAYOUT_KEYWORDS = {"varlen": "cu_seqlens_q cu_seqlens_k", "paged": "cu_seqlens_q block_table kv_lens"}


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
    style: Style = field(default_factory=Style)


def declare(
    name: str, design: Design, hooks: Hooks | None = None, when: Callable[[Sequence], Any] = lambda s: True
) -> Kernel:
    """A kernel that applies `hooks` to the sequences for which `when` holds."""

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        if design.layout == "bhsd":
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        dense, answers, alike = design.layout in ("bshd", "bhsd"), {}, defaultdict(list)
        for s, tensors in _sequences(design, q, k, v, options):
            s.hooks = hooks if hooks and when(s) else {}
            if s.hooks or s.batch < _LARGE_BATCH:
                answers[s.index] = Attend.apply(s, *tensors())
            else:
                alike[s.sq, s.sk].append((s, tensors()))
        for members in alike.values():
            answers |= _side_by_side(*zip(*members, strict=True))
        outs, lses = zip(*(answers[index] for index in range(len(answers))), strict=True)
        out, lse = (torch.stack(outs), torch.stack(lses)) if dense else (torch.cat(outs), torch.cat(lses, 1))
        out = out.transpose(1, 2) if design.layout == "bhsd" else out
        return (out, lse) if design.lse else out

    names = f"q k v {design.keywords} {_LAYOUT_KEYWORDS.get(design.layout, '')}".split()
    attend.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    )
    shared = ("dtypes", "layout", "align", "gqa", "head_dims", "page_sizes", "backward")
    return Kernel(
        function=attend,
        name=name,
        device="cpu",
        lse_base="2" if design.style.exp2 else "e",
        precision=design.style.precision,
        **{option: getattr(design, option) for option in shared},
    )


def _side_by_side(
    sequences: tuple[Sequence, ...], tensors: tuple[tuple[Tensor, ...], ...]
) -> dict[int, tuple[Tensor, Tensor]]:
    """Runs sequences of one shape as the heads of a single one. The arithmetic is the same, and it is far quicker."""
    first, count = sequences[0], len(sequences)
    by_head = (name for name in ("mask", "bias", "alibi_slopes", "sinks") if getattr(first, name) is not None)
    joined = {name: torch.cat([getattr(s, name) for s in sequences]) for name in by_head}
    whole = replace(first, heads=count * first.heads, kv_heads=count * first.kv_heads, **joined)
    out, lse = Attend.apply(whole, *(torch.cat(each, 1) for each in zip(*tensors, strict=True)))
    answers = zip(out.chunk(count, 1), lse.chunk(count), strict=True)
    return {s.index: answer for s, answer in zip(sequences, answers, strict=True)}


def _pieces(x: Tensor, starts: Tensor | None) -> tuple[Tensor, ...]:
    """Each sequence's share. One cut for all, because a slice for each makes the backward pass quadratic."""
    if starts is None:
        return x.unbind()
    return x.split([*starts.diff().tolist(), len(x) - int(starts[-1])])[:-1]


def _sequences(
    design: Design, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> Iterator[tuple[Sequence, Callable[[], tuple[Tensor, ...]]]]:
    """Each sequence, and how to load its [S, H, D] tensors once its hooks are set."""
    queries, key_starts = _pieces(q, options.pop("cu_seqlens_q", None)), options.pop("cu_seqlens_k", None)
    table, lengths = options.pop("block_table", None), options.pop("kv_lens", None)
    k_scale, v_scale = options.pop("k_scale", None), options.pop("v_scale", None)
    if table is None:
        keys, values = _pieces(k, key_starts), _pieces(v, key_starts)
    else:
        counts = -(-lengths // k.shape[1])
        owned = table[torch.arange(table.shape[1]) < counts[:, None]].long()
        pages, keys, values = (x.split(counts.tolist()) for x in (owned, k[owned], v[owned]))
    batch, heads, d = len(queries), q.shape[-2], q.shape[-1]
    settings = {"scale": d**-0.5, "align": design.align, "style": design.style, **options}
    for n in range(batch):
        sq, sk = len(queries[n]), len(keys[n]) if table is None else int(lengths[n])
        s = Sequence(sq, sk, heads, k.shape[-2], d, q.dtype, index=n, batch=batch, **settings)
        s.page = None if table is None else k.shape[1]
        for name in ("mask", "bias"):
            if (x := options.get(name)) is not None:
                setattr(s, name, x[n % len(x), :, :sq, :sk].expand(heads, sq, sk))

        def load(s: Sequence = s) -> tuple[Tensor, ...]:
            if table is None:
                own = [s.at("load", (x, pieces[s.index]))[-1] for x, pieces in ((k, keys), (v, values))]
            else:
                own = [keys[s.index], values[s.index]]
                if "pages" in s.hooks:
                    own = [x[s.at("pages", pages[s.index])] for x in (k, v)]
                own = [s.at("paged", x.flatten(0, 1))[: s.sk] for x in own]
            if k_scale is not None:
                own = [x.to(q.dtype) * by for x, by in zip(own, s.at("fp8", (k_scale, v_scale)), strict=True)]
            return queries[s.index], *own

        yield s, load


def outlines(design: Design, case: Case) -> Iterator[Sequence]:
    """The sequences that a case would give the kernel, without their tensors."""
    options = {name: getattr(case, name) for name in ("causal", "window", "chunk", "softcap", "mask", "bias", "splits")}
    options |= {"alibi_slopes": case.alibi or None, "sinks": case.sinks or None, "batch": case.batch}
    sizes = (case.heads, case.kv_heads, case.d, TORCH_DTYPES[case.dtype], case.softmax_scale)
    page = case.page or (16 if 16 in (design.page_sizes or (16,)) else design.page_sizes[0])
    for n, (sq, sk) in enumerate(zip(case.q, case.kv, strict=True)):
        for length in {sk, *(case.parts or ())}:
            yield Sequence(sq, length, *sizes, index=n, page=page, align=design.align, style=design.style, **options)
