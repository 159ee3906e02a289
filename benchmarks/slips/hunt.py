"""Tries some slips on each item of a side. An item catches a slip if it does worse with it on than without."""

import re
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import Struct

from slips.board import NONE, UNREACHED, Board
from slips.sides import Runner, Side

_SUSPECT = 2.0  # in roundings: a right kernel that sums in another order moves a result as far
_CONTROLS = 2


class Fate(Struct):
    """What one side saw of one slip."""

    reached: bool = False  # some call ran code that holds it
    change: float = 0.0  # the most that it moved a result, in roundings
    changed_at: str = ""
    caught_by: str = ""
    failure: str = ""
    set_aside: bool = False  # a reading of the source shows that no item can catch it

    @property
    def at_large(self) -> bool:
        return not (self.caught_by or self.set_aside)


class Hunt(Struct):
    fates: dict[int, Fate]
    items: int = 0
    tried: set[str] = set()
    unsteady: dict[str, str] = {}  # the items whose outcome differs between two runs with no slip
    seconds: float = 0.0

    def run(self, side: Side, folder: Path, *, jobs: int, save: Callable[[], object], only: str = "") -> None:
        """Goes on from where an earlier run was stopped. `save` is called after each item that `only` matches."""
        self.items = sum(map(len, side.groups))
        waiting = deque(side.groups)
        start = time.monotonic() - self.seconds

        def work(path: Path) -> None:
            board = Board(path, create=True)
            with side.runner(path) as runner:
                while group := _next(waiting):
                    for item in group:
                        if str(item) not in self.tried and re.search(only, str(item)):
                            self._try(item, side, runner, board)
                            self.seconds = time.monotonic() - start
                            save()

        with ThreadPoolExecutor(jobs) as threads:
            list(threads.map(work, [folder / f"board-{number}" for number in range(jobs)]))

    def _try(self, item: object, side: Side, runner: Runner, board: Board) -> None:
        try:
            if suspects := self._screen(item, runner, board):
                self._judge(suspects, item, side, runner, board)
        except MemoryError as error:
            print(error, flush=True)
        else:
            self.tried.add(str(item))

    def _screen(self, item: object, runner: Runner, board: Board, faulting: Sequence[int] = ()) -> list[int]:
        """The slips that may change a result of the item."""
        at_large = [number for number, fate in self.fates.items() if fate.at_large and number not in faulting]
        board.order(screened=at_large)
        is_trusted = runner.survives(item) and not board.spoilt
        if board.blamed != NONE:  # only a suspect, since an earlier slip may have written over a table
            return self._screen(item, runner, board, [*faulting, board.blamed])
        changes = {number: float(board.change[number]) for number in at_large if board.change[number] != UNREACHED}
        for number, change in changes.items():
            fate = self.fates[number]
            fate.reached = True
            if is_trusted and change > fate.change:
                fate.change = min(change, sys.float_info.max)  # JSON has no infinity
                fate.changed_at = str(item)
        return [*faulting, *(number for number, change in changes.items() if change > _SUSPECT or not is_trusted)]

    def _judge(self, suspects: list[int], item: object, side: Side, runner: Runner, board: Board) -> None:
        def outcome(number: int) -> object:
            board.order(on=number)
            return runner.outcome(item)

        before = outcome(NONE)
        failures = {number: why for number in suspects if (why := side.regression(item, before, outcome(number)))}
        # A kernel that races can do worse by chance.
        for _ in range(_CONTROLS if failures else 0):
            if by_chance := side.regression(item, before, outcome(NONE)):
                self.unsteady[str(item)] = by_chance
                return
        for number, why in failures.items():
            self.fates[number].caught_by = str(item)
            self.fates[number].failure = why


def _next(waiting: deque[Sequence[object]]) -> Sequence[object]:
    try:
        return waiting.popleft()
    except IndexError:
        return ()
