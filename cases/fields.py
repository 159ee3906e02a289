"""The fields of a case, before any is checked. Features are written against these, and `Case` adds the rest."""

import math
import operator
from dataclasses import dataclass, field
from itertools import cycle, islice

from attn_conformance.cases.user_input import one_of

Window = tuple[int | None, int | None]

DTYPES = ("fp32", "bf16", "fp16")
# Kernels that compile on demand build a variant for each dtype and head dim, so most cases use one of these pairs.
USUAL_HEAD_DIMS = {"bf16": 128, "fp16": 64, "fp32": 32}
PLAIN = ("plain",) * 4
_DTYPE_ALIASES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}


def dtype_name(dtype: object) -> str:
    """`bf16` for `bf16`, `BFloat16` or `torch.bfloat16`."""
    word = str(dtype).strip().lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(word) or one_of("dtype", word, DTYPES)


@dataclass(frozen=True, repr=False)
class Fields:
    q: tuple[int, ...]
    kv: tuple[int, ...]
    heads: int
    kv_heads: int
    d: int
    dv: int
    dtype: str
    # Each of these has a `Feature` in `features`. Ids list them in this order.
    causal: bool = False
    align: str = "br"
    window: Window | None = None
    chunk: int | None = field(default=None, kw_only=True)
    scale: float | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    mask: str | None = None
    bias: str | None = None
    rank: int | None = field(default=None, kw_only=True)
    page: int | None = None
    values: str = "normal"
    logits: float | None = None
    views: tuple[str, ...] = PLAIN
    poison: str | None = None
    splits: int | None = None
    parts: tuple[int, ...] | None = None
    reuse: str | None = None
    fp8: bool | str = False
    e5m2: bool = field(default=False, kw_only=True)
    head_scales: bool = field(default=False, kw_only=True)
    kv_format: str | None = field(default=None, kw_only=True)
    codes: str | None = field(default=None, kw_only=True)
    bias_dtype: str | None = field(default=None, kw_only=True)
    sinks_dtype: str | None = field(default=None, kw_only=True)
    latent: bool = False
    topk: int | None = field(default=None, kw_only=True)
    append: bool = field(default=False, kw_only=True)
    rotary: int | None = field(default=None, kw_only=True)
    interleaved: bool = field(default=False, kw_only=True)
    gaps: tuple[int, ...] | None = field(default=None, kw_only=True)
    qgaps: tuple[int, ...] | None = field(default=None, kw_only=True)
    leftpad: tuple[int, ...] | None = field(default=None, kw_only=True)
    shared: int | None = field(default=None, kw_only=True)
    table: str | None = field(default=None, kw_only=True)
    freed: bool = field(default=False, kw_only=True)
    dropout: float | None = field(default=None, kw_only=True)
    learned: str | None = field(default=None, kw_only=True)
    # Last, since a score_mod applies after every other change to the logits.
    mask_mod: str | None = field(default=None, kw_only=True)
    score_mod: str | None = field(default=None, kw_only=True)
    extension: str | None = field(default=None, kw_only=True)
    seed: int = 0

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
        return self.heads * sum(map(operator.mul, self.q, self.kv))

    @property
    def score_shape(self) -> tuple[int, int, int, int]:
        """What a mask or bias broadcasts to."""
        return self.batch, self.heads, max(self.q), max(self.kv)

    @property
    def shapes_logits(self) -> bool:
        """Whether Q and K are more than noise."""
        return self.logits is not None or self.values not in ("normal", "offset", "flat")

    @property
    def has_functions(self) -> bool:
        """Whether a `mask_mod` or a `score_mod` has a part in its meaning, as in that of any extension."""
        return bool(self.mask_mod or self.score_mod or self.extension)

    @property
    def held(self) -> tuple[int, ...]:
        """How many keys of each sequence are stored when the call starts."""
        return tuple(kv - q for q, kv in zip(self.q, self.kv, strict=True)) if self.append else self.kv

    def for_each(self, values: tuple[int, ...] | None) -> tuple[int, ...]:
        """One of `values` for each sequence, in turn; or 0."""
        return tuple(islice(cycle(values or (0,)), self.batch))

    def stream(self, number: int) -> int:
        """Which stream of noise the case's tensor of this number is drawn from."""
        return 16 * self.seed + number
