"""`Case`: one question for a kernel, complete enough to rebuild its tensors on any machine."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from attn_conformance.cases import features, ids
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.features.views import ODD_VIEWS
from attn_conformance.cases.fields import DTYPES, Fields, Window, dtype_name
from attn_conformance.cases.syntax import MAX_BATCH, bounded
from attn_conformance.cases.user_input import InputError

__all__ = ["DTYPES", "Case", "Window", "dtype_name"]

_POSITIONAL = [feature for feature in features.ALL if feature.positional]
_NEEDS = [feature.needs for feature in features.ALL if feature.needs]


@dataclass(frozen=True, repr=False)
class Case(Fields):
    """Build one with `Case.parse(id)`; docs/cases.md describes each field. Equal cases have equal ids."""

    def __post_init__(self) -> None:
        canonical = vars(self)  # the class is frozen, and this is the one place that writes to it
        if isinstance(self.causal, str):  # as an id spells it
            canonical.update(causal=True, align=ids.KEYS["causal"].value("causal", self.causal))
        canonical.update(dtype=dtype_name(self.dtype), q=tuple(self.q), kv=tuple(self.kv))
        for feature in self.in_use:
            canonical[feature.key] = feature.canonical(canonical[feature.key])
        del canonical["in_use"]  # a value such as "0" has turned out to mean off
        if not self._positional:
            canonical["align"] = "br"
        self._check_sizes()
        self._check_features()

    def _check_features(self) -> None:
        keys = {feature.key for feature in self.in_use}
        for feature in self.in_use:
            for other in feature.not_with:
                if other in keys:
                    raise InputError(f"{feature.key} cannot be combined with {other}")
            if feature.only_with and feature.only_with not in keys:
                raise InputError(f"{feature.key} needs {feature.only_with}")
            feature.check(self)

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
        causal = changes.get("causal")
        if isinstance(causal, str) and changes.get("align", causal) != causal:
            raise InputError(f"causal={causal} contradicts align={changes['align']}")
        return replace(self, **changes)

    @property
    def size(self) -> tuple[int, int, int, str]:
        """Orders cases from the easiest to read to the hardest."""
        return sum(self.q) + sum(self.kv) + 8 * self.id.count(","), self.heads, self.d, self.id

    @cached_property
    def in_use(self) -> tuple[Feature, ...]:
        return features.in_use(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "in_use"}

    @property
    def forward_only(self) -> bool:
        return any(feature.forward_only for feature in self.in_use)

    @property
    def random(self) -> bool:
        return any(feature.random for feature in self.in_use)

    @property
    def optional(self) -> bool:
        """Whether a kernel may refuse this case with a clean exception."""
        return (
            self.d not in (16, 32, 64, 128)
            or self.dv != self.d
            or self.softmax_scale <= 0
            or 0 in self.q
            or any(view in ODD_VIEWS for view in self.views[:3])
            or any(feature.optional(self) for feature in self.in_use)
        )

    @cached_property
    def features(self) -> frozenset[str]:
        """What a backend must support to run this case."""
        shape = {
            "ragged": self.ragged,
            "prefill": set(self.q) != {1},
            "batch": self.batch > 1,
            "gqa": self.heads != self.kv_heads,
            "dv": self.dv != self.d,
            # With Sq = Sk the two alignments agree, so kernels of either kind can run the case.
            self.align: self._positional and self.q != self.kv,
        }
        needed = {name for name, on in shape.items() if on}
        for needs in _NEEDS:
            needed.update(needs(self))
        for feature in self.in_use:
            if not feature.needs:
                needed.update(feature.words)
        return frozenset(needed)

    @property
    def reaches_far(self) -> bool:
        """Whether an offset into one of its tensors passes 2^31 elements, though it has few."""
        return "far" in (*self.views, self.table)

    @property
    def mask_elements(self) -> int:
        """Of the tensors that have an element for each query and key."""
        return sum(feature.elements(self) for feature in self.in_use)

    @property
    def _positional(self) -> bool:
        return any(feature.is_on(self) for feature in _POSITIONAL)

    def _check_sizes(self) -> None:
        if len(self.q) != len(self.kv) or not self.q:
            raise InputError(f"q has {len(self.q)} lengths and kv has {len(self.kv)}; give one of each per sequence")
        bounded("b", [self.batch], 1, MAX_BATCH)
        bounded("a length", {*self.q, *self.kv}, 0, 2**20)
        bounded("h", (self.heads, self.kv_heads), 1, 1024)
        bounded("a head dim", (self.d, self.dv), 1, 1024)
        if self.heads % self.kv_heads:
            raise InputError(f"{self.kv_heads} KV heads do not divide {self.heads} query heads")
        keys = sum(self.kv) + (self.batch + 2) * (self.page or 0)
        width = max(self.d, self.dv)
        for what, count, limit in (
            ("queries x heads x head dim", sum(self.q) * self.heads * width, 2**35),
            ("keys x KV heads x head dim", keys * self.kv_heads * width, 2**36),
            ("the size of the mask and bias", self.mask_elements, 2**35),
            ("heads x queries x keys", self.scores, 2**44),
        ):
            if count > limit:
                raise InputError(f"{what} is {count:,}, past the limit of {limit:,}")
