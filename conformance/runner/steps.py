"""The calls that one case takes. This runs in the worker; `judge.checks` reads what it returns."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator

import torch
from torch import Tensor

from attn_conformance.backends.base import Backend, Unsupported
from attn_conformance.backends.call import Call, checked, device_of, has_gaps
from attn_conformance.cases import Case, tensors
from attn_conformance.cases.tensors import Inputs
from attn_conformance.judge.expected import Results
from attn_conformance.judge.problems import problems
from attn_conformance.reports.records import Clause
from attn_conformance.runner.memory import NAN_BYTE, free_memory_holds

Step = tuple[str, Callable[[], Results]]
REPEATS = 8
MAX_RECOVERY_CALLS = 64
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def why_not(backend: Backend, case: Case) -> str | None:
    """The reason that `backend` is not to be given `case`."""
    if backend.layout == "states" and case.parts is None:
        return "only merges the parts of a split KV"
    if "far" in case.views and device_of(backend).type != "cuda":
        return "offsets past 2^31 are tried on GPUs only"
    if (
        backend.precision == "scores16"
        and case.dtype == "fp16"
        and abs(case.logits or 0) > 6e4 * abs(case.softmax_scale)
    ):
        return "its 16-bit scores cannot hold these logits"
    return backend.capabilities.why_not(case) or backend.declines(case)


class Steps:
    def __init__(self, backend: Backend, case: Case) -> None:
        self.backend, self.case, self.device = backend, case, device_of(backend)
        self.inputs = tensors.build(case)
        self.saw_nan = False

    def plan(self, clauses: Collection[Clause]) -> Iterator[Step]:
        """The steps that `clauses` need. Later steps depend on what earlier ones gave, so run each as it comes."""
        case = self.case
        if self.backend.layout == "states":
            yield "states", self._merge_op
            return
        yield "forward", self._forward
        if self.call.backward:
            yield "backward", self._backward
        if Clause.ISOLATION in clauses:
            yield "changed", self._changed
        if self.saw_nan:  # a NaN that goes away when free memory holds zeros was never written
            yield "refill", lambda: self._whole(self.inputs, byte=0)
        if Clause.LSE_GRAD in clauses and self.call.lse is not None and self.call.lse.requires_grad:
            yield "lse-backward", self._lse_backward
        if Clause.MASK in clauses:
            yield "probes", lambda: self.probes(tensors.probe_slices(case))
        if Clause.MERGE in clauses and self.call.lse is not None:
            self.saw_nan = False
            yield "parts", lambda: self._note_nan(self._parts(NAN_BYTE))
            if self.saw_nan:
                yield "refill-parts", lambda: self._parts(0)
        if Clause.ISOLATION in clauses:
            if has_gaps(self.backend, case):
                yield "gaps", lambda: self._whole(self.inputs, fill=tensors.poison_value(case))
            if case.poison and case.batch > 1:
                yield "neighbours", lambda: self._whole(tensors.poison_neighbours(self.inputs))
            if case.reuse:
                yield case.reuse, {"dirty": self._dirty, "repeat": self._repeat, "graph": self._graph}[case.reuse]

    def probes(self, slices: Iterable[tuple[int, int]]) -> Results:
        return {f"{a}:{b}": self._attend(tensors.probe(self.inputs, a, b)).results()["out"].cpu() for a, b in slices}

    def recovery(self) -> Results:
        """Probes of one key to a column, from which the attended keys can be read off."""
        keys, width = max(self.case.kv), self.case.dv
        return self.probes((start, min(start + width, keys)) for start in range(0, keys, width)[:MAX_RECOVERY_CALLS])

    def _attend(self, inputs: Inputs, fill: float = 0.0, byte: int = NAN_BYTE) -> Call:
        # A part of a split, or a larger sibling, can be outside limits that the case itself is within.
        if inputs.case != self.case and (reason := why_not(self.backend, inputs.case)):
            raise Unsupported(reason)
        call = Call(self.backend, inputs, fill)
        with free_memory_holds(byte, self.device):
            call.attend()
        return call

    def _whole(self, inputs: Inputs, fill: float = 0.0, byte: int = NAN_BYTE) -> Results:
        call = self._attend(inputs, fill, byte)
        results = _on_cpu(call.results())
        if call.backward and self.differentiated:
            with free_memory_holds(byte, self.device):
                results |= call.gradients()
        return results

    def _note_nan(self, results: Results) -> Results:
        results = _on_cpu(results)
        self.saw_nan |= any(bool(x.isnan().any()) for x in results.values())
        return results

    def _forward(self) -> Results:
        self.call, self.differentiated = Call(self.backend, self.inputs), False
        self.before = {name: x.clone() for name, x in self.call.owned().items()}
        with free_memory_holds(NAN_BYTE, self.device):
            self.call.attend()
        return self._note_nan(self.call.results())

    def _backward(self) -> Results:
        with free_memory_holds(NAN_BYTE, self.device):
            gradients = self.call.gradients()
        self.differentiated = True
        return self._note_nan(gradients)

    def _changed(self) -> Results:
        """An entry for each input that the call modified."""
        return {name: torch.empty(0) for name, x in self.call.owned().items() if not _same_bits(x, self.before[name])}

    def _lse_backward(self) -> Results:
        # A call of its own: compiled kernels free their saved tensors and cannot be differentiated twice.
        call = self._attend(self.inputs)
        with free_memory_holds(NAN_BYTE, self.device):
            return call.lse_gradients()

    def _parts(self, byte: int) -> Results:
        states = [_on_cpu(self._attend(part, byte=byte).results()) for part in tensors.parts(self.inputs)]
        return {name: torch.stack([state[name] for state in states]) for name in ("out", "lse")}

    def _dirty(self) -> Results:
        case = self.case
        q = case.q if max(case.q) == 1 else tuple(2 * n + 3 for n in case.q)
        longer = tuple(kv + 2 * n + 3 + (0 if case.q == case.kv else 2048) - n for n, kv in zip(case.q, case.kv))  # noqa: B905
        larger = case.but(q=q, kv=longer, parts=None, seed=case.seed ^ 1, values="offset", logits=None)
        self._whole(tensors.build(larger))
        return self._whole(self.inputs)

    def _repeat(self) -> Results:
        """The repeat that strays furthest from the first call."""
        first = self.call.results()["out"].float().cpu()
        repeats = (self._whole(self.inputs) for _ in range(REPEATS))
        return max(repeats, key=lambda results: float((results["out"] - first).abs().nan_to_num(1e30).sum()))

    def _graph(self) -> Results:
        """Captures the call on other values, then replays it on the case's."""
        call = Call(self.backend, tensors.build(self.case.but(seed=self.case.seed ^ 1)))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call.attend()
        for name, x in call.owned().items():
            x.copy_(self.before[name])
        graph.replay()
        return call.results()

    def _merge_op(self) -> Results:
        """Gives a library's merge op the right state of each part: [parts, T, H, Dv] and [parts, T, H]."""
        states = [problems(part)[0].forward() for part in tensors.parts(self.inputs)]
        outs, lses = (torch.stack(x).transpose(2, 3).flatten(1, 2).contiguous() for x in zip(*states, strict=True))
        lses = lses[..., 0] / (math.log(2) if self.backend.lse_base == "2" else 1)
        outs, lses = outs.to(self.device, self.inputs.q.dtype), lses.to(self.device, torch.float32)
        with free_memory_holds(NAN_BYTE, self.device):
            answer = self.backend.attend((outs, lses), {})
        out, lse = checked(answer, outs, outs.shape[1:], lses.shape[:0:-1], "states")
        assert lse is not None
        return {"out": out[None], "lse": lse.mT[None, ..., None]}


def _on_cpu(results: Results) -> Results:
    # A copy, so that a kernel which reuses its output buffer cannot change it later.
    return {name: x.to("cpu", copy=True) for name, x in results.items()}


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a.view(_BITS[a.element_size()]), b.view(_BITS[b.element_size()]))
