"""The benchmark of slips counts only what an item really catches."""

import os
import subprocess
import sys
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import pytest
from slips.board import NONE, Board
from slips.hunt import Fate, Hunt

ROOT = Path(__file__).parents[2]
ENGINES = ROOT / "build/engines"

LIBRARY = """
import triton
import triton.language as tl

@triton.jit
def kernel(x, out, n):
    at = tl.arange(0, 4)
    tl.store(out + at, tl.load(x + at), mask=(at < n) & (at >= 0))

def head(x, out, n):
    kernel[(1,)](x, out, n)
"""
ITS_TEST = """
import torch
from tiny.ops import head

def test_head():
    out = torch.zeros(4)
    head(torch.ones(4), out, 2)
    assert out[:2].tolist() == [1, 1]
"""
HUNT = """
import sys
import random_slips
from slips.planting import Entry, Library

random_slips.LIBRARIES["tiny"] = Library(["tiny.ops"], {"head": Entry(("out",))}, [])
sys.argv[1:] = ["tiny", "work", "--their-tests=test_tiny.py", "--side=tests", "--jobs=1"]
random_slips.main()
"""


@pytest.mark.skipif(not (ENGINES / "installed").exists(), reason="run scripts/install_engines.py")
def test_each_slip_of_a_triton_kernel_is_caught_or_missed_or_changes_nothing(tmp_path):
    (tmp_path / "site/tiny").mkdir(parents=True)
    (tmp_path / "site/tiny/__init__.py").touch()
    (tmp_path / "site/tiny/ops.py").write_text(LIBRARY)
    (tmp_path / "test_tiny.py").write_text(ITS_TEST)
    path = os.pathsep.join(map(str, [tmp_path / "site", ROOT / "benchmarks", ENGINES]))
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([sys.executable, "-c", HUNT], cwd=tmp_path, env=environment, capture_output=True, text=True)
    lines = [line for line in done.stdout.splitlines() if " -> " in line]
    words = {line.partition(" -> ")[2]: line.partition("tests: ")[2][:11].strip() for line in lines}
    assert words == {"at < n": "no change", "at >= 0": "MISSED", "at <= n": "MISSED", "at > 0": "caught"}, done.stderr


class Scripted:
    """Every slip is reached, and the screen dies."""

    groups = (("unsteady", "sound"),)

    def __init__(self):
        self.runs = count()

    def runner(self, path):
        self.board = Board(path)
        return nullcontext(self)

    def survives(self, item):
        self.board.change[self.board.screened] = 0
        return False

    def outcome(self, item):
        fails = next(self.runs) > 0 if item == "unsteady" else self.board.on not in (NONE, 0)
        return "wrong" if fails else None

    def regression(self, item, before, after):
        return after


def test_after_a_death_each_slip_is_tried_alone_and_an_unsteady_item_catches_none(tmp_path):
    hunt = Hunt({0: Fate(), 1: Fate()})
    hunt.run(Scripted(), tmp_path, jobs=1, save=lambda: None)
    assert [fate.caught_by for fate in hunt.fates.values()] == ["", "sound"]
    assert hunt.unsteady == {"unsteady": "wrong"}


class Faulting(Scripted):
    """The device faults under each slip that is screened, though slip 0 does no harm alone."""

    groups = (("sound",),)

    def survives(self, item):
        screened = self.board.screened.nonzero()[0]
        if len(screened):
            self.board.blame(screened[0])
        return not len(screened)


def test_a_slip_that_is_blamed_for_a_fault_is_caught_only_if_it_fails_alone(tmp_path):
    hunt = Hunt({0: Fate(), 1: Fate()})
    hunt.run(Faulting(), tmp_path, jobs=1, save=lambda: None)
    assert [fate.caught_by for fate in hunt.fates.values()] == ["", "sound"]
