"""What the pytest plugin and the suite that it loads both need. As light as the plugin."""

from pathlib import Path
from typing import Any

import pytest

SUITE_FILE = Path(__file__).with_name("test_conformance.py")
RECORDS = pytest.StashKey[dict[str, Any]]()  # what a test found, on its way to the test's report
IS_LAST = pytest.StashKey[bool]()  # whether no test of ours comes next in this process


def is_ours(path: Path) -> bool:
    return path.name == SUITE_FILE.name and path.resolve() == SUITE_FILE.resolve()
