"""Writes the script: the case's tensors, the adapter's own call, a float64 reference, and one assertion."""

import ast
import inspect
from dataclasses import dataclass, field
from itertools import accumulate
from types import ModuleType
from typing import Any

from attn_conformance.backends import storage
from attn_conformance.backends.base import Backend
from attn_conformance.backends.call import cache_plan
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import Case, noise, tensors
from attn_conformance.cases.words import InputError
from attn_conformance.repro.reference import reference
from attn_conformance.repro.specialise import specialise

_TENSOR_OPTIONS = ("mask", "bias", "alibi_slopes", "sinks")


@dataclass(frozen=True)
class Fault:
    """What a script is to look at."""

    title: str = ""
    # The results to compare, each with its tolerance. Those that the backend lacks are passed over.
    tolerances: dict[str, float] = field(default_factory=dict)
    index: tuple[int, ...] = ()  # one element; with none, the whole result
    rms: bool = False
    step: str = ""  # which of the case's calls
    probe: tuple[int, int] | None = None
    part: int | None = None


def script(backend: Backend, source: str, case: Case, fault: Fault) -> str:
    if not isinstance(backend, Kernel):
        raise InputError(f"{backend.name} subclasses Backend; a repro script needs a @kernel function")
    return _Writer(backend, source, case, fault).text()


class _Writer:
    def __init__(self, backend: Kernel, source: str, case: Case, fault: Fault) -> None:
        self.backend, self.source, self.whole, self.fault = backend, source, case, fault
        self.case = case if fault.part is None else list(tensors.parts(tensors.build(case)))[fault.part].case
        self.imports = {"import math", "import numpy as np", "import torch"}
        self.definitions: dict[str, str] = {}
        self.device = backend.device or "cuda' if torch.cuda.is_available() else 'cpu"
        given = (self.case.mask, self.case.bias, self.case.alibi, self.case.sinks)
        self.given = [name for name, on in zip(_TENSOR_OPTIONS, given, strict=True) if on]
        self.absent = dict.fromkeys(set(_TENSOR_OPTIONS) - set(self.given))
        self.names = [name for name in fault.tolerances if "d" not in name or backend.differentiates(case)]

    def text(self) -> str:
        body = [*self._inputs(), *(self._merge() if self.backend.layout == "states" else self._call()), *self._checks()]
        library = self.backend.about.library
        version = ""
        if library:
            self.imports.add(f"import {library.module}")
            version = f", '{library.name}', getattr({library.module.partition('.')[0]}, '__version__', '')"
            version = "" if library.name == "torch" else version
        head = [f'"""{self.backend.name} on {self.whole}{self.fault.title and ": "}{self.fault.title}"""']
        head += sorted(self.imports, key=lambda line: (line.startswith("from"), line))
        head.append(f"print('torch', torch.__version__{version})")
        return "\n\n".join(["\n".join(head), *self.definitions.values(), "\n".join(body)]) + "\n"

    def define(self, function: Any, constants: dict[str, Any] | None = None) -> str:
        """Adds a function to the script, with everything of ours that it uses."""
        name = function.__name__
        if name not in self.definitions:
            self.definitions[name] = ""
            tree = specialise(function, constants or {})
            self._define_globals(tree, function)
            del self.definitions[name]
            self.definitions[name] = ast.unparse(ast.fix_missing_locations(tree)).replace("\n\n", "\n")
        return name

    def _define_globals(self, tree: ast.AST, function: Any) -> None:
        scope = vars(inspect.getmodule(function))
        for name in dict.fromkeys(node.id for node in ast.walk(tree) if isinstance(node, ast.Name)):
            value = noise.noise if name == "noise" else scope.get(name)
            if isinstance(value, ModuleType):
                self.imports.add(f"import {value.__name__}" + ("" if value.__name__ == name else f" as {name}"))
            elif callable(value) and value.__module__.startswith("attn_conformance") and name != "Inputs":
                self.define(value)
            elif callable(value) and not value.__module__.startswith("attn_conformance"):
                self.imports.add(f"from {value.__module__} import {name}")

    def _inline(self, function: Any, constants: dict[str, Any]) -> list[str]:
        """A function's statements, without its return."""
        tree = specialise(function, constants)
        tree.body = [_InlinePatterns().visit(statement) for statement in tree.body[:-1]]
        self._define_globals(tree, function)
        return [ast.unparse(ast.fix_missing_locations(statement)) for statement in tree.body]

    def _inputs(self) -> list[str]:
        lines = [line for line in self._inline(tensors.build, {"case": self.whole}) if not line.endswith("= None")]
        if not any(name.endswith("_lse") for name in self.names):
            lines = [line for line in lines if not line.startswith("dlse")]
        if self.fault.part is not None:
            assert self.whole.parts is not None
            stop, batch = sum(self.whole.parts[: self.fault.part + 1]), self.whole.batch
            keys = f"{stop - self.case.kv[0]}:{stop}"
            lines.append(
                f"k, v = (x.unflatten(0, ({batch}, {self.whole.kv[0]}))[:, {keys}].flatten(0, 1) for x in (k, v))"
            )
            lines += [f"{name} = {name}[..., {keys}].contiguous()" for name in ("mask", "bias") if name in self.given]
        if self.fault.probe:
            start, stop = self.fault.probe
            lines += self._inline(
                tensors.equal_logits, {"case": self.case, "start": start, "stop": stop, **self.absent}
            )
        return lines

    def _call(self) -> list[str]:
        case, backend, step = self.case, self.backend, self.fault.step
        fill = repr(tensors.poison_value(case)) if step == "gaps" else "0.0"
        fill = f"math.{fill}" if fill in ("nan", "inf") else fill
        lines, shapes = (
            [],
            [
                [n, h, d]
                for n, h, d in (
                    (case.q, case.heads, case.d),
                    (case.kv, case.kv_heads, case.d),
                    (case.kv, case.kv_heads, case.dv),
                    (case.q, case.heads, case.dv),
                )
            ],
        )
        names = ["q", "k", "v", "dout"]
        if step == "neighbours":
            odd = f"{self.define(tensors.in_odd_sequence)}({case.kv})[:, None, None]"
            names[1:3] = (f"{x}.masked_fill({odd}, float('{tensors.poison_value(case)}'))" for x in "kv")
        options = self._options()
        laid = []
        for slot, (name, (lengths, heads, d)) in enumerate(zip(names, shapes, strict=True)):
            shape: tuple[int, ...] = (sum(lengths), heads, d)  # type: ignore[arg-type, assignment]
            if backend.layout in ("bshd", "bhsd"):
                shape = (case.batch, lengths[0], heads, d)  # type: ignore[index, assignment]
                name = f"{name}.view{shape}"
                if backend.layout == "bhsd":
                    name, shape = f"{name}.transpose(1, 2).contiguous()", (shape[0], shape[2], shape[1], shape[3])
            elif backend.layout != "varlen" and slot in (1, 2):
                _, pages, page = cache_plan(backend, case)
                name, shape = (
                    f"{self.define(storage.scatter)}({name}, where, {pages}, {page}, {fill})",
                    (pages, page, *shape[1:]),
                )
                if case.fp8:
                    name = f"({name} / {(tensors.K_SCALE, tensors.V_SCALE)[slot - 1]}).to(torch.float8_e4m3fn)"
            name = f"{name}.to(device, copy=True)"
            if case.views[slot] != "plain" and (slot < 3 or {"dq", "dk", "dv"} & {*self.names}):
                strides, offset = storage.geometry(shape, case.views[slot], -3 if backend.layout == "bhsd" else -2)
                name = f"{self.define(storage.strided)}({name}, {strides}, {offset}, {fill})"
            laid.append(name)
        lines.append(f"device = '{self.device}'")
        if backend.layout in ("paged", "cache"):
            table, _, page = cache_plan(backend, case)
            lines.append(f"table = {table}")
            lines.append(f"where = {self.define(storage.slots)}(table, {case.kv}, {page})")
        backward = backend.differentiates(case)
        lines.append(f"args = [{', '.join(laid[:3])}]")
        if backward:
            lines.append("args = [x.requires_grad_() for x in args]")
        if step == "changed":
            lines.append("before = [x.detach().clone() for x in args]")
        if step == "refill":
            lines.append(
                "[torch.full((2**n,), math.nan, device=device) for n in range(7, 23) for _ in range(8)]  # freed at once"
            )
        call = self._function(options)
        lines.append(f"answer = [{call} for _ in range(9)][-1]" if step == "repeat" else f"answer = {call}")
        lines.append("out, lse = answer if isinstance(answer, tuple) else (answer, None)")
        pack = {"bshd": "{}.flatten(0, 1)", "bhsd": "{}.transpose(1, 2).flatten(0, 1)"}.get(backend.layout, "{}")
        gather = "{}.flatten(0, 1)[where]" if backend.layout in ("paged", "cache") else pack
        self.got = {"out": pack.format("out"), "lse": f"{self._natural('lse')}.mT.flatten(0, -2)[..., None]"}
        for suffix, result, upstream in (
            ("", "out", laid[3]),
            (
                "_lse",
                self._natural("lse"),
                "dlse.to(device).double()"
                + (f".view({case.batch}, {case.q[0]}, {case.heads})" if pack != "{}" else "")
                + ".mT",
            ),
        ):
            if wanted := [name for name in (f"dq{suffix}", f"dk{suffix}", f"dv{suffix}") if name in self.names]:
                lines.append(f"grads = torch.autograd.grad({result}, args, {upstream}, materialize_grads=True)")
                self.got |= {n: (pack if n[1] == "q" else gather).format(f"grads[{'qkv'.index(n[1])}]") for n in wanted}
        return lines

    def _natural(self, lse: str) -> str:
        return f"({lse}.double() * math.log(2))" if self.backend.lse_base == "2" else f"{lse}.double()"

    def _options(self) -> dict[str, Any]:
        """Every keyword: as a constant, or as the source of a tensor."""
        case = self.case

        def integers(values: object) -> _Source:
            return _Source(f"torch.tensor({values}, dtype=torch.int32, device=device)")

        return {
            **{name: getattr(case, name) for name in ("causal", "align", "window", "softcap", "splits")},
            **{name: _Source(f"{name}.to(device)") if name in self.given else None for name in _TENSOR_OPTIONS},
            "scale": case.softmax_scale,
            "k_scale": tensors.K_SCALE if case.fp8 else None,
            "v_scale": tensors.V_SCALE if case.fp8 else None,
            "max_seqlen_q": max(case.q),
            "max_seqlen_k": max(case.kv),
            "cu_seqlens_q": integers([0, *accumulate(case.q)]),
            "cu_seqlens_k": integers([0, *accumulate(case.kv)]),
            "kv_lens": integers(list(case.kv)),
            "block_table": integers("table"),
        }

    def _function(self, options: dict[str, Any]) -> str:
        backend = self.backend
        keywords = {name: options[name] for name in backend.keywords} | dict(backend.fixed)
        if backend.about.library:
            name = self.define(backend.function, {n: x for n, x in keywords.items() if not isinstance(x, _Source)})
            keywords = {n: x for n, x in keywords.items() if isinstance(x, _Source)}
        else:
            self.imports.add("from attn_conformance.backends import discovery")
            name = f"next(b for b in discovery.load({self.source!r}) if b.name == {backend.name!r}).function"
        return f"{name}({', '.join(['*args', *(f'{n}={x!r}' for n, x in keywords.items())])})"

    def _merge(self) -> list[str]:
        """A merge op is given the right state of each part, from the reference with the other parts' keys hidden."""
        case, base = self.case, " / math.log(2)" if self.backend.lse_base == "2" else ""
        assert case.parts is not None
        self.absent.pop("mask", None)
        edges = [0, *accumulate(case.parts)]
        mask = "mask & " if "mask" in self.given else ""
        others = "".join(f", {name}={name}" for name in self.given if name not in ("mask", "sinks"))
        sinks = f", sinks=sinks - (0 if n == {len(case.parts) - 1} else math.inf)" if case.sinks else ""
        self.got = {"out": "out", "lse": f"{self._natural('lse')}.mT[..., None]"}
        lines = [
            f"device, part = '{self.device}', torch.bucketize(torch.arange({case.kv[0]}), torch.tensor({edges[1:]}), right=True)",
            f"states = [reference(q.double(), k.double(), v.double(), mask={mask}(part == n)[None, None, None]{others}{sinks}) for n in range({len(case.parts)})]",
            f"args = torch.stack([s[0] for s in states]).to(device, q.dtype), (torch.stack([s[1][..., 0] for s in states]){base}).float().to(device)",
            f"out, lse = {self._function({})}",
        ]
        if not mask:
            self.given.append("mask")
            lines.append(f"mask = torch.ones(1, 1, 1, {case.kv[0]}, dtype=torch.bool)")
        return lines

    def _checks(self) -> list[str]:
        fault = self.fault
        if fault.step == "changed":
            return ["assert all(torch.equal(x, y) for x, y in zip(args, before)), 'the call changed its inputs'"]
        self.define(reference, {"case": self.case, **self.absent})
        options = "".join(f", {name}={name}" for name in self.given)
        lines = ["leaves = [x.double().requires_grad_() for x in (q, k, v)]", f"right = reference(*leaves{options})"]
        for name in self.names:
            if name == "lse" and not self.backend.about.lse_layout and self.backend.about.library:
                continue
            want = {"out": "right[0]", "lse": "right[1]"}.get(name)
            if want is None:
                result = "right[1], leaves, dlse[..., None]" if name.endswith("_lse") else "right[0], leaves, dout"
                want = f"torch.autograd.grad({result}.double(), retain_graph=True, materialize_grads=True)[{'qkv'.index(name[1])}]"
            at, limit = f"[{', '.join(map(str, fault.index))}]" if fault.index else "", fault.tolerances[name]
            guard = "if lse is not None: " if name == "lse" and not fault.title else ""
            lines.append(f"{guard}got, want = {self.got[name]}.double().cpu(){at}.detach(), {want}{at}.detach()")
            if fault.rms:
                lines.append(
                    f"assert (got - want).nan_to_num(0).square().mean().sqrt() <= {limit:.3g}, '{name} has a systematic error'"
                )
            else:
                said = f"f'{name}{at}: expected {{want}}, got {{got}}'" if at else f"f'{name}: {{m}}'"
                lines.append(
                    f"{guard}torch.testing.assert_close(got, want, rtol=0, atol={min(limit, 1e30):.3g}, msg=lambda m: {said})"
                )
        return lines


class _Source(str):
    def __repr__(self) -> str:
        return str(self)


class _InlinePatterns(ast.NodeTransformer):
    """Replaces a call of `pattern` by the one branch that it takes."""

    def visit_Call(self, node: ast.Call) -> Any:
        if ast.unparse(node.func) != "pattern":
            return self.generic_visit(node)
        arguments = zip(inspect.signature(tensors.pattern).parameters, map(ast.literal_eval, node.args), strict=True)
        (only,) = specialise(tensors.pattern, dict(arguments)).body
        assert isinstance(only, ast.Return)
        return only.value
