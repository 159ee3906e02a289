import io
import sys
import time

from attn_conformance.runner import progress
from attn_conformance.runner.progress import Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_log_gets_lines_while_one_case_takes_long(monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    with Progress() as report:
        report("cases", 3, 2000, "at \x1b[2Jthis one")
        wait_for(lambda: log.getvalue().count("\n") >= 2)
        report("cases", 2000, 2000)
    first, *_, last = log.getvalue().splitlines()
    assert first.startswith("cases 3/2,000, 00:") and first.endswith(" left, at this one")
    assert last.startswith("cases 2,000/2,000") and "\r" not in log.getvalue()


def test_a_terminal_gets_one_bar_that_is_cleared_at_the_end(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with Progress() as report:
        report("cases", 1, 2)
        wait_for(lambda: terminal.getvalue().count("cases 1/2 |") >= 2)
    assert "\n" not in terminal.getvalue() and not terminal.getvalue().split("\r")[-2].strip()


def test_short_work_under_pytest_says_nothing():
    with Progress(log := io.StringIO()) as report:
        report("compiling", 2, 2)
    assert log.getvalue() == ""
