"""Checks `bounds` in a worker of its own, where a fault costs the case none of its other verdicts."""

import re

from attn_conformance.cases import Case
from attn_conformance.clauses.bounds import STEP, Edge, Overrun
from attn_conformance.measure.findings import Diagnosis, Finding, Lead
from attn_conformance.reports.records import UNGUARDED, Clause, Outcome
from attn_conformance.runner import messages
from attn_conformance.runner.supervisor import Worker, WorkerFailed

# 700 is the driver's number for an illegal address.
_MEMORY_FAULT = re.compile("illegal memory access|illegal address|CUDA error 700|SIGSEGV|SIGBUS", re.IGNORECASE)
_MOST_MAPPED = 2**32
_MOST_PUZZLES = 5


class _Failed(Exception):
    def __init__(self, message: str, guarded: bool, suspect: Overrun | None) -> None:
        super().__init__(message)
        self.guarded, self.suspect, self.faulted = guarded, suspect, bool(_MEMORY_FAULT.search(message))


class Guarding:
    """For one backend. A guard that has caught a read is not set again, so each fault costs workers only once."""

    clause = Clause.BOUNDS

    def __init__(self, name: str) -> None:
        self.name = name
        self._spared: dict[Edge, None] = {}
        self._tight = True
        self._puzzles = self._autopsies = 0
        self._given_up = ""

    def check(self, worker: Worker, case: Case, backward: bool) -> Finding:
        if self._given_up:
            return Finding(Outcome.UNSUPPORTED, self._given_up)
        spared, tight = tuple(self._spared), self._tight
        request = messages.Bounds(self.name, case, backward, spared, tight)
        try:
            return self._finding(self._ask(worker, request), spared)
        except _Failed as failure:
            if failure.guarded:
                return self._locate(worker, messages.Bounds(self.name, case, backward, spared, tight, locate=True))
            if not tight:
                return self._without_guards(failure)
        try:
            self._ask(worker, messages.Bounds(self.name, case, backward, spared, tight=False, canaries_only=True))
        except _Failed as failure:
            return self._without_guards(failure)
        self._tight = False  # it counts on the alignment that torch gives a whole tensor
        return self.check(worker, case, backward)

    def explain(self, worker: Worker, case: Case, crash: str) -> Finding | None:
        """The overrun behind a crash of the case's own call, if it was one and the call survives with wide margins."""
        if self._given_up or self._autopsies >= _MOST_PUZZLES or not _MEMORY_FAULT.search(crash):
            return None
        self._autopsies += 1
        request = messages.Bounds(self.name, case, True, tuple(self._spared), tight=False, locate=True)
        try:
            write = self._ask(worker, request)
        except _Failed as failure:
            return failure.suspect.finding() if failure.suspect and failure.faulted else None
        return write and write.finding()

    def _finding(self, write: Overrun | None, spared: tuple[Edge, ...]) -> Finding:
        if write:
            return write.finding()
        if spared:
            edges = ", ".join(f"{side} {tensor}" for tensor, side in spared)
            return Finding(Outcome.UNSUPPORTED, f"{UNGUARDED} {edges}, where an earlier case reads; no other overrun")
        return Finding(Outcome.PASS)

    def _locate(self, worker: Worker, request: messages.Bounds) -> Finding:
        try:
            self._ask(worker, request)
        except _Failed as failure:
            if (read := failure.suspect) and failure.faulted:
                self._spared[read.tensor, read.side] = None
                return read.finding()
            return self._puzzled(f"the call fails beside guard pages, but not by touching one: {failure}")
        return self._puzzled("the call failed once beside guard pages, and not again")

    def _without_guards(self, failure: _Failed) -> Finding:
        """The call failed though each tensor had a wide margin, and it had not failed in the case's own worker."""
        if not failure.faulted:
            return self._puzzled(f"the call cannot be made with guard pages: {failure}")
        self._given_up = f"{UNGUARDED}, because an earlier case reaches far outside all its tensors"
        message = f"the call faults once its tensors have megabytes of room between them, and nothing beyond: {failure}"
        diagnosis = Diagnosis("overrun", "the kernel reaches far outside its tensors; --sanitize memcheck says where")
        return Finding(Outcome.FAIL, message, diagnosis=diagnosis, lead=Lead(STEP.name))

    def _puzzled(self, message: str) -> Finding:
        """Nothing is proved, and workers were spent on it."""
        self._puzzles += 1
        if self._puzzles >= _MOST_PUZZLES:
            self._given_up = f"given up after {_MOST_PUZZLES} cases; on the last, {message}"
        return Finding(Outcome.UNSUPPORTED, message)

    def _ask(self, worker: Worker, request: messages.Bounds) -> Overrun | None:
        notes: list[messages.Note] = []
        try:
            answer = worker.ask(request, notes.append)
        except WorkerFailed as failure:
            worker.stop(wait=False)
            suspects = [note.overrun for note in notes if isinstance(note, messages.Guarding)]
            raise _Failed(str(failure), bool(suspects), suspects[-1] if suspects else None) from None
        if answer.mapped_bytes > _MOST_MAPPED:
            worker.stop()
        return answer.write
