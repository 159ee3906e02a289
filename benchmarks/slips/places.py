"""Finds the places in a Triton kernel where a small slip could be made, and spells each slip."""

import ast
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_OTHER_EQUALITY = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
# How to move the bound by one the other way than a change of its equality does.
_AWAY_FROM_EQUALITY = {ast.Lt: ast.Sub, ast.LtE: ast.Add, ast.Gt: ast.Add, ast.GtE: ast.Sub}
_MINUS_INFINITY = ("float('-inf')", "-float('inf')")
# What kernels write in its place. Each is far below any ordinary logit.
_FINITE_STAND_IN = "-50000.0"


class Place(NamedTuple):
    module: str
    function: str
    kind: str
    node: ast.expr
    right: str  # its source
    wrong: str  # the same, with the slip in it

    def __str__(self) -> str:
        return f"{self.module.rpartition('.')[2]}:{self.node.lineno} {self.kind}: {self.right} -> {self.wrong}"


# Gives the kind and the spelling of each slip in an expression. It is told which names vary at run time.
Slips = Callable[[ast.expr, set[str]], Iterator[tuple[str, str]]]


def jit_functions(tree: ast.Module) -> list[ast.FunctionDef]:
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return [each for each in functions if any("triton.jit" in ast.unparse(d) for d in each.decorator_list)]


def places_in(module: str, tree: ast.Module, slips_of: Slips) -> Iterator[Place]:
    for function in jit_functions(tree):
        at_run_time = _run_time_names(function)
        for statement in function.body:
            for node in _expressions(statement):
                for kind, wrong in slips_of(node, at_run_time):
                    yield Place(module, function.name, kind, node, ast.unparse(node), wrong)


def _expressions(node: ast.AST) -> Iterator[ast.expr]:
    """Without those of a search loop, where a slip would hang the device, and those that must be constants."""
    if isinstance(node, ast.While) or _is_constant_declaration(node):
        return
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("tl.full", "tl.static_assert", "tl.arange"):
        return
    if isinstance(node, ast.expr):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from _expressions(child)


def _is_constant_declaration(node: ast.AST) -> bool:
    return isinstance(node, ast.AnnAssign) and _is_constexpr(node.annotation)


def _is_constexpr(annotation: ast.expr | None) -> bool:
    return annotation is not None and "constexpr" in ast.unparse(annotation)


def _run_time_names(function: ast.FunctionDef) -> set[str]:
    """The parameters that are no constants, and all that is worked out from them or from the program's id."""
    names = {arg.arg for arg in function.args.args if not _is_constexpr(arg.annotation)}
    assignments = [node for node in ast.walk(function) if isinstance(node, ast.Assign | ast.For)]
    for node in sorted(assignments, key=lambda each: each.lineno):
        value, targets = (node.iter, [node.target]) if isinstance(node, ast.For) else (node.value, node.targets)
        if _varies(value, names):
            names.update(name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name))
    return names


def _varies(node: ast.expr, at_run_time: set[str]) -> bool:
    source = ast.unparse(node)
    if re.search(r"tl\.(program_id|arange|load)\(", source):
        return True
    return any(isinstance(name, ast.Name) and name.id in at_run_time for name in ast.walk(node))


def _slips_of_bounds(node: ast.expr, at_run_time: set[str]) -> Iterator[tuple[str, str]]:
    source = ast.unparse(node)
    if source in _MINUS_INFINITY:
        yield "finite -inf", _FINITE_STAND_IN
    if not _varies(node, at_run_time):
        return
    if isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _OTHER_EQUALITY:
        other = _OTHER_EQUALITY[type(node.ops[0])]()
        yield "equality", ast.unparse(ast.Compare(node.left, [other], node.comparators))
    elif isinstance(node, ast.BinOp):
        yield from _slips_of_operator(node, at_run_time)
    elif isinstance(node, ast.Call) and len(node.args) == 2:
        first, second = map(ast.unparse, node.args)
        name = ast.unparse(node.func).removeprefix("tl.")
        if name in ("minimum", "maximum", "min", "max") and ast.unparse(node.func) not in ("tl.min", "tl.max"):
            yield from (("min or max", argument) for argument in (first, second))
        elif name.startswith("cdiv"):
            yield "rounds down", f"({first}) // ({second})"


def _slips_of_operator(node: ast.BinOp, at_run_time: set[str]) -> Iterator[tuple[str, str]]:
    left = ast.unparse(node.left)
    right = ast.unparse(node.right)
    if isinstance(node.op, ast.Add | ast.Sub) and right == "1":
        yield "drops 1", left
    elif isinstance(node.op, ast.BitAnd):
        yield from (("drops a condition", side) for side in (left, right))
    elif isinstance(node.op, ast.Mult) and _is_stride(node.right):
        # Both forms must have one type, so the product is cut to 32 bits where a dropped cast would have left it so.
        if "int64" in left or (re.search(r"block|page|loc|idx|index", left) and "head" not in left):
            yield "32-bit offset", f"({ast.unparse(node)}).to(tl.int32)"
        if twin := _twin_stride(right, at_run_time):
            yield "swapped strides", f"({left}) * {twin}"


def _is_stride(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and "stride" in node.id


def _twin_stride(name: str, at_run_time: set[str]) -> str | None:
    """The same stride of the tensor that is most easily taken for this one: K for V, or Q for the output."""
    for first, second in (("k", "v"), ("q", "o"), ("query", "output")):
        for own, other in ((first, second), (second, first)):
            twin = re.sub(rf"(^|_){own}(?=_|bs$|h$)", rf"\g<1>{other}", name)
            if twin != name and twin in at_run_time:
                return twin
    return None


def _slips_of_arithmetic(node: ast.expr, at_run_time: set[str]) -> Iterator[tuple[str, str]]:
    """None of these is also a slip of bounds."""
    if not _varies(node, at_run_time):
        return
    match node:
        case ast.Compare(left, [operator], [right]) if type(operator) in _AWAY_FROM_EQUALITY:
            moved = ast.BinOp(right, _AWAY_FROM_EQUALITY[type(operator)](), ast.Constant(1))
            yield "off by one", ast.unparse(ast.Compare(left, [operator], [moved]))
        case ast.BinOp(left, ast.FloorDiv(), right):
            yield "rounds up", f"tl.cdiv({ast.unparse(left)}, {ast.unparse(right)})"
        case ast.BinOp(left, ast.Add() | ast.Sub(), right) if _varies(right, at_run_time):
            yield "drops a term", ast.unparse(left)
        case ast.BinOp(left, ast.Mult() | ast.Div(), right) if _varies(right, at_run_time) and not _is_stride(right):
            yield "drops a factor", ast.unparse(left)
        case ast.Call(function, [_, usual, _]) if ast.unparse(function) == "tl.where":
            yield "drops a guard", ast.unparse(usual)


# A set whose survivors have been studied can give no fresh draw, so a new kind of slip belongs in a new set.
SETS: dict[str, Slips] = {"bounds": _slips_of_bounds, "arithmetic": _slips_of_arithmetic}
