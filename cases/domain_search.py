"""Learns the domain of a kernel that does not declare it, by asking whether it takes a few small cases.

The search first finds one case that the kernel takes, and then varies one axis of it at a time. What it learns only
guides fitting: a case that the kernel takes is still given to it, wherever it lies.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from attn_conformance.cases import aims
from attn_conformance.cases.capabilities import Capabilities
from attn_conformance.cases.case import Case
from attn_conformance.cases.fields import USUAL_HEAD_DIMS
from attn_conformance.cases.moves import Lost, finished, moved
from attn_conformance.cases.user_input import InputError

Takes = Callable[[Case], bool]

_MOST_TRIES = 3000
# Each list has the likeliest first.
_DTYPES = ("fp16", "bf16", "fp32")
_HEAD_DIMS = (64, 128, 32, 256, 16, 80, 96, 192, 512, 72, 112, 160, 48, 40, 88, 104, 120, 8)
_TWO_HEAD_DIMS = ((192, 128), (576, 512))
_HEADS = (
    (2, 2), (16, 2), (8, 2), (32, 8), (16, 1), (8, 8), (4, 2), (1, 1), (8, 1), (32, 32), (16, 16), (12, 12), (64, 8),
    (4, 4), (32, 4), (16, 4), (16, 8), (28, 4), (14, 2), (6, 2), (10, 2), (12, 2), (4, 1), (40, 8), (24, 8), (32, 2),
    (32, 1), (64, 1), (128, 1), (128, 8), (128, 128),
)  # fmt: skip
_LENGTHS = ((128, 128), (1, 128), (256, 256), (16, 16), (512, 512), (4, 128), (1024, 1024))
_OFTEN_REQUIRED = ("sinks", "window", "softcap", "append", "topk", "alibi", "mask", "bias", "chunk")
# For each multiple, a length that no larger one of them divides.
_MULTIPLES = {1: 37, 8: 24, 16: 48, 32: 32, 64: 64, 128: 128, 256: 256, 512: 512, 1024: 1024}
_MOST_SCORES_TRIED = 2**22


def learn(declared: Capabilities, takes: Takes) -> Capabilities:
    """`declared`, less what `takes` turns down. It is asked only about cases within `declared`."""
    answers: dict[Case, bool] = {}

    def takes_once(case: Case) -> bool:
        if case not in answers:
            answers[case] = declared.why_not(case) is None and takes(case)
        return answers[case]

    for domain, case in islice(_first_guesses(declared), _MOST_TRIES):
        if takes_once(case):
            return _Search(declared, domain, case, takes_once).domain()
    return declared


def _first_guesses(declared: Capabilities) -> Iterator[tuple[Capabilities, Case]]:
    """Plain cases, the likeliest first, each with the declared domain and any options that it guesses are required."""
    dtypes = [dtype for dtype in _DTYPES if dtype in declared.dtypes]
    dims = [(d, d) for d in declared.head_dims or _HEAD_DIMS]
    if declared.head_dims is None:
        dims[8:8] = _TWO_HEAD_DIMS
    elif len(declared.head_dims) > 1:
        dims.append((max(declared.head_dims), min(declared.head_dims)))
    if declared.latent:  # fitting gives it the head dims that it declares
        dims = [(576, 512)] if declared.head_dims else [(576, 512), *dims]
    causal = [each for each in (False, True) if ("causal" if each else "noncausal") in declared.features]
    batches = [1, 2] if "batch" in declared.features else [1]
    requirable = [key for key in _OFTEN_REQUIRED if key in declared.features and key not in dict(declared.always)]
    required: list[tuple[str, ...]] = [(), *((key,) for key in requirable)]
    together = tuple(key for key in ("sinks", "window", "softcap") if key in requirable)
    if len(together) > 1:
        required.insert(1, together)

    axes: list[Sequence[Any]] = [dtypes, causal, dims, declared.heads or _HEADS, _LENGTHS, required, batches]
    # How unlikely each step down a list is. Nearly every kernel takes a batch of one.
    weights = (0, 0, 1, 1, 2, 2, 12)
    for dtype, is_causal, (d, dv), (heads, kv_heads), (q, kv), keys, batch in _likeliest_first(axes, weights):
        domain = replace(declared, always=(*declared.always, *((key, None) for key in keys)))
        if declared.latent and not declared.head_dims:
            domain = replace(domain, head_dims=(d, dv))
        try:
            guess = Case((q,) * batch, (kv,) * batch, heads, kv_heads, d, dv, dtype, causal=is_causal)
            if guess.scores <= _MOST_SCORES_TRIED:
                yield domain, finished(moved(guess, aims.PLAIN, domain))
        except Lost:
            continue


def _likeliest_first(axes: Sequence[Sequence[Any]], weights: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """Every way to take one value of each axis, by the weighted sum of their places in their lists."""

    def summing_to(total: int, number: int) -> Iterator[tuple[Any, ...]]:
        if number == len(axes):
            if total == 0:
                yield ()
            return
        for place, value in enumerate(axes[number]):
            left = total - place * weights[number]
            if left < 0:
                return
            for rest in summing_to(left, number + 1):
                yield value, *rest

    most = sum(len(axis) * weight for axis, weight in zip(axes, weights, strict=True))
    for total in range(most):
        yield from summing_to(total, 0)


class _Search:
    """Varies `seed`, a case that the kernel takes."""

    def __init__(self, declared: Capabilities, guessed: Capabilities, seed: Case, takes: Takes) -> None:
        self.declared = declared
        self.known = guessed
        self.seed = seed
        self._takes = takes

    def takes(self, **changes: Any) -> bool:
        try:
            return self._takes(self.seed.but(**changes))
        except InputError:
            return False

    def takes_lengths(self, q: int, kv: int, *, batch: int = 0, **changes: Any) -> bool:
        batch = batch or self.seed.batch
        parts = self.seed.parts and (0, kv)
        align = "br" if "br" in self.declared.features else "tl"
        return self.takes(q=(q,) * batch, kv=(kv,) * batch, parts=parts, align=align, **changes)

    def domain(self) -> Capabilities:
        self._learn_required()
        self._learn_dtypes()
        self._learn_head_dims()
        self._learn_heads()
        self._learn_causal()
        self._learn_phases()
        self._learn_multiple()
        self._learn_max_length()
        self._learn_batches()
        return self.known

    def _narrow(self, **fields: Any) -> None:
        self.known = replace(self.known, **fields)

    def _learn_required(self) -> None:
        for key, value in self.known.always[len(self.declared.always) :]:
            off = {key: getattr(Case, key)}
            if self.takes(**off):
                self.seed = self.seed.but(**off)
                self._narrow(always=tuple(each for each in self.known.always if each != (key, value)))

    def _learn_dtypes(self) -> None:
        def takes_dtype(dtype: str) -> bool:
            # First at the head dim that the corpus has for it, which a run would compile anyway.
            usual = USUAL_HEAD_DIMS[dtype]
            if self.takes(dtype=dtype, d=usual, dv=usual) or self.takes(dtype=dtype):
                return True
            # A kernel may take each dtype at head dims of its own.
            return any(self.takes(dtype=dtype, d=d, dv=d) for d in self.known.head_dims or _HEAD_DIMS[:4])

        self._narrow(dtypes=tuple(filter(takes_dtype, self.known.dtypes)))

    def _learn_head_dims(self) -> None:
        seed = self.seed
        if self.known.latent:
            return

        def takes_dim(d: int) -> bool:
            dtypes = sorted(self.known.dtypes, key=lambda dtype: (USUAL_HEAD_DIMS[dtype] != d, dtype != seed.dtype))
            return any(self.takes(d=d, dv=d, dtype=dtype) for dtype in dtypes)

        if seed.d != seed.dv:  # it took no guess with the same head dim for both
            self._narrow(head_dims=(seed.d, seed.dv), always=(*self.known.always, ("dv", None)))
            return
        # Each head dim may cost a compilation, so the rare ones are tried only if a common one is declined.
        listed = self.known.head_dims
        if listed and len(listed) <= 4:
            self._narrow(head_dims=tuple(filter(takes_dim, listed)))
        elif not listed and not all(map(takes_dim, _HEAD_DIMS[:3])):
            self._narrow(head_dims=tuple(sorted(filter(takes_dim, _HEAD_DIMS))))

    def _learn_heads(self) -> None:
        def takes_pair(pair: tuple[int, int]) -> bool:
            return self.takes(heads=pair[0], kv_heads=pair[1])

        if self.known.heads or (self.known.latent and takes_pair((16, 1))):
            return
        if takes_pair((2, 2)):
            if takes_pair((4, 2)):
                return
            if not any(takes_pair(pair) for pair in _HEADS if pair[0] != pair[1]) and takes_pair((1, 1)):
                self.known = self.known.without("gqa")
                return
        own = (self.seed.heads, self.seed.kv_heads)
        self._narrow(heads=tuple(sorted({own, *filter(takes_pair, _HEADS)})))

    def _learn_causal(self) -> None:
        seed = self.seed
        other = "noncausal" if seed.causal else "causal"
        if other not in self.known.features:
            return
        # Some kernels mask only a few queries.
        if not any(self.takes_lengths(q, seed.kv[0], causal=not seed.causal) for q in (seed.q[0], 4)):
            self.known = self.known.without(other)

    def _learn_phases(self) -> None:
        q = self.seed.q[0]
        kv = self.seed.kv[0]
        if q == 1:  # it took no square guess
            if not any(self.takes_lengths(4, kv, causal=causal) for causal in (False, True)):
                self.known = self.known.without("prefill")
        elif q == kv and not self.known.self_attention:
            others = ((1, kv), (q, 2 * kv), (q // 2, kv))
            if not any(self.takes_lengths(*lengths) for lengths in others):
                self._narrow(self_attention=True)

    def _takes_keys(self, keys: int) -> bool:
        return self.takes_lengths(keys if self.seed.q == self.seed.kv else min(self.seed.q[0], keys), keys)

    def _learn_multiple(self) -> None:
        if self.known.length_multiple > 1:
            return
        seed_keys = self.seed.kv[0]
        for multiple, length in _MULTIPLES.items():
            # Just under the seed's length too, so that a least or a greatest length is not taken for a multiple.
            near = seed_keys - multiple
            if self._takes_keys(length) or (near > 0 and self._takes_keys(near)):
                self._narrow(length_multiple=multiple)
                return

    def _learn_max_length(self) -> None:
        """Only as far as a call stays cheap."""
        square = self.known.self_attention or self.known.length_multiple > 1

        def takes_keys(keys: int) -> bool:
            return self._takes_keys(keys) if square else self.takes_lengths(1, keys) or self._takes_keys(keys)

        multiple = self.known.length_multiple
        taken = self.seed.kv[0]
        most = min(self.known.max_length or 2048, math.isqrt(2**19 // self.seed.heads) if square else 2048)
        while 2 * taken <= most and takes_keys(2 * taken):
            taken *= 2
        if 2 * taken <= most:
            between = range(taken + multiple, 2 * taken, multiple)
            count = bisect_left(between, True, key=lambda keys: not takes_keys(keys))
            self._narrow(max_length=taken + count * multiple)

    def _learn_batches(self) -> None:
        q = self.seed.q[0]
        kv = self.seed.kv[0]
        if self.seed.batch == 1 and not self.takes_lengths(q, kv, batch=2):
            self.known = self.known.without("batch", "ragged")
