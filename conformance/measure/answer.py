"""`Answer`: what a kernel gave on one problem."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from attn_conformance.cases.problem import Results
from attn_conformance.measure.sightings import Sighting
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Outcome, Reason

# A tensor as its bytes, dtype and shape.
Bytes = dict[str, tuple[Any, torch.dtype, torch.Size]]


class Stop(NamedTuple):
    """Why a step did not return."""

    outcome: Outcome
    message: str
    reason: Reason | None = None


@dataclass
class Answer:
    """Judging one problem can take several calls, or groups of calls. Each is a step, and has a name."""

    main: Results = field(default_factory=dict)  # of the problem's own call, forward and backward
    further: dict[str, Results] = field(default_factory=dict)  # of each other step
    stops: dict[str, Stop] = field(default_factory=dict)
    precision: str = "fp32"
    lse_base: str = "e"
    claims: tuple[Clause, ...] = ()
    sighting: Sighting | None = None  # what a watcher saw of its own calls
    # The gradients that a user left out. The oracle's own stand in for them, and prove nothing.
    placeholders: tuple[str, ...] = ()

    @property
    def losses(self) -> int:
        """How many losses were differentiated."""
        return len(self.main.keys() & {"dq", "dq_lse"})

    @property
    def fatal(self) -> dict[str, Stop]:
        """The stops that ended the process."""
        return {step: stop for step, stop in self.stops.items() if stop.outcome in (Outcome.CRASH, Outcome.TIMEOUT)}

    @property
    def died(self) -> bool:
        """Whether the process ended, so that later steps never ran."""
        return bool(self.fatal)

    def __getstate__(self) -> dict[str, Any]:
        further = {step: to_bytes(results) for step, results in self.further.items()}
        return vars(self) | {"main": to_bytes(self.main), "further": further}

    def __setstate__(self, state: dict[str, Any]) -> None:
        further = {step: from_bytes(packed) for step, packed in state["further"].items()}
        vars(self).update(state, main=from_bytes(state["main"]), further=further)


def to_bytes(results: Results) -> Bytes:
    """Plain bytes pickle far faster than tensors do."""
    packed = {}
    for name, x in results.items():
        dense = torch.empty(x.shape, dtype=x.dtype).copy_(x)
        packed[name] = (dense.view(-1).view(torch.uint8).numpy(), x.dtype, x.shape)
    return packed


def from_bytes(packed: Bytes) -> Results:
    results = {}
    for name, (data, dtype, shape) in packed.items():
        if data.size:
            results[name] = torch.from_numpy(data).view(dtype).view(shape)
        else:  # torch cannot view an empty buffer as another dtype
            results[name] = torch.empty(shape, dtype=dtype)
    return results
