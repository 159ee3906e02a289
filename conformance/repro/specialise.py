"""Turns a function into short source code for one set of arguments, by folding constants and dropping dead branches.

Scripts are made from the suite's own functions in this way, so they cannot drift from what the suite does.
"""

import ast
import inspect
import math
import textwrap
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from attn_conformance.cases.tensors import TENSOR_OPTIONS

_PURE = {"math": math, **{f.__name__: f for f in (abs, bool, int, len, max, min, sum)}}
_UNKNOWN = object()


def _is_literal(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_literal, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, bool | int | str | torch.dtype)


def specialise(function: Any, constants: Mapping[str, object]) -> ast.FunctionDef:
    """`function` without annotations, docstrings, or the parameters that `constants` fixes."""
    (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    stores = Counter(n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    stores.update(node.arg for node in ast.walk(tree) if isinstance(node, ast.arg))
    shared = {name: value for name, value in vars(inspect.getmodule(function)).items() if name.isupper()}
    return _Folder({**_PURE, **shared, **constants}, stores, set(constants)).visit(tree)


class _Folder(ast.NodeTransformer):
    def __init__(self, known: dict[str, object], stores: Counter[str], fixed: set[str]) -> None:
        self.known, self.stores, self.fixed = known, stores, fixed

    def value(self, node: ast.expr) -> Any:
        if not all(name.id in self.known for name in ast.walk(node) if isinstance(name, ast.Name)):
            return _UNKNOWN
        try:
            return eval(ast.unparse(node), dict(self.known))
        except Exception:
            return _UNKNOWN

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and not isinstance(getattr(node, "ctx", None), ast.Store):
            foldable = not isinstance(node, ast.Starred | ast.Slice | ast.FormattedValue)
            if foldable and _is_literal(value := self.value(node)):
                return ast.parse(repr(value), mode="eval").body
        return super().visit(node)

    def statements(self, body: list[ast.stmt]) -> list[ast.stmt]:
        kept: list[ast.stmt] = []
        for statement in body:
            result = self.visit(statement)
            kept += result if isinstance(result, list) else [result] if result else []
            if kept and isinstance(kept[-1], ast.Return):
                break
        return kept

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        arguments = node.args
        for argument in ast.walk(arguments):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        arguments.args = [argument for argument in arguments.args if argument.arg not in self.fixed]
        pairs = [p for p in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if p[0].arg not in self.fixed]
        arguments.kwonlyargs, arguments.kw_defaults = [p[0] for p in pairs], [p[1] for p in pairs]
        node.returns, node.body = None, self.statements(node.body)
        return node

    def visit_Expr(self, node: ast.Expr) -> Any:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_If(self, node: ast.If) -> Any:
        node.test = self.test(node.test)
        if (truth := self.value(node.test)) is _UNKNOWN:
            node.body, node.orelse = self.statements(node.body), self.statements(node.orelse)
            return node
        return self.statements(node.body if truth else node.orelse)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        node.test = self.test(node.test)
        truth = self.value(node.test)
        return self.generic_visit(node) if truth is _UNKNOWN else self.visit(node.body if truth else node.orelse)

    def test(self, node: ast.expr) -> ast.expr:
        """Settles what it can of `a and b`, and of `x is None` for a parameter that was given."""
        name, _, comparison = ast.unparse(node).partition(" ")
        if name in TENSOR_OPTIONS and name not in self.known and comparison in ("is None", "is not None"):
            return ast.Constant(comparison == "is not None")
        if not isinstance(node, ast.BoolOp):
            return self.visit(node)
        decisive, rest = isinstance(node.op, ast.Or), []
        for operand in map(self.test, node.values):
            if (truth := self.value(operand)) is _UNKNOWN:
                rest.append(operand)
            elif bool(truth) == decisive:
                return ast.Constant(decisive)
        return ast.BoolOp(node.op, rest) if len(rest) > 1 else rest[0] if rest else ast.Constant(not decisive)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        assert node.value is not None
        return self.visit(ast.Assign([node.target], node.value, lineno=0))

    def visit_Assign(self, node: ast.Assign) -> Any:
        node.value, (target,) = self.visit(node.value), node.targets
        names = target.elts if isinstance(target, ast.Tuple) else [target]
        written = (
            node.value.elts if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple) else [node.value]
        )
        if len(names) == len(written) and all(isinstance(n, ast.Name) and self.stores[n.id] == 1 for n in names):
            values = [eval(ast.unparse(x), {"torch": torch}) if _is_dtype(x) else self.value(x) for x in written]
            if all(map(_is_literal, values)):
                self.known.update(zip((ast.unparse(name) for name in names), values, strict=True))
                return None
        node.targets = [self.visit(target)]
        return node


def _is_dtype(node: ast.expr) -> bool:
    return ast.unparse(node) in ("torch.float32", "torch.float16", "torch.bfloat16")
