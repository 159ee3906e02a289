"""`Capabilities`: which cases an entry point can express."""

from dataclasses import dataclass

from attn_conformance.cases import features
from attn_conformance.cases.case import DTYPES, Case
from attn_conformance.cases.user_input import unknown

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
    features: frozenset[str] = BASIC
    dtypes: tuple[str, ...] = DTYPES
    head_dims: tuple[int, ...] | None = None
    page_sizes: tuple[int, ...] | None = None
    conflicts: tuple[tuple[str, str], ...] = ()  # pairs of features that cannot be used together
    latent: bool = False  # takes V from K, so it can run only cases that do the same

    def __post_init__(self) -> None:
        for feature in self.features.union(*self.conflicts) - FEATURES.keys():
            raise unknown("feature", feature, FEATURES)

    def why_not(self, case: Case) -> str | None:
        """The reason that `case` cannot be expressed, or None if it can."""
        if case.dtype not in self.dtypes:
            return f"takes no {case.dtype}"
        if self.latent and not case.latent:
            return "takes no V apart from K"
        if missing := case.features - self.features:
            return f"takes no {next(words for name, words in FEATURES.items() if name in missing)}"
        if self.head_dims is not None and not {case.d, case.dv} <= set(self.head_dims):
            return f"takes no head dim {case.dv if case.d in self.head_dims else case.d}"
        if case.page is not None and self.page_sizes is not None and case.page not in self.page_sizes:
            return f"takes no page size {case.page}"
        for first, second in self.conflicts:
            if {first, second} <= case.features:
                return f"takes no {FEATURES[first]} together with {FEATURES[second]}"
        return None
