"""Has a watcher call the kernel beside guard pages, where a fault costs the case none of its other verdicts."""

from contextlib import suppress

from msgspec.structs import replace

from attn_conformance.cases import Case
from attn_conformance.measure.answer import Stop
from attn_conformance.measure.sightings import AtGuards, Edge, Overrun
from attn_conformance.reports.records import Reason
from attn_conformance.runner import messages
from attn_conformance.runner.supervisor import Worker, WorkerFailed

_MOST_MAPPED = 2**32
_MOST_PUZZLES = 5
_MOST_AUTOPSIES = 5
_MOST_SHORTAGES_IN_A_ROW = 20


class _TrialFailed(Exception):
    """A request to the watcher did not return."""

    def __init__(self, stop: Stop, *, guarded: int, suspect: Overrun | None) -> None:
        super().__init__(stop.message)
        self.stop = stop
        self.guarded = guarded  # how many passes began with guards
        self.suspect = suspect  # what the last of them has done, if it had a single guard

    @property
    def faulted(self) -> bool:
        return self.stop.reason is Reason.MEMORY_FAULT

    @property
    def read(self) -> Overrun | None:
        """The overrun that ended the process, if it was at a single guard."""
        return self.suspect if self.faulted else None


class Guarding:
    """For one backend. A guard that has caught a read is not set again, so each fault costs workers only once."""

    def __init__(self, name: str, *, whole_words: bool = False) -> None:
        self.name = name
        self._whole_words = whole_words
        self._spared: dict[Edge, None] = {}  # a set that keeps its order
        self._tight = True
        self._puzzles = 0
        self._autopsies = 0
        self._shortages = 0
        self._given_up: AtGuards | None = None  # what each later case gets

    def check(self, worker: Worker, case: Case, *, backward: bool) -> AtGuards:
        if self._given_up:
            return self._given_up
        request = self._request(case, backward=backward, tight=self._tight)
        with suppress(_TrialFailed):
            return self._ask(worker, request)
        # Each try from here on is in a new process, where no earlier case can be to blame.
        # A kernel may count on the alignment that torch gives a whole tensor, so the last try has that.
        for tight in (True, False) if request.tight else (False,):
            try:
                seen = self._locate(worker, replace(request, tight=tight))
            except _TrialFailed as failure:
                if failure.stop.reason is Reason.OUT_OF_MEMORY:
                    return self._short_of_memory(failure)
                if failure.guarded:
                    return self._puzzled(f"the call fails beside guard pages, but not by touching one: {failure}")
                last = failure
            else:
                self._tight = self._tight and tight
                return seen
        return self._without_guards(last)

    def explain(self, worker: Worker, case: Case, crash: Stop) -> AtGuards | None:
        """The overrun behind a crash of the case's own call, if it was one and the call survives with wide margins."""
        may_be_an_overrun = crash.reason in (Reason.MEMORY_FAULT, Reason.DAMAGED_HEAP)
        if self._given_up or self._autopsies >= _MOST_AUTOPSIES or not may_be_an_overrun:
            return None
        self._autopsies += 1
        with suppress(_TrialFailed):
            seen = self._locate(worker, self._request(case, backward=True, tight=False))
            if seen.overrun:
                return seen
        return None

    def _request(self, case: Case, *, backward: bool, tight: bool) -> messages.Bounds:
        spared = tuple(self._spared)
        return messages.Bounds(self.name, case, backward, spared, tight=tight, whole_words=self._whole_words)

    def _locate(self, worker: Worker, request: messages.Bounds) -> AtGuards:
        """Guards one edge at a time.

        A kernel can also die of its own state. So before an edge is blamed, the kernel must survive as many calls with
        no guard, and then fault at that edge again.
        """
        request = replace(request, locate=True)
        try:
            return self._ask(worker, request)
        except _TrialFailed as failure:
            if failure.read is None:
                raise
            read = failure.read
            controls = failure.guarded
        edge = (read.tensor, read.side)
        try:
            return self._ask(worker, replace(request, only=edge, controls=controls))
        except _TrialFailed as failure:
            if failure.read is None:
                raise _TrialFailed(failure.stop, guarded=1, suspect=None) from None
        self._spared[edge] = None
        return AtGuards(overrun=read)

    def _without_guards(self, failure: _TrialFailed) -> AtGuards:
        """The call failed though each tensor had a wide margin, and it had not failed in the case's own worker."""
        if not failure.faulted:
            return self._puzzled(f"the call cannot be made with guard pages: {failure}")
        why = f"{Reason.UNGUARDED.phrase}, because an earlier case reaches far outside all its tensors"
        self._given_up = AtGuards(inconclusive=why, reason=Reason.UNGUARDED)
        return AtGuards(far_fault=str(failure))

    def _puzzled(self, message: str) -> AtGuards:
        """Nothing is proved, and workers were spent on it."""
        self._puzzles += 1
        if self._puzzles >= _MOST_PUZZLES:
            self._given_up = AtGuards(inconclusive=f"given up after {_MOST_PUZZLES} cases; on the last, {message}")
        return AtGuards(inconclusive=message)

    def _short_of_memory(self, failure: _TrialFailed) -> AtGuards:
        """Another process may hold the memory for a while, so later cases are still tried."""
        message = f"{Reason.OUT_OF_MEMORY.phrase} beside guard pages: {failure}"
        self._shortages += 1
        if self._shortages >= _MOST_SHORTAGES_IN_A_ROW:
            why = f"given up after {_MOST_SHORTAGES_IN_A_ROW} cases in a row; on the last, {message}"
            self._given_up = AtGuards(inconclusive=why, reason=Reason.OUT_OF_MEMORY)
        return AtGuards(inconclusive=message, reason=Reason.OUT_OF_MEMORY)

    def _ask(self, worker: Worker, request: messages.Bounds) -> AtGuards:
        notes: list[messages.Note] = []
        try:
            answer = worker.ask(request, notes.append)
        except WorkerFailed as failure:
            worker.stop(wait=False)
            suspects = [note.overrun for note in notes if isinstance(note, messages.GuardsSet)]
            suspect = suspects[-1] if suspects else None
            raise _TrialFailed(failure.stop, guarded=len(suspects), suspect=suspect) from None
        self._shortages = 0
        if answer.mapped_bytes > _MOST_MAPPED:  # mappings are never given back, except by ending the process
            worker.stop()
        return answer.seen
