"""Edits the source of a user's module so that it runs without this package. Their comments and layout stay."""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator
from textwrap import indent

from attn_conformance.repro import stand_ins

PACKAGE = __name__.partition(".")[0]
REGISTRY = "KERNELS_BY_NAME"
_STAND_INS = ("kernel", "Unsupported", "reference_attention", "merge_states")
_LOOKS_NAMES_UP = re.compile(r"\b(globals|locals|vars|eval|exec)\(|sys\.modules")
_MAKES_A_PATH = re.compile(r"(pathlib\.)?Path|os\.path\.\w+|.*\.resolve")

Edit = tuple[int, int, str]  # the first and last line, and what takes their place


def trimmed(source: str, function: str | None = None) -> str:
    """`function` is the one name that is wanted of the module, so that what it does not need can go."""
    if _shares_lines(source):
        source = ast.unparse(ast.parse(source))
    tree = ast.parse(source)
    source = _edited(source, _removals(tree, [*filter(_is_for_its_folder, tree.body)]))
    if function:
        source = _edited(source, _declarations(ast.parse(source)))
        if not _LOOKS_NAMES_UP.search(source):
            tree = ast.parse(source)
            source = _edited(source, _removals(tree, _unneeded(tree, function)))
    return _edited(source, _our_imports(ast.parse(source))).strip("\n")


def names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _shares_lines(source: str) -> bool:
    """Edits take whole lines, so they cannot part `a; b` or `try: import x`."""
    tree = ast.parse(source)
    lines = source.split("\n")
    for node in (*tree.body, *filter(_is_our_import, ast.walk(tree))):
        assert isinstance(node, ast.stmt) and node.end_lineno
        before = lines[node.lineno - 1].encode()[: node.col_offset]
        if before.strip() or lines[node.end_lineno - 1].encode()[node.end_col_offset :].lstrip().startswith(b";"):
            return True
    return False


def _edited(source: str, edits: Iterable[Edit]) -> str:
    lines = source.split("\n")
    for first, last, text in sorted(edits, reverse=True):
        lines[first - 1 : last] = text.split("\n") if text else []
    return "\n".join(lines)


def _removals(tree: ast.Module, nodes: list[ast.stmt]) -> Iterator[Edit]:
    """Each with the comments and blank lines above it."""
    ends = [0, *(node.end_lineno or 0 for node in tree.body)]
    return ((ends[n] + 1, ends[n + 1], "") for n, node in enumerate(tree.body) if node in nodes)


def _is_for_its_folder(node: ast.stmt) -> bool:
    """A block for running the module as a program, or a line that makes its neighbours importable."""
    if isinstance(node, ast.If):
        return not node.orelse and ast.unparse(node.test) in ("__name__ == '__main__'", "'__main__' == __name__")
    return isinstance(node, ast.Expr) and ast.unparse(node).startswith("sys.path.") and "__file__" in names_in(node)


def _is_our_import(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        return not node.level and (node.module or "").partition(".")[0] == PACKAGE
    return isinstance(node, ast.Import) and any(alias.name == PACKAGE for alias in node.names)


def _declarations(tree: ast.Module) -> Iterator[Edit]:
    """`@kernel` returns the function unchanged, so a caller who knows the function's name can do without."""
    spellings = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and _is_our_import(node):
            spellings |= {alias.asname or "kernel" for alias in node.names if alias.name in ("kernel", "*")}
        elif isinstance(node, ast.Import):
            spellings |= {f"{alias.asname or PACKAGE}.kernel" for alias in node.names if alias.name == PACKAGE}
    for node in tree.body:
        for use in [node.value] if isinstance(node, ast.Expr) else getattr(node, "decorator_list", []):
            if ast.unparse(use).partition("(")[0] in spellings:
                yield use.lineno, use.end_lineno or use.lineno, ""


def _unneeded(tree: ast.Module, function: str) -> list[ast.stmt]:
    spare = {node: name for node in tree.body if (name := _only_defines(node))}
    needed = {function}.union(*(names_in(node) for node in tree.body if node not in spare))
    while reached := [node for node, name in spare.items() if name in needed]:
        needed.update(*map(names_in, reached))
        spare = {node: name for node, name in spare.items() if node not in reached}
    return [*spare]


def _only_defines(node: ast.stmt) -> str | None:
    """The name that the statement defines, if it does nothing else."""
    if isinstance(node, ast.FunctionDef) and not node.decorator_list:
        return node.name
    if isinstance(node, ast.Assign) and len(node.targets) == 1 and isinstance(node.targets[0], ast.Name):
        calls = (ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call))
        return node.targets[0].id if all(map(_MAKES_A_PATH.fullmatch, calls)) else None
    return None


def _our_imports(tree: ast.Module) -> Iterator[Edit]:
    notes = (getattr(node, field, None) for node in ast.walk(tree) for field in ("annotation", "returns"))
    annotating = {each for note in notes if note for each in ast.walk(note)}
    mentioned = names_in(tree)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in annotating}
    for node in ast.walk(tree):
        if not (isinstance(node, ast.Import | ast.ImportFrom) and _is_our_import(node)):
            continue
        parts = []
        for alias in map(ast.alias, _STAND_INS) if node.names[0].name == "*" else node.names:
            name = alias.asname or alias.name
            spelt = ast.unparse(alias)
            if isinstance(node, ast.Import) and alias.name != PACKAGE:
                parts.append(f"import {spelt}")
            elif name not in mentioned:
                continue
            elif isinstance(node, ast.Import):
                parts.append(_package_stand_in(name, tree) or f"import {spelt}")
            elif alias.name in _STAND_INS:
                parts.append(_stand_in(alias.name, name))
            else:
                parts.append(f"from {node.module} import {spelt}" if name in used else f"{name} = object")
        text = "".join(f"\n{part}\n\n" if "\n" in part else f"{part}\n" for part in parts).removesuffix("\n")
        padding = " " * node.col_offset
        yield node.lineno, node.end_lineno or node.lineno, indent(text or "pass" * bool(padding), padding)


def _stand_in(ours: str, name: str) -> str:
    source = inspect.getsource(getattr(stand_ins, ours)).replace(f" {ours}(", f" {name}(", 1)
    source = re.sub(r": Any = ", "=", source.replace(": str = ", "="))
    return re.sub(r": Any\b| -> Any", "", source).rstrip()


def _package_stand_in(name: str, tree: ast.Module) -> str | None:
    """For `import attn_conformance`: a class whose attributes are those that the module takes from it."""
    taken = {
        node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and ast.unparse(node.value) == name
    }
    if not taken or taken - {*_STAND_INS}:
        return None
    return f"class {name}:\n" + indent("\n\n".join(_stand_in(each, each) for each in sorted(taken)), "    ")
