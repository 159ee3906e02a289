"""`bounds`: the kernel touches nothing before or past its inputs, its results and the scratch that it gets from torch.

Its calls need an allocator of their own and can end the process, so `runner/guarding.py` has another worker make them.
"""

from collections.abc import Callable, Collection
from copy import copy
from typing import NamedTuple

from attn_conformance.backends.call import Call
from attn_conformance.backends.guard_pages import TORCH_ROUNDING, Guard, Guards, Key, Side
from attn_conformance.backends.memory import finish_on_device
from attn_conformance.cases import Case
from attn_conformance.cases.problem import Problem
from attn_conformance.clauses.rule import Replay, Rule, Step, Turn
from attn_conformance.measure.compare import Measure
from attn_conformance.measure.findings import Diagnosis, Finding, Lead
from attn_conformance.reports.diagnoses import overrun_id
from attn_conformance.reports.records import Outcome

# compute-sanitizer's tools. Without padding, an overrun into the next allocation would pass.
SANITIZERS = {
    "memcheck": ("--tool=memcheck", "--padding=4096"),
    "racecheck": ("--tool=racecheck",),
    "initcheck": ("--tool=initcheck",),
}
_PASSES = ("forward", "backward")
_SIDES: tuple[Side, ...] = ("past", "before")
# A tensor and a side of it. All scratch counts as one tensor, since nothing tells its pieces apart between cases.
Edge = tuple[str, Side]


class Overrun(NamedTuple):
    tensor: str
    side: Side
    size: int  # of the tensor's storage
    during: str  # the pass
    written: int = 0  # how many bytes away a write was seen; 0 for a read
    hidden: bool | None = None  # by torch's rounding of allocations; None on the CPU, where it does not round

    def finding(self) -> Finding:
        where = "past the end of" if self.side == "past" else "before the start of"
        what = "its scratch" if self.tensor == "scratch" else self.tensor
        access = "writes" if self.written else "reads"
        reach = f"up to {self.written:,} bytes " if self.written else ""
        worry = {
            True: "torch's rounding of allocations hides it here, unless the tensor is part of a larger one",
            False: "torch's rounding of allocations does not hide it, so it can reach another tensor or fault",
            None: "no rounding of allocations hides that on the CPU",
        }[self.hidden]
        message = f"the {self.during} pass {access} {reach}{where} {what}, which has {self.size:,} bytes; {worry}"
        diagnosis = Diagnosis(overrun_id(access, self.side, self.tensor), f"the kernel {access} {where} {what}")
        return Finding(Outcome.FAIL, message, diagnosis=diagnosis, lead=Lead(STEP.name))


class Trials:
    """The calls on one case. `announce` hears of each with guards, and of what it means if it does not return."""

    def __init__(self, guards: Guards, call: Call, backward: bool, announce: Callable[[Overrun | None], None]) -> None:
        self.guards = guards
        self.call = call
        self.announce = announce
        self.dout = call.dout() if backward else None
        self.on_gpu = call.tensors[0].is_cuda
        self.names: dict[Key, str] = {}

    def write(self) -> Overrun | None:
        """Calls with canaries alone, which is safe. That also tells which blocks are results."""
        with self.guards.trial(None) as writes:
            results = self._run()
        last_at = {address: key for key, address in self.guards.placed.items()}
        named = {last_at.get(address): name for name, address in results.items()}
        self.names = {
            key: named.get(key, "scratch") if key.owner in _PASSES else key.owner for key in self.guards.placed
        }
        for key, side, reach in writes:
            hidden = side == "past" and reach <= -key.size % TORCH_ROUNDING
            during = key.owner if key.owner in _PASSES else "forward" if self.dout is None else "forward or backward"
            return Overrun(self.names[key], side, key.size, during, reach, hidden if self.on_gpu else None)
        return None

    def guard_all(self, spared: Collection[Edge]) -> None:
        self.announce(None)
        for side in _SIDES:

            def plan(key: Key, side: Side = side) -> Guard | None:
                return None if (self.names.get(key, "scratch"), side) in spared else Guard(side)

            with self.guards.trial(plan):
                self._run()

    def guard_each(self, spared: Collection[Edge], only: Edge | None) -> None:
        """Guards one edge at a time, so that the call that ends the process names it."""
        guards = [Guard("past", rounded=True)] * self.on_gpu + [Guard("past"), Guard("before")]
        for key, name in self.names.items():
            for guard in (
                guard for guard in guards if (name, guard.side) not in spared and only in (None, (name, guard.side))
            ):
                hidden = (guard == Guard("past")) if self.on_gpu else None
                suspect = Overrun(name, guard.side, key.size, "", hidden=hidden)
                with self.guards.trial({key: guard}.get):
                    self._run(suspect)

    def _run(self, suspect: Overrun | None = None) -> dict[str, int]:
        """Returns the address of each result."""
        call = copy(self.call)
        call.move(self.guards.copy)
        dout = None if self.dout is None else self.guards.copy("dout", self.dout)
        if suspect:
            self.announce(suspect._replace(during="forward"))
        with self.guards.owned_by("forward"):
            results = dict(zip(("out", "lse"), call.attend(), strict=True))
        self._finish()
        if dout is not None:
            if suspect:
                self.announce(suspect._replace(during="backward"))
            with self.guards.owned_by("backward"):
                results |= zip(("dq", "dk", "dv"), call.differentiate(call.out, dout), strict=True)
            self._finish()
        return {name: x.untyped_storage().data_ptr() for name, x in results.items() if x is not None}

    def _finish(self) -> None:
        if self.on_gpu:
            finish_on_device()


def _replay(case: Case, problem: Problem, which: tuple[int, ...]) -> Replay:
    return Replay(sanitizer=list(SANITIZERS.values())[which[0] if which else 0], loss="out")


# The case's own worker never takes this step. It says how a script shows the fault.
STEP = Step("guarded", lambda caller: {}, Turn.SPOT_CHECK, when=lambda caller: False, replay=_replay)

RULE = Rule(
    applies=lambda expected: True, measure=lambda comparison: Measure(), steps=(STEP,), observed=lambda answer: False
)
