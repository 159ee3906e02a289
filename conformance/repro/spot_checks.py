"""Scripts for the spot checks, whose calls are made under guard, on a side stream, through a graph, or twice."""

import ctypes
import mmap
import os
import subprocess
import sys
from textwrap import indent
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends import call
from attn_conformance.backends.caller import same_bits
from attn_conformance.backends.streams import on_side_stream, through_graph
from attn_conformance.cases import tensors
from attn_conformance.repro import program
from attn_conformance.repro.program import Code
from attn_conformance.repro.writer import Writer

_REPEATS = 100
_BUSY_SECONDS = 0.2


def again_under_sanitizer(*options: str) -> None:
    """Runs this script under compute-sanitizer, with an allocation for each tensor, and exits as that run does."""
    if "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ:
        command = ["compute-sanitizer", *options, "--error-exitcode=1", "--print-limit=3", sys.executable, *sys.argv]
        sys.exit(subprocess.run(command, env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}).returncode)


def beside_guard(x: Any, side: str) -> Any:
    """A copy of a tensor whose storage ends, or starts, at memory that nothing may touch."""
    if not isinstance(x, Tensor) or not (size := x.untyped_storage().nbytes()):
        return x
    gap = 2**24
    room = -(-size // 2**16) * 2**16
    pages = mmap.mmap(-1, gap + room + gap)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    for guard in (start, start + gap + room):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(gap), 0)
    storage = torch.frombuffer(pages, dtype=torch.uint8, count=size, offset=gap + (room - size) * (side == "end"))
    storage.untyped_storage().copy_(x.untyped_storage())
    moved = x.detach().new_empty(0).set_(storage.untyped_storage(), x.storage_offset(), x.shape, x.stride())
    return moved.requires_grad_(x.requires_grad)


class GuardedWriter(Writer):
    def write(self) -> str:
        if call.device_of(self.backend).type == "cuda":
            self.add(program.call(self.define(again_under_sanitizer), map(repr, self.replay.sanitizer), {}))
            return super().write()
        self.inputs()
        given = self.place(self.case)
        self.add(*call.placing_dout(self.layout, self.case, 0.0) if self.loss else ())
        guard = self.define(beside_guard)
        given = {name: Code(f"{guard}({x}, side)") if isinstance(x, Code) else x for name, x in given.items()}
        body = [f"inputs = [{guard}(x, side) for x in inputs]", f"returned = {self.call(given)}"]
        if self.loss:
            body.append("out = returned[0] if isinstance(returned, (tuple, list)) else returned")
            body.append(f"torch.autograd.grad(out, inputs, {guard}(dout_in, side), materialize_grads=True)")
        self.add("\n# An overrun ends the process.", 'for side in ("end", "start"):', indent("\n".join(body), "    "))
        return self.text()


class StreamWriter(Writer):
    def attend(self, given: dict[str, object]) -> None:
        self.add(_function("forward", self.call(given)))
        self.add("# A first call may compile. Its result is kept, so that no later one finds it in free memory.")
        self._on_side_stream("first = forward()")
        self.add(self._delayed("returned", "forward", "inputs"))

    def differentiate(self) -> None:
        self.add(_function("backward", "torch.autograd.grad(out, inputs, dout_in, materialize_grads=True)"))
        self._on_side_stream(
            "gradients = torch.autograd.grad(tensors_in(first)[0], inputs, dout_in, allow_unused=True)"
        )
        self.add(self._delayed("dq, dk, dv", "backward", "[dout_in]"))

    def _on_side_stream(self, statement: str) -> None:
        self.add("torch.cuda.synchronize()", "with torch.cuda.stream(side_stream()):", f"    {statement}")

    def _delayed(self, target: str, *arguments: str) -> str:
        start = f"{target} = {self.define(on_side_stream)}"
        return program.call(start, arguments, {"busy": self.replay.busy_stream, "seconds": _BUSY_SECONDS})


class GraphWriter(Writer):
    def attend(self, given: dict[str, object]) -> None:
        for name, value in (self.backend.in_graph(self.case) or {}).items():
            self.constant(name, value)
            given[name] = Code(name)
        lengths = self.layout.other_lengths(self.case) if self.replay.graph == "lengths" else {}
        self.add(_function("forward", self.call(given)))
        self.constant("at_capture", [(given[name], other) for name, other in lengths.items() if name in given])
        self.add(f"returned = {self.define(through_graph)}(forward, inputs, at_capture)")


class SameBitsWriter(Writer):
    def write(self) -> str:
        name = self.lead.result
        repeats = self.replay.same_bits == "repeats"
        self.inputs(changed=False)
        self.options = dict(tensors.outline(self.asked).options)
        given = self.place(self.asked)
        self.add(*call.placing_dout(self.layout, self.asked, 0.0) if self.loss else ())
        self.add(self._result("result", given, name), "first = result()")
        if repeats:
            self.add(f"for _ in range({_REPEATS}):")
            self.add(f'    assert {self.define(same_bits)}(result(), first), "{name} differs between two calls"')
            return self.text()
        self.add("\n# The same queries in another call.", *self.replay.changes)
        self.options = dict(tensors.outline(self.case).options)
        self.add(self._result("other_result", self.place(self.case), name))
        self.add(f'assert {self.define(same_bits)}(other_result(), first[tokens]), "{name} differs between the calls"')
        return self.text()

    def _result(self, function: str, given: dict[str, object], name: str) -> str:
        body = [f"returned = {self.call(given)}"]
        body.append("out, lse = returned if isinstance(returned, (tuple, list)) else (returned, None)")
        if self.loss:
            body.append("dq, dk, dv = torch.autograd.grad(out, inputs, dout_in, materialize_grads=True)")
        body += [self.spelt(self.taker(name)), f"return {name}.clone()"]
        return f"\n\ndef {function}():\n" + indent("\n".join(body), "    ") + "\n\n"


def _function(name: str, expression: str) -> str:
    return f"\n\ndef {name}():\n" + indent(f"return {expression}", "    ") + "\n\n"
