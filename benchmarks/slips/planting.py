"""Writes a copy of a library in which an environment variable turns on any one of some slips.

The slip's number reaches each kernel as an argument that is read at run time, so all slips share their compiled code.
"""

import ast
import os
import random
import shutil
from collections.abc import Iterable, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from slips.places import Place, jit_functions, places_in

VARIABLE = "PLANTED_SLIP"


def code_of(number: int) -> int:
    """Odd, so that Triton specialises on none of them, and large, so that it can be found in compiled code."""
    return 7_000_001 + 2 * number


NONE = code_of(-1)


class Library:
    def __init__(self, modules: Sequence[str]) -> None:
        self.package = modules[0].partition(".")[0]
        spec = PathFinder.find_spec(self.package)
        if spec is None or not spec.submodule_search_locations:
            raise SystemExit(f"{self.package} is not installed")
        self.folder = Path(next(iter(spec.submodule_search_locations)))
        self.trees = {module: ast.parse((self.folder.parent / _file(module)).read_text()) for module in modules}
        self.places = [place for module, tree in self.trees.items() for place in places_in(module, tree)]

    def draw(self, count: int, seed: int) -> list[Place]:
        return random.Random(seed).sample(self.places, min(count, len(self.places)))

    def plant(self, slips: Sequence[Place], folder: Path) -> None:
        """`folder` then belongs first on PYTHONPATH. The trees are changed, so a library is planted once."""
        shutil.copytree(self.folder, folder / self.package, copy_function=os.symlink, ignore=_caches)
        kernels = {function.name for tree in self.trees.values() for function in jit_functions(tree)}
        for module, tree in self.trees.items():
            planter = _Planter(slips, kernels)
            for function in jit_functions(tree):
                planter.visit(function)
                function.args.args.append(ast.arg("SLIP"))
                function.args.defaults.append(ast.Name("_SLIP"))
            start = 1 + max(index for index, node in enumerate(tree.body) if isinstance(node, ast.ImportFrom))
            tree.body[start:start] = ast.parse(f"import os\n_SLIP = int(os.environ[{VARIABLE!r}])").body
            path = folder / _file(module)
            path.unlink()
            path.write_text(ast.unparse(tree))


def _file(module: str) -> str:
    return module.replace(".", "/") + ".py"


def _caches(_: str, names: list[str]) -> list[str]:
    return [name for name in names if name == "__pycache__"]


class _Planter(ast.NodeTransformer):
    def __init__(self, slips: Sequence[Place], kernels: set[str]) -> None:
        self.slips = slips
        self.kernels = kernels

    def visit(self, node: ast.AST) -> ast.AST:
        original = node
        node = self.generic_visit(node)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in self.kernels:
            node.keywords.append(ast.keyword("SLIP", ast.Name("SLIP")))
        for number, slip in enumerate(self.slips):
            if slip.node is original:
                choice = f"tl.where(SLIP == {code_of(number)}, {slip.wrong}, {ast.unparse(node)})"
                node = ast.parse(choice, mode="eval").body
        return node


def compiled_in(cache: Path, numbers: Iterable[int]) -> set[int]:
    """The slips that some kernel in a Triton cache holds. The others lie under options that no call has set."""
    left = set(numbers)
    found = set()
    for path in cache.glob("*/*.ttir"):
        text = path.read_text()
        found |= {number for number in left - found if f" {code_of(number)} " in text}
    return found
