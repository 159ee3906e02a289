"""`Case`: one question for a kernel, complete enough to rebuild its tensors on any machine."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from attn_conformance.cases import ids
from attn_conformance.cases.words import InputError, one_of

Window = tuple[int | None, int | None]

DTYPES = ("fp32", "bf16", "fp16")
PATTERNS = ("random", "heads", "rows", "left-pad", "right-pad", "blocks", "single", "everything")
BIASES = ("dense", "keys", "low", *PATTERNS)
VALUES = ("normal", "offset", "peaked", "rising", "spike-first", "spike-last")
ORDINARY_VIEWS = ("plain", "permuted", "packed", "strided", "padded", "offset")
ODD_VIEWS = ("broadcast", "inner", "unaligned")
POISONS = ("nan", "inf", "huge")
REUSES = ("dirty", "graph", "repeat")
PLAIN = ("plain",) * 4

CHOICES = {
    "align": ("br", "tl"),
    "mask": PATTERNS,
    "bias": BIASES,
    "values": VALUES,
    "poison": POISONS,
    "reuse": REUSES,
}
_DTYPE_ALIASES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}


def dtype_name(dtype: object) -> str:
    """`bf16` for `bf16`, `BFloat16` or `torch.bfloat16`."""
    word = str(dtype).strip().lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(word) or one_of("dtype", word, DTYPES)


@dataclass(frozen=True, repr=False)
class Case:
    """Build one with `Case.parse(id)`; docs/cases.md describes each field. Equal cases have equal ids."""

    q: tuple[int, ...]
    kv: tuple[int, ...]
    heads: int
    kv_heads: int
    d: int
    dv: int
    dtype: str
    causal: bool = False
    align: str = "br"
    window: Window | None = None
    scale: float | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    mask: str | None = None
    bias: str | None = None
    page: int | None = None
    values: str = "normal"
    logits: float | None = None
    views: tuple[str, ...] = PLAIN
    poison: str | None = None
    splits: int | None = None
    parts: tuple[int, ...] | None = None
    reuse: str | None = None
    fp8: bool = False
    latent: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        canonical: dict[str, Any] = {"dtype": dtype_name(self.dtype), "q": tuple(self.q), "kv": tuple(self.kv)}
        for key, choices in CHOICES.items():
            if getattr(self, key) not in (None, *choices):
                canonical[key] = one_of(key, getattr(self, key), choices)
        if self.views != PLAIN:
            canonical["views"] = tuple(one_of("view", v, (*ORDINARY_VIEWS, *ODD_VIEWS, "far")) for v in self.views)
        if self.window == (None, None):
            canonical["window"] = None
        self.__dict__.update(canonical)
        if not (self.causal or self.window or self.alibi):
            self.__dict__["align"] = "br"
        self._check_sizes()
        self._check_options()

    @classmethod
    def parse(cls, text: str) -> Case:
        try:
            return cls(**ids.parse(text))
        except InputError as error:
            raise InputError(f"case {text.strip()[:200]!r}: {error}") from None

    @cached_property
    def id(self) -> str:
        return ids.spell(self)

    def __str__(self) -> str:
        return self.id

    def __repr__(self) -> str:
        return f"Case.parse({self.id!r})"

    def but(self, **changes: Any) -> Case:
        return replace(self, **changes)

    @property
    def batch(self) -> int:
        return len(self.q)

    @property
    def ragged(self) -> bool:
        return len(set(self.q)) > 1 or len(set(self.kv)) > 1

    @property
    def softmax_scale(self) -> float:
        return 1 / math.sqrt(self.d) if self.scale is None else self.scale

    @property
    def scores(self) -> int:
        """How many logits full attention would compute."""
        return self.heads * sum(q * kv for q, kv in zip(self.q, self.kv, strict=True))

    @property
    def size(self) -> tuple[int, int, int, str]:
        """Orders cases from the easiest to read to the hardest."""
        return sum(self.q) + sum(self.kv) + 8 * self.id.count(","), self.heads, self.d, self.id

    @property
    def optional(self) -> bool:
        """Whether a kernel may refuse this case with a clean exception."""
        return (
            self.d not in (16, 32, 64, 128)
            or self.dv != self.d
            or self.softmax_scale <= 0
            or 0 in self.q
            or any(view in ODD_VIEWS for view in self.views[:3])
        )

    @cached_property
    def features(self) -> frozenset[str]:
        """What a backend must support to run this case."""
        positional = self.causal or self.window is not None or self.alibi
        present = {
            **{key: getattr(self, key) is not None for key in ("window", "scale", "softcap", "mask", "bias", "page")},
            **{key: bool(getattr(self, key)) for key in ("causal", "alibi", "sinks", "splits", "fp8", "ragged")},
            # With Sq = Sk the two alignments agree, so kernels of either kind can run the case.
            self.align: positional and self.q != self.kv,
            "noncausal": not self.causal,
            "lookahead": self.window is not None and not self.causal and self.window[1] not in (None, 0),
            "gqa": self.heads != self.kv_heads,
            "batch": self.batch > 1,
            "prefill": set(self.q) != {1},
            "dv": self.dv != self.d,
            "views": self.views != PLAIN,
            "graph": self.reuse == "graph",
        }
        return frozenset(name for name, on in present.items() if on)

    def _check_sizes(self) -> None:
        if len(self.q) != len(self.kv) or not self.q:
            raise InputError(f"q has {len(self.q)} lengths and kv has {len(self.kv)}; give one of each per sequence")
        for name, values, least, most in (
            ("b", [self.batch], 1, ids.MAX_BATCH),
            ("a length", self.q + self.kv, 0, 2**20),
            ("h", (self.heads, self.kv_heads), 1, 1024),
            ("a head dim", (self.d, self.dv), 1, 1024),
            ("a window side", [side for side in self.window or () if side is not None], 0, 2**30),
            ("page", [] if self.page is None else [self.page], 1, 2**16),
            ("splits", [] if self.splits is None else [self.splits], 1, 128),
            ("seed", [self.seed], 0, 2**20),
        ):
            for value in values:
                if not least <= value <= most:
                    raise InputError(f"{name} must be between {least} and the limit of {most:,}, not {value:,}")
        if self.heads % self.kv_heads:
            raise InputError(f"{self.kv_heads} KV heads do not divide {self.heads} query heads")
        tokens = max(sum(self.q), sum(self.kv) + 2 * self.batch * (self.page or 0))
        padded_scores = self.batch * self.heads * max(self.q) * max(self.kv)
        for what, count, limit in (
            ("tokens x heads x head dim", tokens * self.heads * max(self.d, self.dv), 2**29),
            ("heads x queries x keys", self.scores, 2**38),
            ("the size of the mask or bias", padded_scores if self.mask or self.bias else 0, 2**29),
        ):
            if count > limit:
                raise InputError(f"{what} is {count:,}, past the limit of {limit:,}")

    def _check_options(self) -> None:
        for name, limit in (("scale", 1e4), ("softcap", 1e6), ("logits", 1e6)):
            if not abs(getattr(self, name) or 0) <= limit:
                raise InputError(f"{name} must be finite and within the limit of {limit:g} either side of 0")
        if self.softcap is not None and self.softcap <= 0:
            raise InputError("softcap must be positive; leave it out to turn it off")
        if len(self.views) != 4:
            raise InputError("views takes four names joined by +, for Q, K, V and dO")
        if self.logits is not None and self.values not in ("normal", "offset"):
            raise InputError(f"logits and values={self.values} both set the logits; give one")
        if (self.logits is not None or self.values not in ("normal", "offset")) and abs(self.softmax_scale) < 2**-8:
            raise InputError("logits and values need a scale of at least 2^-8 in magnitude")
        if self.fp8 and (self.dtype == "fp32" or self.logits is not None or self.values not in ("normal", "offset")):
            raise InputError("fp8 needs a 16-bit dtype and ordinary logits")
        if self.latent and (self.dv > self.d or self.fp8 or "broadcast" in self.views):
            raise InputError("latent takes V from K, so it needs dv <= d, and neither fp8 nor a broadcast view")
        if self.parts is not None:
            self._check_parts(self.parts)

    def _check_parts(self, parts: tuple[int, ...]) -> None:
        if self.ragged or sum(parts) != self.kv[0] or not 2 <= len(parts) <= 64 or min(parts) < 0:
            raise InputError("parts takes 2 to 64 lengths that add up to kv, in a batch that is not ragged")
        # Slicing KV moves the diagonal, so only these splits keep the whole's visibility and logits.
        if self.window or self.alibi:
            raise InputError("parts cannot be combined with window or alibi")
        if self.causal and (self.align != "br" or parts[-1] < self.q[0]):
            raise InputError("causal parts need causal=br and a last part of at least q keys")
