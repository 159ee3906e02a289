"""Collects a file of tests once, and then runs each test that it is asked for. Its arguments are pytest's."""

import os
import sys
from multiprocessing.connection import Connection

import pytest
import torch
from _pytest.runner import runtestprotocol

CONNECTION = "PLANTED_SLIPS_CONNECTION"


class _Server:
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        connection = Connection(int(os.environ[CONNECTION]))
        items = {item.name: item for item in session.items}
        connection.send(list(items))
        while True:
            item = items[connection.recv()]
            # A test of a unittest class is torn down for good, so each run gets a new one.
            again = type(item).from_parent(item.parent, name=item.name) if item.cls else item
            reports = runtestprotocol(again, log=False)
            failures = [report.longreprtext[-300:] for report in reports if report.failed]
            connection.send((next(iter(failures), None), _device_is_spoilt()))


def _device_is_spoilt() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


if __name__ == "__main__":
    sys.exit(pytest.main([*sys.argv[1:], "-qq", "--tb=line", "--assert=plain", "--noconftest"], plugins=[_Server()]))
