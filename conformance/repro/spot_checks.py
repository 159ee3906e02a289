"""Scripts for the spot checks, whose calls are made under guard, on a side stream, through a graph, or twice."""

import ctypes
import mmap
import os
import subprocess
import sys
from functools import partial
from textwrap import indent
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends import call
from attn_conformance.backends.caller import same_bits
from attn_conformance.backends.streams import on_side_stream, through_graph
from attn_conformance.cases import tensors
from attn_conformance.repro import program
from attn_conformance.repro.calls import TAKE_OUT
from attn_conformance.repro.program import Code
from attn_conformance.repro.writer import TAKE_OUT_AND_LSE, Writer

_REPEATS = 100
_BUSY_SECONDS = 0.2


def again_under_sanitizer(*options: str) -> None:
    """Runs this script under compute-sanitizer, with an allocation for each tensor, and exits as that run does."""
    if "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ:
        command = ["compute-sanitizer", *options, "--error-exitcode=1", "--print-limit=3", sys.executable, *sys.argv]
        environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        sys.exit(subprocess.run(command, env=environment).returncode)


def beside_guard(x: Any, side: str) -> Any:
    """A copy of a tensor whose storage ends, or starts, at memory that nothing may touch."""
    size = x.untyped_storage().nbytes() if isinstance(x, Tensor) else 0
    if not size:
        return x
    gap = 2**24
    room = -(-size // 2**16) * 2**16  # a whole number of pages, whatever their size
    pages = mmap.mmap(-1, gap + room + gap)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    for guard in (start, start + gap + room):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(gap), 0)
    offset = gap + room - size if side == "end" else gap
    storage = torch.frombuffer(pages, dtype=torch.uint8, count=size, offset=offset)
    storage.untyped_storage().copy_(x.untyped_storage())
    moved = x.detach().new_empty(0).set_(storage.untyped_storage(), x.storage_offset(), x.shape, x.stride())
    return moved.requires_grad_(x.requires_grad)


class GuardedWriter(Writer):
    """Makes the call where an overrun shows: under compute-sanitizer, or on the CPU beside guard pages."""

    def write(self) -> str:
        if call.device_of(self.backend).type == "cuda":
            self.add(program.call(self.define(again_under_sanitizer), map(repr, self.replay.sanitizer), {}))
            return super().write()
        self.inputs()
        given = self.place(self.case)
        if self.loss:
            self.add(*call.placing_dout(self.layout, self.case, 0.0))
        guard = self.define(beside_guard)
        for name, value in given.items():
            if isinstance(value, Code):
                given[name] = Code(f"{guard}({value}, side)")
        body = [f"inputs = [{guard}(x, side) for x in inputs]"]
        body.append(f"returned = {self.call(given)}")
        if self.loss:
            body.append(TAKE_OUT)
            body.append(f"torch.autograd.grad(out, inputs, {guard}(dout_in, side), materialize_grads=True)")
        self.add("\n# An overrun ends the process.")
        self.add('for side in ("end", "start"):')
        self.add(indent("\n".join(body), "    "))
        return self.text()


class StreamWriter(Writer):
    """Makes the call on a side stream while one stream is kept busy, so that work on the wrong one is out of turn."""

    def attend(self, given: dict[str, object]) -> None:
        self.add(program.function("forward()", [f"return {self.call(given)}"]))
        self.add("# A first call may compile. Its result is kept, so that no later one finds it in free memory.")
        self._add_on_side_stream("first = forward()")
        self._add_delayed(target="returned", function="forward", inputs="inputs")

    def differentiate(self) -> None:
        gradients = "torch.autograd.grad(out, inputs, dout_in, materialize_grads=True)"
        self.add(program.function("backward()", [f"return {gradients}"]))
        warming_up = "gradients = torch.autograd.grad(tensors_in(first)[0], inputs, dout_in, allow_unused=True)"
        self._add_on_side_stream(warming_up)
        self._add_delayed(target="dq, dk, dv", function="backward", inputs="[dout_in]")

    def _add_on_side_stream(self, statement: str) -> None:
        self.add("torch.cuda.synchronize()")
        self.add("with torch.cuda.stream(side_stream()):")
        self.add(f"    {statement}")

    def _add_delayed(self, *, target: str, function: str, inputs: str) -> None:
        start = f"{target} = {self.define(on_side_stream)}"
        constants = {"busy": self.replay.busy_stream, "seconds": _BUSY_SECONDS}
        self.add(program.call(start, [function, inputs], constants))


class GraphWriter(Writer):
    """Captures the call in a CUDA graph on other values, and replays it on the case's."""

    def attend(self, given: dict[str, object]) -> None:
        # An adapter may bind further arguments for the calls of a graph.
        plain = partial(self.backend.function).keywords
        in_graph = partial(self.backend.for_graph(self.case).function).keywords
        for name, value in in_graph.items():
            if name in plain and plain[name] is value:
                continue
            self.constant(name, value)
            given[name] = Code(name)
        lengths = self.layout.other_lengths(self.case) if self.replay.graph == "lengths" else {}
        self.add(program.function("forward()", [f"return {self.call(given)}"]))
        self.constant("at_capture", [(given[name], other) for name, other in lengths.items() if name in given])
        self.add(f"returned = {self.define(through_graph)}(forward, inputs, at_capture)")


class SameBitsWriter(Writer):
    """Compares the bits of a plain call with those of its repeats, or of the same queries in another call."""

    def write(self) -> str:
        name = self.lead.result
        self.inputs(changed=False)
        self.options = dict(tensors.outline(self.asked).options)
        given = self.place(self.asked)
        if self.loss:
            self.add(*call.placing_dout(self.layout, self.asked, 0.0))
        self._add_result_function("result", given)
        self.add("first = result()")
        if self.replay.same_bits == "repeats":
            self.add(f"for _ in range({_REPEATS}):")
            self.add(f'    assert {self.define(same_bits)}(result(), first), "{name} differs between two calls"')
            return self.text()

        self.add("\n# The same queries in another call.", *self.replay.changes)
        self.options = dict(tensors.outline(self.case).options)
        self._add_result_function("other_result", self.place(self.case))
        self.add(f'assert {self.define(same_bits)}(other_result(), first[tokens]), "{name} differs between the calls"')
        return self.text()

    def _add_result_function(self, function: str, given: dict[str, object]) -> None:
        name = self.lead.result
        body = [f"returned = {self.call(given)}", TAKE_OUT_AND_LSE]
        if self.loss:
            body.append("dq, dk, dv = torch.autograd.grad(out, inputs, dout_in, materialize_grads=True)")
        body.append(self.spelt(self.taker(name)))
        body.append(f"return {name}.clone()")
        self.add(program.function(f"{function}()", body))
