"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import math
import sys
import threading
from typing import Any, TextIO

from tqdm import tqdm

from attn_conformance.reports.text import one_line

LOG_SECONDS = 10.0
_BAR = "{desc} {n:,}/{total:,} |{bar:20}| {elapsed}, about {remaining} left{postfix}"


class Progress:
    """A thread of its own draws it, so that the clock goes on while one case takes long."""

    def __init__(self, log: TextIO | None = None) -> None:
        """With `log`, it only writes lines there, and none if the work is short."""
        self._file = log or sys.stderr
        self._reports_end = log is None
        self._live = log is None and sys.stderr.isatty()
        self._bar: tqdm[Any] | None = None
        self._lock = threading.Lock()
        self._finished = threading.Event()
        self._clock = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> "Progress":
        self._clock.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._finished.set()
        self._clock.join()
        self._close_bar()

    def __call__(self, stage: str, done: int, total: int, note: str = "") -> None:
        with self._lock:
            if self._bar is None or self._bar.desc != stage:
                self._close_bar()
                # In a log tqdm only keeps the count and the time, and never draws.
                how: dict[str, Any] = {"dynamic_ncols": True} if self._live else {"delay": math.inf}
                self._bar = tqdm(desc=stage, total=total, file=self._file, leave=False, bar_format=_BAR, **how)
            self._bar.n = done
            self._bar.total = total
            self._bar.set_postfix_str(one_line(note).lstrip("; "), refresh=False)
        if done == total > 0 and self._reports_end and not self._live:
            self._show()

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _tick(self) -> None:
        while not self._finished.wait(0.2 if self._live else LOG_SECONDS):
            self._show()

    def _show(self) -> None:
        with self._lock:
            if self._bar is None:
                return
            if self._live:
                self._bar.refresh()
                return
            state: dict[str, Any] = {**self._bar.format_dict, "ncols": None}
            line = _BAR.replace(" |{bar:20}|", ",")
            if not 0 < state["n"] < state["total"]:  # there is no pace to go by, or nothing left
                line = line.replace(", about {remaining} left", "")
            state["bar_format"] = line
            print(tqdm.format_meter(**state), file=self._file, flush=True)
