"""The calls that serving and training make to one kind of layer.

Users' locks hold these ids, so no case here may change or go. A phase comes in every form that some kernel needs:
uniform and ragged, with and without pages, and for decode with and without a causal flag.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from attn_conformance.cases.case import Case
from attn_conformance.cases.models.model import Layer

_KEY_ELEMENTS = 2**28  # of a uniform full batch; at the full context it would fit no device
_ENCODER_SCORES = 2**30
_MOST_SCORES = 2**44  # the limit of a case
_SHORT = (17, 300, 64, 129)  # the other requests of a ragged batch


@dataclass(frozen=True)
class LayerLoad:
    """A kind of layer at a batch and a context."""

    layer: Layer
    batch: int
    context: int

    def case(self, q: int | Sequence[int], kv: int | Sequence[int] | None = None, b: int = 1, **fields: Any) -> Case:
        """`b` sequences alike, or one for each length. Without `kv` it is a prefill. Lengths stop at the context."""
        if kv is None:
            kv = q
        for side in (q, kv):
            if not isinstance(side, int):
                b = len(side)
        if abs(self._base.softmax_scale) < 2**-8:  # too small a scale for inputs to steer the logits
            fields = {name: value for name, value in fields.items() if name not in ("values", "logits")}
        if self.layer.topk:  # an engine's lists hold no later key, so its kernel takes no causal flag
            fields |= {"causal": False}
        return self._base.but(q=self._lengths(q, b), kv=self._lengths(kv, b), **fields)

    def _lengths(self, given: int | Sequence[int], batch: int) -> tuple[int, ...]:
        lengths = [given] * batch if isinstance(given, int) else given
        return tuple(min(length, self.context) for length in lengths)

    @property
    def _base(self) -> Case:
        return Case.parse(f"q=1,kv=1,{self.layer.terms}")

    def part(self, divisor: int, most: int) -> int:
        """A share of the context."""
        return max(2, min(self.context // divisor, most))

    def among_short(self, *long: int) -> list[int]:
        """A full batch that starts with these requests. The rest come in runs, which keep its id short."""
        others = max(self.batch - len(long), 1)
        return [*long, *(_SHORT[n * len(_SHORT) // others] for n in range(others))]

    @property
    def longest_prefill(self) -> int:
        return min(self.context, math.isqrt(_MOST_SCORES // self.layer.heads))

    @property
    def keys_in_full_batch(self) -> int:
        return min(self.context, max(64, _KEY_ELEMENTS // (self.batch * self.layer.kv_heads * self.layer.d)))

    @property
    def positional(self) -> bool:
        """Whether a query's position matters, causal masking aside."""
        return bool(self.layer.window or self.layer.chunk or self.layer.alibi)


def _prefill(load: LayerLoad) -> Iterator[Case]:
    layer = load.layer
    case = load.case
    longest = load.longest_prefill
    if not layer.prefills:
        return
    if not layer.causal:
        yield case(longest, b=max(1, min(load.batch, _ENCODER_SCORES // (layer.heads * longest**2))))
    yield case(longest)
    if layer.length:
        return
    # A kernel that has no memory for the longest still gets as far as it can.
    yield from (case(n) for n in (77, 1000, 8191) if n < longest)
    each = max(33, load.part(load.batch, 2048))
    prompts = load.among_short(load.part(2, 16384))
    yield from (case(each, b=load.batch), case(prompts))
    if layer.causal:
        yield from (case(each, b=load.batch, page=16), case(prompts, page=256))


def _chunked_prefill(load: LayerLoad) -> Iterator[Case]:
    if not (load.layer.prefills and load.layer.causal):
        return
    case = load.case
    context = load.context
    chunk = load.part(8, 512)
    yield case(load.part(4, 8192), context)
    for page in (None, 16):
        yield case(chunk, load.part(2, 8192) + 3, b=2, page=page)
    for page in (None, 256):
        yield case([chunk, 37, 130], [context, 37 + 256, 130 + 511], page=page)


def _decode(load: LayerLoad) -> Iterator[Case]:
    layer = load.layer
    case = load.case
    context = load.context
    if not layer.decodes:
        return
    requests = load.among_short(context, context - context // 3)
    # One query sees every key either way, and many decode kernels have no causal flag.
    for causal in (True, False):
        yield case(1, 585, causal=causal)
        yield case(1, context, causal=causal)
        yield case(1, max(1, context - 1), b=2, causal=causal, values="segments")
        yield case(1, load.keys_in_full_batch, b=load.batch, causal=causal)
        yield case(1, 585, b=load.batch, causal=causal, page=16)
        yield case(1, load.among_short(load.keys_in_full_batch), causal=causal)
        yield case(1, requests, causal=causal)
        yield case(1, requests, causal=causal, page=16, values="segments")
        yield case(1, requests, causal=causal, page=256)
    if layer.span and not layer.alibi:  # A top-left kernel decodes from a cache that holds only the visible keys.
        yield case(1, min(layer.span, load.keys_in_full_batch), b=load.batch, causal=False, align="tl")


def _draft(load: LayerLoad) -> Iterator[Case]:
    if not load.layer.decodes:
        return
    case = load.case
    requests = load.among_short(load.context)
    yield case(4, load.context, values="segments")
    yield from (case(q, 585, b=2) for q in (2, 3, 8))
    yield case(5, min(load.keys_in_full_batch, 1031), b=load.batch)
    yield case(3, 585, b=load.batch, page=16)
    yield case(4, requests, page=16)
    for page in (None, 256):
        yield case([1 + keys % 7 for keys in requests], requests, page=page)


def _mixed(load: LayerLoad) -> Iterator[Case]:
    """A step of continuous batching: decodes, then a chunk of a long prompt and a new prompt."""
    if not (load.layer.prefills and load.layer.decodes):
        return
    # The first also fits a cache that pads each request to the longest.
    for keys, page in ((load.keys_in_full_batch, None), *((load.context, page) for page in (None, 16, 256))):
        decodes = load.among_short(keys)[: max(1, load.batch - 2)]
        chunk = max(2, min(keys // 8, 2048))
        prompt = max(2, min(keys // 4, 700))
        yield load.case([*[1] * len(decodes), chunk, prompt], [*decodes, keys, prompt], page=page)


def _training(load: LayerLoad) -> Iterator[Case]:
    if not load.layer.prefills:
        return
    length = load.layer.length or load.part(2, 8192)
    yield load.case(length, b=2, seed=1)  # the seed keeps it apart from a prefill of the same shape
    if not load.layer.length:
        yield load.case(512 if length > 1024 else 128, b=4, seed=1)
        yield load.case([length // 2, 1, length // 3 + 1, 90, length // 8 + 1], seed=1)  # packed documents
    # The kept set and the gradient of sinks cost more to judge, so these are shorter.
    short = min(length, 200, math.isqrt(2**23 // load.layer.heads))
    if load.layer.dropout and load.layer.dropout <= 0.95:
        yield load.case(min(short, 64 * load.layer.dv), b=2, dropout=load.layer.dropout)
    if load.layer.sinks:
        yield load.case(short, b=2, learned="sinks")


def _merge(load: LayerLoad) -> Iterator[Case]:
    """Split KV, cascades and context parallelism attend to parts of the keys, and merge by the LSE."""
    layer = load.layer
    case = load.case
    context = load.context
    if load.positional or layer.topk or not layer.causal or context < 8:
        return
    q = 1 if layer.decodes else 4
    keys = min(context, 585)
    for causal in (True, False):
        parts = (context // 2, context // 8, context - context // 2 - context // 8)
        yield case(min(q, parts[-1]), context, causal=causal, parts=parts, values="segments")
        yield case(q, keys, b=load.batch, causal=causal, parts=(keys // 2, 0, keys - keys // 2))
        if layer.prefills:
            yield case(keys // 4, keys, causal=causal, parts=(keys - keys // 4, keys // 4))


PHASES: dict[str, Callable[[LayerLoad], Iterator[Case]]] = {
    "prefill": _prefill,
    "chunked-prefill": _chunked_prefill,
    "decode": _decode,
    "draft": _draft,
    "mixed": _mixed,
    "training": _training,
    "merge": _merge,
}
