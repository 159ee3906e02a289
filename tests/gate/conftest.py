import gc
import sys

import pytest
from gate.kit import Said

from attn_conformance.cli import main


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """The command line in this process, where workers start in milliseconds."""

    def call(*arguments):
        status = main([*map(str, arguments)])
        return Said(status, "".join(capsys.readouterr()))

    return call


@pytest.fixture
def their_pytest(capsys, monkeypatch):
    """A user's pytest run, in this process for the same reason."""
    monkeypatch.setattr(sys, "path", [*sys.path])

    def call(*arguments):
        gc.collect()
        gc.freeze()  # pytest ends with several full collections
        status = pytest.main(["-q", "-p", "no:cacheprovider", "--import-mode=importlib", *arguments])
        return Said(int(status), "".join(capsys.readouterr()))

    return call
