"""What a worker compiles. Triton says so itself; of other compilers, only the time that a first call takes does."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from attn_conformance.reports.records import Compiled

_SLOW_SECONDS = 1.0  # loading a cached variant takes less, and compiling one takes more


class CompileCounter:
    def __init__(self) -> None:
        self._by_triton = Compiled()
        self._has_heard = False  # from Triton, if only of a cached kernel

    @contextmanager
    def counting(self, report: Any, *, may_compile: bool) -> Iterator[None]:
        """Around one step. Calls `report` with what was compiled in it, if anything was."""
        self._listen()
        self._by_triton = Compiled()
        self._has_heard = False
        start = time.monotonic()
        try:
            yield
        finally:
            seconds = time.monotonic() - start
            if self._by_triton.kernels:
                # The whole step, since tracing, as torch.compile does before Triton starts, is compiling too.
                report(Compiled(self._by_triton.kernels, seconds))
            elif may_compile and seconds > _SLOW_SECONDS and not self._has_heard:
                report(Compiled(1, seconds))

    def _listen(self) -> None:
        knobs = getattr(sys.modules.get("triton"), "knobs", None)  # which Triton has from 3.4
        if knobs and knobs.compilation.listener is None:
            knobs.compilation.listener = self._hear

    def _hear(self, *, cache_hit: bool, **_: object) -> None:
        self._has_heard = True
        if not cache_hit:
            self._by_triton += Compiled(1, 0.0)


@dataclass
class Launches:
    count: int = 0


@contextmanager
def triton_launches_skipped() -> Iterator[Launches]:
    """For calls that only ask whether a kernel takes a case. Each would otherwise compile a variant."""
    launches = Launches()
    if find_spec("triton") is None:
        yield launches
        return

    def launch(*arguments: object, **keywords: object) -> None:
        launches.count += 1

    interface = import_module("triton.runtime.jit").KernelInterface  # of plain, autotuned and interpreted kernels
    original = interface.__getitem__
    interface.__getitem__ = lambda kernel, grid: launch
    try:
        yield launches
    finally:
        interface.__getitem__ = original
