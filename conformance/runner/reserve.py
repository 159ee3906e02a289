"""What outlives a pool, where one process checks many kernels: the judges, and workers that have loaded no kernel."""

from concurrent.futures import ThreadPoolExecutor

from attn_conformance.runner.process import CORES, Blanks, Launcher
from attn_conformance.runner.supervisor import Worker
from attn_conformance.runner.worker import Role

# Processes that compute references and judge results. They load no kernel, and each starts on first use.
JUDGES = min(6, (CORES - 1) // 3)
_BYTES_OF_REFERENCES = 2**29


class Reserve:
    def __init__(self) -> None:
        self.blanks = Blanks()
        count = max(1, JUDGES)
        role = Role(keeps_bytes=_BYTES_OF_REFERENCES // count)
        self.judges = [Worker(Launcher("", role), timeout=60) for _ in range(count)]

    def dismiss_judges(self) -> None:
        """Drops the work that a pool has left them."""
        for judge in self.judges:
            judge.queue.shutdown(wait=True, cancel_futures=True)
            judge.queue = ThreadPoolExecutor(1)

    def release(self) -> None:
        """Ends every process. They start again when they are needed."""
        self.blanks.release()
        for judge in self.judges:
            judge.stop()
