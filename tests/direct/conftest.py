from typing import NamedTuple

import pytest

from attn_conformance.cli import main


class Checked(NamedTuple):
    status: int
    text: str


@pytest.fixture
def check(capsys, tmp_path, monkeypatch):
    """Calls `attn-conformance check` in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(*words):
        status, printed = main(["check", *map(str, words)]), capsys.readouterr()
        return Checked(status, printed.out + printed.err)

    return call
