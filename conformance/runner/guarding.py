"""Checks `bounds` in a worker of its own, where a fault costs the case none of its other verdicts."""

import re
from contextlib import suppress

from msgspec.structs import replace

from attn_conformance.backends.memory import ran_out
from attn_conformance.cases import Case
from attn_conformance.clauses.bounds import STEP, Edge, Overrun
from attn_conformance.measure.findings import Diagnosis, Finding, Lead
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Outcome, Reason
from attn_conformance.runner import messages
from attn_conformance.runner.supervisor import Worker, WorkerFailed

# 700 is the driver's number for an illegal address.
_MEMORY_FAULT = re.compile("illegal memory access|illegal address|CUDA error 700|SIGSEGV|SIGBUS", re.IGNORECASE)
_MOST_MAPPED = 2**32
_MOST_PUZZLES = 5
_MOST_SHORTAGES_IN_A_ROW = 20


class _Failed(Exception):
    def __init__(self, message: str, guarded: int, suspect: Overrun | None) -> None:
        """`guarded` counts the passes that began with guards."""
        super().__init__(message)
        self.guarded = guarded
        self.suspect = suspect
        self.faulted = bool(_MEMORY_FAULT.search(message))


class Guarding:
    """For one backend. A guard that has caught a read is not set again, so each fault costs workers only once."""

    clause = Clause.BOUNDS

    def __init__(self, name: str) -> None:
        self.name = name
        self._spared: dict[Edge, None] = {}
        self._tight = True
        self._puzzles = self._autopsies = self._shortages = 0
        self._given_up = ""
        self._given_up_reason: Reason | None = None

    def check(self, worker: Worker, case: Case, backward: bool) -> Finding:
        if self._given_up:
            return Finding(Outcome.UNSUPPORTED, self._given_up, reason=self._given_up_reason)
        request = messages.Bounds(self.name, case, backward, tuple(self._spared), self._tight)
        with suppress(_Failed):
            return self._finding(self._ask(worker, request), request.spared)
        # Each try from here on is in a new process, where no earlier case can be to blame.
        for tight in dict.fromkeys((request.tight, False)):
            try:
                found = self._finding(self._locate(worker, replace(request, tight=tight)), request.spared)
            except _Failed as failure:
                if ran_out(str(failure)):
                    return self._short_of_memory(failure)
                last = failure
                if failure.guarded:
                    break
            else:
                self._tight &= tight  # it may count on the alignment that torch gives a whole tensor
                return found
        if last.guarded:
            return self._puzzled(f"the call fails beside guard pages, but not by touching one: {last}")
        return self._without_guards(last)

    def explain(self, worker: Worker, case: Case, crash: str) -> Finding | None:
        """The overrun behind a crash of the case's own call, if it was one and the call survives with wide margins."""
        if self._given_up or self._autopsies >= _MOST_PUZZLES or not _MEMORY_FAULT.search(crash):
            return None
        self._autopsies += 1
        with suppress(_Failed):
            if overrun := self._locate(worker, messages.Bounds(self.name, case, True, tuple(self._spared), False)):
                return overrun.finding()
        return None

    def _locate(self, worker: Worker, request: messages.Bounds) -> Overrun | None:
        """A kernel can also die of its own state, so it must survive as many calls with no guard, and fault again."""
        try:
            return self._ask(worker, replace(request, locate=True))
        except _Failed as failure:
            if not ((read := failure.suspect) and failure.faulted):
                raise
            again = replace(request, locate=True, only=(read.tensor, read.side), controls=failure.guarded)
        try:
            return self._ask(worker, again)
        except _Failed as failure:
            if not (failure.suspect and failure.faulted):
                raise _Failed(str(failure), guarded=1, suspect=None) from None
        self._spared[read.tensor, read.side] = None
        return read

    def _finding(self, overrun: Overrun | None, spared: tuple[Edge, ...]) -> Finding:
        if overrun:
            return overrun.finding()
        if spared:
            edges = ", ".join(f"{side} {tensor}" for tensor, side in spared)
            return Finding(
                Outcome.UNSUPPORTED,
                f"{Reason.UNGUARDED.phrase} {edges}, where an earlier case reads; no other overrun",
                reason=Reason.UNGUARDED,
            )
        return Finding(Outcome.PASS)

    def _without_guards(self, failure: _Failed) -> Finding:
        """The call failed though each tensor had a wide margin, and it had not failed in the case's own worker."""
        if not failure.faulted:
            return self._puzzled(f"the call cannot be made with guard pages: {failure}")
        self._given_up = f"{Reason.UNGUARDED.phrase}, because an earlier case reaches far outside all its tensors"
        self._given_up_reason = Reason.UNGUARDED
        message = f"the call faults once its tensors have megabytes of room between them, and nothing beyond: {failure}"
        diagnosis = Diagnosis("overrun", "the kernel reaches far outside its tensors; --sanitize memcheck says where")
        return Finding(Outcome.FAIL, message, diagnosis=diagnosis, lead=Lead(STEP.name))

    def _puzzled(self, message: str) -> Finding:
        """Nothing is proved, and workers were spent on it."""
        self._puzzles += 1
        if self._puzzles >= _MOST_PUZZLES:
            self._given_up = f"given up after {_MOST_PUZZLES} cases; on the last, {message}"
        return Finding(Outcome.UNSUPPORTED, message)

    def _short_of_memory(self, failure: _Failed) -> Finding:
        """Another process may hold the memory for a while, so later cases are still tried."""
        message = f"memory ran out beside guard pages: {failure}"
        self._shortages += 1
        if self._shortages >= _MOST_SHORTAGES_IN_A_ROW:
            self._given_up = f"given up after {_MOST_SHORTAGES_IN_A_ROW} cases in a row; on the last, {message}"
        return Finding(Outcome.UNSUPPORTED, message)

    def _ask(self, worker: Worker, request: messages.Bounds) -> Overrun | None:
        notes: list[messages.Note] = []
        try:
            answer = worker.ask(request, notes.append)
        except WorkerFailed as failure:
            worker.stop(wait=False)
            suspects = [note.overrun for note in notes if isinstance(note, messages.Guarding)]
            raise _Failed(str(failure), len(suspects), suspects[-1] if suspects else None) from None
        self._shortages = 0
        if answer.mapped_bytes > _MOST_MAPPED:
            worker.stop()
        return answer.write
