"""Writes a copy of a library in which any one of its slips can be turned on.

The slip's number reaches each kernel as an argument that is read at run time, so all slips share their compiled code.
"""

import ast
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from attn_conformance.backends.adapters.engines import INTERPRETED
from slips.board import code_of
from slips.places import SETS, Place, jit_functions, places_in

_CHOICE = "tl.where(SLIP == {code}, {wrong}, {right})"
if INTERPRETED:
    _CHOICE = "slips.switch.interpreted_choice(SLIP, {code}, {wrong}, {right})"


class Entry(NamedTuple):
    """Which arguments a function that launches kernels writes to."""

    results: tuple[str, ...]
    scratch: tuple[str, ...] = ()


@dataclass
class Library:
    modules: Sequence[str]
    entries: Mapping[str, Entry]
    backends: Sequence[str]  # the suite's rows for those entries
    kernels: Sequence[str] = ()  # the functions that get slips, if not all
    slips: str = "bounds"  # which set of them

    @property
    def package(self) -> str:
        return self.modules[0].partition(".")[0]

    @cached_property
    def folder(self) -> Path:
        spec = PathFinder.find_spec(self.package)
        if spec is None or not spec.submodule_search_locations:
            raise SystemExit(f"{self.package} is not installed")
        return Path(next(iter(spec.submodule_search_locations)))

    @cached_property
    def _trees(self) -> dict[str, ast.Module]:
        return {module: ast.parse((self.folder.parent / _file(module)).read_text()) for module in self.modules}

    @cached_property
    def places(self) -> list[Place]:
        """A slip's number is its place in this list."""
        slips_of = SETS[self.slips]
        found = (place for module, tree in self._trees.items() for place in places_in(module, tree, slips_of))
        return [place for place in found if not self.kernels or place.function in self.kernels]

    def plant(self, folder: Path, numbers: Sequence[int], tests: Path | None = None) -> None:
        """`folder` then belongs first on the path. It also gets `tests`, whose own kernels may call the library's."""
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.folder, folder / self.package, copy_function=os.symlink, ignore=_caches)
        trees = {folder / _file(module): tree for module, tree in self._trees.items()}
        if tests:
            trees[folder / tests.name] = ast.parse(tests.read_text())
        kernels = {each.name for tree in trees.values() for each in jit_functions(tree)}
        planter = _Planter({number: self.places[number] for number in numbers}, kernels)
        for path, tree in trees.items():
            for function in jit_functions(tree):
                planter.visit(function)
                function.args.args.append(ast.arg("SLIP"))
                function.args.defaults.append(ast.Constant(None))
            path.unlink(missing_ok=True)
            path.write_text("\n".join([ast.unparse(tree), *self._switching(tree), ""]))

    def _switching(self, tree: ast.Module) -> list[str]:
        lines = ["import slips.switch"]
        for node in tree.body:
            if isinstance(node, ast.FunctionDef) and node.name in self.entries:
                lines.append(f"{node.name} = slips.switch.screened({node.name}, **{self.entries[node.name]._asdict()})")
        return lines


def _file(module: str) -> str:
    return module.replace(".", "/") + ".py"


def _caches(_: str, names: list[str]) -> list[str]:
    return [name for name in names if name == "__pycache__"]


class _Planter(ast.NodeTransformer):
    """Each expression with a slip becomes a choice between the slip and itself."""

    def __init__(self, places: Mapping[int, Place], kernels: set[str]) -> None:
        self.places = places
        self.kernels = kernels

    def visit(self, node: ast.AST) -> ast.AST:
        original = node
        node = self.generic_visit(node)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in self.kernels:
            node.keywords.append(ast.keyword("SLIP", ast.Name("SLIP")))
        for number, place in self.places.items():
            if place.node is original:
                choice = _CHOICE.format(code=code_of(number), wrong=place.wrong, right=ast.unparse(node))
                node = ast.parse(choice, mode="eval").body
        return node
