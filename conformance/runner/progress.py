"""Progress on standard error: one line that redraws on a terminal, and a line now and then in a log."""

import sys
import time


class Progress:
    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._stage, self._started, self._shown = "", 0.0, time.monotonic()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            print("\r\033[K", end="", file=sys.stderr, flush=True)

    def __call__(self, stage: str, done: int, total: int, note: str = "") -> None:
        now = time.monotonic()
        if stage != self._stage:
            self._stage, self._started = stage, now
        if now - self._shown < (0.2 if self._live else 10) and done != total:
            return
        self._shown = now
        left = f", about {(now - self._started) * (total - done) / done:.0f} s left" if 0 < done < total else ""
        line = f"{stage} {done:,}/{total:,}{left}{note}"
        print(f"\r\033[K{line}" if self._live else line, end="" if self._live else "\n", file=sys.stderr, flush=True)
