"""What a kernel did on one case. A case takes several calls, called steps."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from attn_conformance.cases import Case
from attn_conformance.judge.expected import Results
from attn_conformance.reports.records import Clause, Outcome

# Steps that repeat the call under a change that must not matter, each with its diagnosis and that as a sentence.
ISOLATION_STEPS = {
    "gaps": ("unowned-storage", "the result depends on storage that the call does not own"),
    "neighbours": ("other-request", "the result depends on the keys or values of another request"),
    "dirty": ("stale-state", "the result changes after a larger call"),
    "repeat": ("stale-state", "the result changes when the call is repeated"),
    "graph": ("stale-state", "the result changes when the call is replayed from a CUDA graph"),
}
# The clause that is to blame when a step does not return.
CLAUSE_OF_STEP = {
    "forward": Clause.COMPLETES,
    "backward": Clause.COMPLETES,
    "lse-backward": Clause.LSE_GRAD,
    "probes": Clause.MASK,
    "parts": Clause.MERGE,
    "refill-parts": Clause.MERGE,
    "states": Clause.COMPLETES,
    **dict.fromkeys(("changed", "refill", *ISOLATION_STEPS), Clause.ISOLATION),
}


class Stop(NamedTuple):
    outcome: Outcome
    message: str


@dataclass
class Observation:
    results: dict[str, Results] = field(default_factory=dict)
    stops: dict[str, Stop] = field(default_factory=dict)
    earlier: tuple[str, Case] | None = None  # the backend and case that the process ran before; None if it was fresh

    @property
    def main(self) -> Results:
        """All that the case's own call gave."""
        return {n: x for step in ("forward", "backward", "lse-backward") for n, x in self.results.get(step, {}).items()}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"results": {step: to_bytes(results) for step, results in self.results.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, results={step: from_bytes(packed) for step, packed in state["results"].items()})


class Traits(NamedTuple):
    """What the checks need to know of a backend."""

    name: str
    precision: str = "fp32"
    lse_base: str = "e"


def to_bytes(results: Results) -> dict[str, tuple[Any, ...]]:
    """As plain bytes on the host, which pickle far faster than tensors do."""
    flat = {name: torch.empty(x.shape, dtype=x.dtype).copy_(x).view(-1) for name, x in results.items()}
    return {name: (x.view(torch.uint8).numpy(), x.dtype, results[name].shape) for name, x in flat.items()}


def from_bytes(packed: dict[str, tuple[Any, ...]]) -> Results:
    return {
        name: torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)
        for name, (data, dtype, shape) in packed.items()
    }
