import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("folder", "allowed"), [("cases", set()), ("backends", {"cases"}), ("reports", {"cases"})])
def test_imports_go_one_way(folder, allowed):
    imported = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("attn_conformance"):
                imported.add(node.module.partition(".")[2].partition(".")[0])
    assert imported - {folder} == allowed
