"""Collects a file of tests once, and then runs each test that it is asked for."""

import os
from multiprocessing.connection import Connection

import pytest
from _pytest.runner import runtestprotocol

from slips.board import device_is_spoilt


def serve(connection: Connection, arguments: list[str], environment: dict[str, str]) -> None:
    """`arguments` are pytest's."""
    os.environ.update(environment)
    pytest.main([*arguments, "-qq", "--tb=native", "--assert=plain", "--noconftest"], plugins=[_Server(connection)])


class _Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        connection = self._connection
        items = {item.name: item for item in session.items}
        connection.send(list(items))
        while True:
            item = items[connection.recv()]
            # A test of a unittest class is torn down for good, so each run gets a new one.
            again = type(item).from_parent(item.parent, name=item.name) if item.cls else item
            reports = runtestprotocol(again, log=False)
            failures = [report.longreprtext[-600:] for report in reports if report.failed]
            connection.send((next(iter(failures), None), device_is_spoilt()))
