"""Imports go one way: between the four folders, and between the parts of `conformance/`."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src/attn_conformance"
ROOT = PACKAGE.parents[1]
FOLDERS = {"cases": "cases.", "backends": "backends.", "reports": "reports.", "conformance": ""}
# Each part may import those on the lines above its own.
LAYERS = [
    "cases blocks rounding",
    "backends reports features settings",
    "visibility gate",
    "attention",
    "oracle measure",
    "clauses",
    "judge repro shrink",
    "runner",
    "fuzz collection direct candidates",
    "suite cli",
    "plugin __main__",
    "test_conformance",
]
RANK = {part: rank for rank, line in enumerate(LAYERS) for part in line.split()}
MODULES = {
    prefix + ".".join(path.relative_to(ROOT / folder).with_suffix("").parts).removesuffix("__init__"): path
    for folder, prefix in FOLDERS.items()
    for path in (ROOT / folder).rglob("*.py")
    if "starters" not in path.parts
}
MODULES = {name.rstrip("."): path for name, path in MODULES.items() if name}


def imports(module):
    """The modules of ours that it names, even for types alone."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("attn_conformance"):
            parent = node.module.partition(".")[2]
            for alias in node.names:
                child = f"{parent}.{alias.name}".lstrip(".")
                yield from filter(None, [child if child in MODULES else parent])


def part(module):
    return module.partition(".")[0]


@pytest.mark.parametrize(("folder", "allowed"), [("cases", set()), ("backends", {"cases"}), ("reports", {"cases"})])
def test_the_folders_import_one_way(folder, allowed):
    assert {part(other) for module in MODULES if part(module) == folder for other in imports(module)} - {
        folder
    } == allowed


def test_each_part_imports_only_those_below_it():
    pairs = ((module, other) for module in MODULES for other in imports(module) if part(other) != part(module))
    assert [(module, other) for module, other in pairs if RANK[part(other)] >= RANK[part(module)]] == []


def test_no_modules_import_each_other():
    assert {*TopologicalSorter({module: {*imports(module)} for module in MODULES}).static_order()} == MODULES.keys()
