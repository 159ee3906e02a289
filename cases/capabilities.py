"""`Capabilities`: a kernel's domain, which is the set of cases that its entry point can express."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from attn_conformance.cases import features, kv_formats
from attn_conformance.cases.case import DTYPES, Case
from attn_conformance.cases.user_input import InputError, unknown

# Each name in `Case.features`, with the words that complete "takes no ...".
FEATURES = {
    "ragged": "ragged batches",
    "prefill": "sequences of other than one query",
    "batch": "batches",
    **{name: words for feature in features.ALL for name, words in feature.words.items()},
    "gqa": "grouped KV heads",
    "dv": "V with a head dim of its own",
}
# What any dense attention function is assumed to take.
BASIC = frozenset({"prefill", "batch", "noncausal", "gqa", "dv", "views"})


@dataclass(frozen=True)
class Capabilities:
    """A size that is None may be anything."""

    features: frozenset[str] = BASIC
    dtypes: tuple[str, ...] = DTYPES
    head_dims: tuple[int, ...] | None = None
    page_sizes: tuple[int, ...] | None = None
    conflicts: tuple[tuple[str, str], ...] = ()  # pairs of features that cannot be used together
    latent: bool = False  # takes V from K, so it can run only cases that do the same
    heads: tuple[tuple[int, int], ...] | None = None  # pairs of query heads and KV heads
    length_multiple: int = 1  # above 1, every length is a positive multiple of it
    max_length: int | None = None
    self_attention: bool = False  # each sequence has as many queries as keys
    # The keys of an id that every case must have, each with the one value that it takes, or None for any.
    always: tuple[tuple[str, Any], ...] = ()
    extensions: tuple[str, ...] = ()  # their names
    kv_formats: tuple[str | None, ...] = (None,)  # None stands for K and V in the dtype of Q

    def __post_init__(self) -> None:
        for feature in self.features.union(*self.conflicts) - FEATURES.keys():
            raise unknown("feature", feature, FEATURES)

    def without(self, *names: str) -> "Capabilities":
        return replace(self, features=self.features.difference(names))

    def why_not(self, case: Case) -> str | None:
        """The reason that `case` cannot be expressed, or None if it can."""
        if case.dtype not in self.dtypes:
            return f"takes no {case.dtype}"
        if self.latent and not case.latent:
            return "takes no V apart from K"
        if not case.features <= self.features:
            return lacking(case.features - self.features)
        if case.extension and case.extension not in self.extensions:
            return f"has no extension {case.extension}, only {_some(self.extensions) or 'none'}"
        if case.kv_format not in self.kv_formats:
            return self.only_formats
        if not self.latent and case.latent and kv_formats.gives_k_for_v(case.kv_format):
            return "reads no V from the stored rows of K"
        return self._why_not_sizes(case) or self._why_not_lengths(case) or self._why_not_together(case)

    def _why_not_sizes(self, case: Case) -> str | None:
        if self.head_dims is not None:
            for width in (case.d, case.dv):
                if width not in self.head_dims:
                    return f"takes no head dim {width}"
        if case.page is not None and self.page_sizes is not None and case.page not in self.page_sizes:
            return f"takes no page size {case.page}"
        if self.heads is not None and (case.heads, case.kv_heads) not in self.heads:
            return self.only_heads
        return None

    def _why_not_lengths(self, case: Case) -> str | None:
        if self.self_attention and case.q != case.kv:
            return ONLY_SQUARE
        if self.length_multiple > 1:
            # A kernel that only decodes has its one query, whatever its tiles of keys.
            lengths = (*case.q, *case.kv) if "prefill" in self.features else case.kv
            if any(length == 0 or length % self.length_multiple for length in lengths):
                return self.only_multiples
        if self.max_length is not None and max(*case.q, *case.kv) > self.max_length:
            return self.only_up_to
        return None

    def _why_not_together(self, case: Case) -> str | None:
        for first, second in self.conflicts:
            if first in case.features and second in case.features:
                return f"takes no {FEATURES[first]} together with {FEATURES[second]}"
        for key, value in self.always:
            if key == "dv":
                has_it = case.dv != case.d
            else:
                has_it = features.BY_KEY[key].is_on(case) and value in (None, getattr(case, key))
            if not has_it:
                return only_with(key)
        return None

    @property
    def only_heads(self) -> str:
        pairs = [f"{heads}/{kv_heads}" for heads, kv_heads in self.heads or ()]
        return f"takes only heads of {_some(pairs)}"

    @property
    def only_head_dims(self) -> str:
        return f"takes only head dims of {_some(map(str, self.head_dims or ()))}"

    @property
    def only_formats(self) -> str:
        return f"takes K and V only in {_some(name or 'the dtype of Q' for name in self.kv_formats)}"

    @property
    def only_multiples(self) -> str:
        return f"takes only lengths that are positive multiples of {self.length_multiple}"

    @property
    def only_up_to(self) -> str:
        return f"takes no length over {self.max_length:,}"

    def check(self) -> None:
        """Raises an InputError that names the options, if they leave no case or contradict one another."""
        for option in ("dtypes", "head_dims", "page_sizes", "heads"):
            values = getattr(self, option)
            if values is not None and len(values) == 0:
                raise InputError(f"{option} is empty, so it takes no case")
        if self.features.isdisjoint(("causal", "noncausal")):
            raise InputError('its features have neither "causal" nor "noncausal", so it takes no case')
        self._check_heads()
        self._check_lengths()
        if self.head_dims and max(self.head_dims) > 1024:
            raise InputError(f"head_dims has {max(self.head_dims):,}, and the limit of a case is 1,024")

    def _check_heads(self) -> None:
        for pair in self.heads or ():
            if not isinstance(pair, tuple) or len(pair) != 2 or not all(map(_is_count, pair)):
                raise InputError(
                    f"heads takes pairs of query heads and KV heads, such as ((32, 8),); {pair!r} is no pair"
                )
            heads, kv_heads = pair
            if heads % kv_heads:
                raise InputError(f"heads has {pair}, but {kv_heads} KV heads do not divide {heads} query heads")
            if heads > 1024:
                raise InputError(f"heads has {pair}, and the limit of a case is 1,024")
            if heads != kv_heads and "gqa" not in self.features:
                raise InputError(f"heads has the grouped pair {pair}, which gqa=False rules out")

    def _check_lengths(self) -> None:
        if not _is_count(self.length_multiple) or self.length_multiple > 2**20:
            raise InputError(f"length_multiple takes a whole number from 1 to 2^20, not {self.length_multiple!r}")
        if self.max_length is not None:
            if not _is_count(self.max_length):
                raise InputError(f"max_length takes a positive whole number, or None, not {self.max_length!r}")
            if self.max_length < self.length_multiple:
                raise InputError(
                    f"max_length={self.max_length} is less than length_multiple={self.length_multiple},"
                    " so it takes no case"
                )
        if "prefill" in self.features:
            return
        decodes = 'one query for each sequence, which is all that layout="paged" gets without cu_seqlens_q'
        if self.length_multiple > 1:
            raise InputError(f"length_multiple={self.length_multiple} rules out {decodes}")
        if self.self_attention:
            raise InputError(f"self_attention=True leaves only one key for {decodes}")


ONLY_SQUARE = "takes only as many queries as keys"


@lru_cache
def lacking(missing: frozenset[str]) -> str:
    """The reason that names the first of these features."""
    return f"takes no {next(words for name, words in FEATURES.items() if name in missing)}"


def only_with(key: str) -> str:
    return f"runs only with {FEATURES.get(key, key)}"


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def _some(values: Iterable[str]) -> str:
    listed = list(values)
    return ", ".join(listed if len(listed) <= 6 else [*listed[:5], "and others"])
