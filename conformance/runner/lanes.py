"""Keeps cases that share a compilation with one worker, without choosing that worker before it is needed."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from threading import Lock
from typing import TypeVar

from attn_conformance.runner.supervisor import Worker

T = TypeVar("T")


class Lane:
    """The first of `team` to reach one of its tasks does them all, in order.

    How long a variant takes to compile is not known ahead, so a fixed share would leave most workers waiting for one.
    """

    def __init__(self, team: Sequence[Worker]) -> None:
        self.team = team
        self.worker = team[0] if len(team) == 1 else None
        self._lock = Lock()

    def submit(self, task: Callable[[Worker], T]) -> Future[T]:
        if worker := self.worker:
            return worker.queue.submit(task, worker)
        future = Future[T]()

        def reach(worker: Worker) -> None:
            if self._claim(worker) and future.set_running_or_notify_cancel():
                try:
                    future.set_result(task(worker))
                except BaseException as error:
                    future.set_exception(error)

        def pass_on_cancelling(offer: Future[None]) -> None:
            if offer.cancelled():  # the pool is closing, and whoever waits for the task must not wait for ever
                future.cancel()

        for worker in self.team:
            worker.queue.submit(reach, worker).add_done_callback(pass_on_cancelling)
        return future

    def _claim(self, worker: Worker) -> bool:
        with self._lock:
            self.worker = self.worker or worker
        return self.worker is worker
