"""`bounds`: the kernel touches nothing before or past its inputs, its results and the scratch that it gets from torch.

Its calls need an allocator of their own and can end the process, so a watcher makes them. See `runner/guarding.py`.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from copy import copy

from torch import Tensor

from attn_conformance.backends.call import Call
from attn_conformance.backends.guard_pages import TORCH_ROUNDING, Guard, Guards, Key, Side, Write
from attn_conformance.backends.host_canaries import HostCanaries
from attn_conformance.backends.memory import finish_on_device
from attn_conformance.clauses import sanitizers
from attn_conformance.clauses.rule import Rule
from attn_conformance.measure.findings import Diagnosis, Finding, Lead
from attn_conformance.measure.misses import Measure
from attn_conformance.measure.sightings import AtGuards, Edge, Overrun
from attn_conformance.reports.diagnoses import overrun_id
from attn_conformance.reports.records import Outcome, Reason

_PASSES = ("forward", "backward")
_SIDES: tuple[Side, ...] = ("past", "before")
_LEAD = Lead(sanitizers.WATCHED_STEP.name)
_FAR_OUTSIDE = Diagnosis("overrun", "the kernel reaches far outside its tensors; --sanitize memcheck says where")
# By `Overrun.hidden`.
_WORRIES = {
    True: "torch's rounding of allocations hides it here, unless the tensor is part of a larger one",
    False: "torch's rounding of allocations does not hide it, so it can reach another tensor or fault",
    None: "no rounding of allocations hides that on the CPU",
}


def _at_guards(seen: AtGuards) -> Finding:
    if seen.overrun:
        return _of_overrun(seen.overrun)
    if seen.far_fault:
        when = "once its tensors have megabytes of room between them, and nothing beyond"
        return Finding(Outcome.FAIL, f"the call faults {when}: {seen.far_fault}", diagnosis=_FAR_OUTSIDE, lead=_LEAD)
    if seen.inconclusive:
        return Finding(Outcome.UNSUPPORTED, seen.inconclusive, reason=seen.reason)
    if seen.spared:
        edges = ", ".join(f"{side} {tensor}" for tensor, side in seen.spared)
        message = f"{Reason.UNGUARDED.phrase} {edges}, where an earlier case reads; no other overrun"
        return Finding(Outcome.UNSUPPORTED, message, reason=Reason.UNGUARDED)
    if seen.unwatched:
        results = " and ".join(seen.unwatched)
        message = f"{Reason.UNGUARDED.phrase} around {results}, whose allocation could not be seen; no other overrun"
        return Finding(Outcome.UNSUPPORTED, message, reason=Reason.UNGUARDED)
    return Finding(Outcome.PASS, reason=seen.reason)


def _of_overrun(overrun: Overrun) -> Finding:
    access = "writes" if overrun.written else "reads"
    reach = f"up to {overrun.written:,} bytes " if overrun.written else ""
    where = "past the end of" if overrun.side == "past" else "before the start of"
    what = "its scratch" if overrun.tensor == "scratch" else overrun.tensor
    happened = f"the {overrun.during} pass {access} {reach}{where} {what}, which has {overrun.size:,} bytes"
    diagnosis = Diagnosis(overrun_id(access, overrun.side, overrun.tensor), f"the kernel {access} {where} {what}")
    return Finding(Outcome.FAIL, f"{happened}; {_WORRIES[overrun.hidden]}", diagnosis=diagnosis, lead=_LEAD)


class Trials:
    """The calls on one case. `announce` hears of each with guards, and of what it means if it does not return."""

    def __init__(
        self, guards: Guards, call: Call, *, backward: bool, announce: Callable[[Overrun | None], None]
    ) -> None:
        self.guards = guards
        self.call = call
        self.announce = announce
        self.dout = call.dout() if backward else None
        self.on_gpu = call.tensors[0].is_cuda
        self.names: dict[Key, str] = {}
        self.unwatched: tuple[str, ...] = ()

    def run(self, *, spared: Collection[Edge], locate: bool, only: Edge | None, controls: int) -> AtGuards:
        """The keywords are those of `messages.Bounds`. It returns only if the kernel touched no guard."""
        for _ in range(1 + controls):
            if write := self._with_canaries():
                return AtGuards(overrun=write)
        if locate:
            self._guard_each(spared, only)
        else:
            self._guard_all(spared)
        reason = Reason.WHOLE_WORDS if self.guards.whole_words else None
        own = {*self.names.values(), "scratch"}  # a call with no bias loses nothing by a bias that is not guarded
        unguarded = tuple(edge for edge in spared if edge[0] in own)
        return AtGuards(spared=unguarded, unwatched=self.unwatched, reason=reason)

    def _with_canaries(self) -> Overrun | None:
        """Calls with canaries alone, which is safe. That also tells which allocations are results."""
        if not self.on_gpu:
            with suppress(Exception):  # not every kernel can run under a dispatch mode
                return self._canary_call(HostCanaries())
        return self._canary_call(None)

    def _canary_call(self, on_host: HostCanaries | None) -> Overrun | None:
        with self.guards.trial(None) as writes:
            results = self._call(on_host=on_host)
        addresses = {name: x.untyped_storage().data_ptr() for name, x in results.items()}
        # An address can be given out again once it is freed, and a result is the last to have got it.
        last_at = {address: key for key, address in self.guards.placed.items()}
        result_in = {last_at.get(address): name for name, address in addresses.items()}
        self.names = {}
        for key in self.guards.placed:
            self.names[key] = result_in.get(key, "scratch") if key.owner in _PASSES else key.owner
        if writes:
            return self._overrun(writes[0])
        if self.on_gpu:
            return None
        unplaced = [name for name, x in results.items() if x.numel() and addresses[name] not in last_at]
        self.unwatched = tuple(name for name in unplaced if not (on_host and on_host.watches(results[name])))
        return _overrun_on_host(on_host, addresses) if on_host else None

    def _overrun(self, write: Write) -> Overrun:
        key = write.key
        # An input's canaries are looked at once both passes are done.
        passes = "forward" if self.dout is None else "forward or backward"
        during = key.owner if key.owner in _PASSES else passes
        hidden = None
        if self.on_gpu:
            hidden = write.side == "past" and write.reach <= -key.size % TORCH_ROUNDING
        return Overrun(self.names[key], write.side, key.size, during, written=write.reach, hidden=hidden)

    def _guard_all(self, spared: Collection[Edge]) -> None:
        """An allocation can touch only one end of its mapping, so each side takes a call."""
        self.announce(None)
        for side in _SIDES:

            def plan(key: Key, side: Side = side) -> Guard | None:
                edge = (self.names.get(key, "scratch"), side)
                return None if edge in spared else Guard(side)

            with self.guards.trial(plan):
                self._call()

    def _guard_each(self, spared: Collection[Edge], only: Edge | None) -> None:
        """Guards one edge at a time, so that the call that ends the process names it."""
        guards = [Guard("past"), Guard("before")]
        if self.on_gpu:  # first, whether a read gets past the room that torch would leave
            guards.insert(0, Guard("past", rounded=True))
        for key, name in self.names.items():
            for guard in guards:
                edge = (name, guard.side)
                if edge in spared or only not in (None, edge):
                    continue
                hidden = (guard == Guard("past")) if self.on_gpu else None
                with self.guards.trial({key: guard}.get):
                    self._call(Overrun(name, guard.side, key.size, "", hidden=hidden))

    def _call(self, suspect: Overrun | None = None, *, on_host: HostCanaries | None = None) -> dict[str, Tensor]:
        call = copy(self.call)
        call.move(self.guards.copy)
        dout = None if self.dout is None else self.guards.copy("dout", self.dout)
        with self._pass("forward", suspect, on_host):
            results = dict(zip(("out", "lse"), call.attend(), strict=True))
        if dout is not None:
            with self._pass("backward", suspect, on_host):
                results |= zip(("dq", "dk", "dv"), call.differentiate(call.out, dout), strict=True)
        return {name: x for name, x in results.items() if x is not None}

    @contextmanager
    def _pass(self, name: str, suspect: Overrun | None, on_host: HostCanaries | None) -> Iterator[None]:
        if suspect:
            self.announce(suspect._replace(during=name))
        if on_host:
            on_host.owner = name
        with self.guards.owned_by(name), on_host or nullcontext():
            yield
        if self.on_gpu:
            finish_on_device()


def _overrun_on_host(on_host: HostCanaries, results: dict[str, int]) -> Overrun | None:
    """`results` has the address of each."""
    writes = on_host.writes()
    if not writes:
        return None
    write = writes[0]
    name = next((name for name, address in results.items() if address == write.address), "scratch")
    return Overrun(name, write.side, write.size, write.owner, written=write.reach)


RULE = Rule(
    applies=lambda expected: True,
    measure=lambda comparison: Measure(),
    steps=(sanitizers.WATCHED_STEP,),
    observed=lambda answer: False,  # nothing that the case's own worker gives bears on it
    of_numbers=False,
    watchers={AtGuards.tool: _at_guards, "memcheck": sanitizers.finding},
)
