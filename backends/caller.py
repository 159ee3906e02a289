"""`Caller`: makes the calls of one backend on one case. The clauses say which calls those are."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import torch
from torch import Tensor

from attn_conformance.backends.base import Backend, Unsupported
from attn_conformance.backends.call import Call, device_of, layout_of
from attn_conformance.backends.limits import why_not
from attn_conformance.backends.memory import NAN_BYTE, free_memory_holds
from attn_conformance.cases import Case
from attn_conformance.cases.problem import Problem, Results

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LOOK_SECONDS = 0.5
_MOST_LOOKS = 1200  # a device that has not got through a delay in ten minutes is hung


def as_bits(x: Tensor) -> Tensor:
    return x.view(_BITS[x.element_size()])


def same_bits(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.equal(as_bits(a), as_bits(b))


def file_results(main: Results, further: dict[str, Results], *, step: str, results: Results, is_main: bool) -> None:
    """Adds a step's results to those so far. One that is given a second time never takes the place of the first."""
    if not is_main:
        further.setdefault(step, {}).update(results)
        return
    for name, x in results.items():
        if name in main:
            further.setdefault(step, {})[name] = x
        else:
            main[name] = x


class Caller:
    def __init__(self, backend: Backend, case: Case, problem: Problem) -> None:
        self.backend = backend
        self.case = case
        self.problem = problem
        self.device = device_of(backend)
        self.merges = layout_of(backend).merges
        self.first: Call  # the case's own call, until `release`
        self.decoded: Results = {}  # K and V, where they are in a format that only the backend has
        self.lse_differentiable = False
        self.main: Results = {}  # all that it has given
        self.further: dict[str, Results] = {}  # what each other step has given
        self.announce_wait: Callable[[str | None], object] = lambda why: None
        self.announce_delay: Callable[[], object] = lambda: None

    def note(self, step: str, results: Results, main: bool) -> None:
        file_results(self.main, self.further, step=step, results=results, is_main=main)

    def release(self) -> None:
        vars(self).pop("first", None)

    @contextmanager
    def declining_if_hung(self, why: str) -> Iterator[None]:
        """Around a call that a right kernel may never return from. Its step is then `unsupported`."""
        self.announce_wait(why)
        try:
            yield
        finally:
            self.announce_wait(None)

    @contextmanager
    def untimed_until(self, delay_is_over: Callable[[], bool]) -> Iterator[None]:
        """Around a call that waits behind a delay of our own making, which must not earn the kernel a `timeout`."""
        returned = threading.Event()

        def watch() -> None:
            with suppress(RuntimeError):  # a fault on the device, which the call meets too
                for _ in range(_MOST_LOOKS):
                    if returned.wait(_LOOK_SECONDS):
                        return
                    if not delay_is_over():
                        self.announce_delay()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            returned.set()
            watcher.join()

    def require_gpu(self) -> None:
        if self.device.type != "cuda":
            raise Unsupported("streams and graphs need a CUDA device")

    def free_memory(self, byte: int = NAN_BYTE, backward: bool = False) -> AbstractContextManager[None]:
        q = self.problem.q
        k = self.problem.k
        v = self.problem.v
        of_forward = len(q) * q.shape[1] * (v.shape[2] + 2)  # the output, and an LSE in float32
        of_backward = 3 * q.numel() + k.numel() + v.numel()  # dQ is often summed in float32 first
        elements = of_backward if backward else of_forward
        return free_memory_holds(byte, self.device, elements * q.element_size())

    def attend(
        self, problem: Problem, case: Case | None = None, fill: float = 0.0, byte: int = NAN_BYTE, seeded: bool = True
    ) -> Call:
        # A part of a split, or a larger sibling, can be outside limits that the case itself is within.
        reason = None if case is None else why_not(self.backend, case)
        if reason:
            raise Unsupported(reason)
        call = Call(self.backend, case or self.case, problem, fill)
        with self.free_memory(byte):
            call.attend(seeded)
        return call

    def why_not_compare(self, other: Case, claimed: bool = False) -> str | None:
        """For a property. One that nobody claims is not worth compiling for."""
        if reason := why_not(self.backend, other):
            return reason
        if not claimed and self.backend.variant(other) != self.backend.variant(self.case):
            return "measuring it would compile another variant"
        return None

    def whole(self, problem: Problem, case: Case | None = None, fill: float = 0.0, byte: int = NAN_BYTE) -> Results:
        """Forward, and backward if the case's own call had that. Gives only the results that differ from its."""
        call = self.attend(problem, case, fill, byte)
        results = self.differing(call.results())
        if call.backward and "dq" in self.main:
            with self.free_memory(byte, backward=True):
                gradients = call.gradients()
            del call
            results |= self.differing(gradients)
        return results

    def differing(self, results: Results) -> Results:
        differing = {}
        for name, x in self.kept(results).items():
            first = self.main.get(name, x[:0])
            if not same_bits(x, first):
                differing[name] = x
        return differing

    def kept(self, results: Results) -> Results:
        """Copies beside the problem, which a kernel that reuses its buffers cannot change later."""
        return {name: self._copy(results.pop(name)) for name in list(results)}

    def _copy(self, x: Tensor) -> Tensor:
        return x.to(self.problem.q.device, copy=True)
