"""Writes the script: the case's tensors, the adapter's own call, a float64 reference, and the assertion."""

from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

from attn_conformance.backends import storage
from attn_conformance.backends.base import Backend
from attn_conformance.backends.call import cache_plan, integer_options, plain_options
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import Case, tensors
from attn_conformance.cases.tensors import TENSOR_OPTIONS
from attn_conformance.cases.words import InputError
from attn_conformance.repro.program import Program
from attn_conformance.repro.reference import reference

_PACK = {"bshd": "{}.flatten(0, 1)", "bhsd": "{}.transpose(1, 2).flatten(0, 1)"}
_DIRTY_MEMORY = "[torch.full((2**n,), math.nan, device=device) for n in range(7, 23) for _ in range(8)]"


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
    return _Writer(backend, source, case, fault).write()


class _Writer(Program):
    def __init__(self, backend: Kernel, source: str, case: Case, fault: Fault) -> None:
        super().__init__()
        self.backend, self.source, self.whole, self.fault = backend, source, case, fault
        self.case = case if fault.part is None else list(tensors.parts(tensors.build(case)))[fault.part].case
        on = (self.case.mask, self.case.bias, self.case.alibi, self.case.sinks)
        self.given = [name for name, used in zip(TENSOR_OPTIONS, on, strict=True) if used]
        has_lse = backend.about.lse_layout or not backend.about.library
        self.names = [
            name
            for name in fault.tolerances
            if (backend.differentiates(case) or not name.startswith("d")) and (has_lse or "lse" not in name)
        ]
        self.paged = backend.layout in ("paged", "cache")
        self.lse = "(lse.double() * math.log(2))" if backend.lse_base == "2" else "lse.double()"
        self.got = {"out": _PACK.get(backend.layout, "{}").format("out")}
        self.got["lse"] = f"{self.lse}.mT.flatten(0, -2)[..., None]"

    @property
    def absent(self) -> dict[str, None]:
        return {name: None for name in TENSOR_OPTIONS if name not in self.given}

    def write(self) -> str:
        self._versions()
        self._inputs()
        if self.backend.layout == "states":
            self._merge_call()
        else:
            self._attention_call()
            self._gradients()
        self._assertions()
        return self.text(f"{self.backend.name} on {self.whole}{self.fault.title and ': '}{self.fault.title}")

    def _versions(self) -> None:
        library, shown = self.backend.about.library, "'torch', torch.__version__"
        if library and library.distributions and library.module != library.name:
            self.imports.add("from importlib.metadata import distributions")
            names = [name.replace("_", "-") for name in library.distributions]
            shown += f", {{d.name: d.version for d in distributions() if d.name.replace('_', '-') in {names}}}"
        elif library and library.name != "torch":
            self.imports.add(f"import {(package := library.module.partition('.')[0])}")
            shown += f", '{package}', {package}.__version__"
        device = repr(self.backend.device) if self.backend.device else "'cuda' if torch.cuda.is_available() else 'cpu'"
        self.lines += [f"print({shown})", f"device = {device}"]

    def _inputs(self) -> None:
        unused = () if any(name.endswith("_lse") for name in self.names) else ("dlse",)
        self.lines += [line for line in self.inline(tensors.build, {"case": self.whole}) if not line.startswith(unused)]
        self.lines = [line for line in self.lines if not line.endswith("= None")]
        if self.fault.part is not None and self.whole.parts:
            stop = sum(self.whole.parts[: self.fault.part + 1])
            keys, shape = f"{stop - self.case.kv[0]}:{stop}", (self.whole.batch, self.whole.kv[0])
            self.lines.append(f"k, v = (x.unflatten(0, {shape})[:, {keys}].flatten(0, 1) for x in (k, v))")
            self.lines += [f"{x} = {x}[..., {keys}].contiguous()" for x in ("mask", "bias") if x in self.given]
        if self.fault.probe:
            keys_probed = dict(zip(("start", "stop"), self.fault.probe, strict=True))
            self.lines += self.inline(tensors.equal_logits, {"case": self.case, **keys_probed, **self.absent})

    def _laid_out(self, slot: int) -> str:
        """The source of q, k, v or dout as the kernel receives it."""
        case, layout, step = self.case, self.backend.layout, self.fault.step
        x, is_kv = ("q", "k", "v", "dout")[slot], slot in (1, 2)
        lengths, heads = (case.kv, case.kv_heads) if is_kv else (case.q, case.heads)
        shape: tuple[int, ...] = (sum(lengths), heads, case.d if slot < 2 else case.dv)
        poison = f"float('{tensors.poison_value(case)}')"
        fill = poison if step == "gaps" else "0.0"
        if step == "neighbours" and is_kv:
            x = f"{x}.masked_fill({self.define(tensors.in_odd_sequence)}({case.kv})[:, None, None], {poison})"
        if layout in _PACK:
            shape = (case.batch, lengths[0], *shape[1:])
            x = f"{x}.view{shape}"
        if layout == "bhsd":
            x, shape = (
                f"{x}.transpose(1, 2).clone(memory_format=torch.contiguous_format)",
                (shape[0], shape[2], shape[1], shape[3]),
            )
        if self.paged and is_kv:
            _, pages, page = cache_plan(self.backend, case)
            x, shape = f"{self.define(storage.scatter)}({x}, where, {pages}, {page}, {fill})", (pages, page, *shape[1:])
        if case.fp8 and is_kv:
            x = f"({x} / {tensors.K_SCALE if slot == 1 else tensors.V_SCALE}).to(torch.float8_e4m3fn)"
        x = f"{x}.to(device, copy=True)"
        if case.views[slot] == "plain":
            return x
        strides, offset = storage.geometry(shape, case.views[slot], -3 if layout == "bhsd" else -2)
        return f"{self.define(storage.strided)}({x}, {strides}, {offset}, {fill})"

    def _attention_call(self) -> None:
        case, step = self.case, self.fault.step
        integers = {name: str(values) for name, values in integer_options(self.backend, case).items()}
        if self.paged:
            page = cache_plan(self.backend, case)[2]
            self.lines.append(f"table = {integers['block_table']}")
            self.lines.append(f"where = {self.define(storage.slots)}(table, {case.kv}, {page})")
            integers["block_table"] = "table"
        args = f"[{', '.join(map(self._laid_out, range(3)))}]"
        self.lines.append(
            f"args = [x.requires_grad_() for x in {args}]" if self.backend.differentiates(case) else f"args = {args}"
        )
        if step == "refill":
            self.lines.append(f"{_DIRTY_MEMORY}  # leaves NaN in free memory")
        sources = {name: f"torch.tensor({values}, device=device).int()" for name, values in integers.items()}
        sources |= {name: f"{name}.to(device)" for name in self.given}
        if step == "changed":
            self.lines.append(f"given = [*args, {', '.join(sources.values())}]")
            self.lines.append("before = [x.detach().clone() for x in given]")
            sources = {name: f"given[{place}]" for place, name in enumerate(sources, 3)}
        call = self._call(plain_options(case) | self.absent, sources)
        self.lines.append(f"answer = [{call} for _ in range(9)][-1]" if step == "repeat" else f"answer = {call}")
        self.lines.append("out, lse = answer if isinstance(answer, (tuple, list)) else (answer, None)")

    def _call(self, constants: dict[str, Any], sources: dict[str, str]) -> str:
        backend = self.backend
        constants = {name: x for name, x in constants.items() if name in backend.keywords}
        sources = {name: x for name, x in sources.items() if name in backend.keywords}
        if backend.about.library:
            bound = partial(backend.function)
            function = self.define(bound.func, constants | bound.keywords)
        else:  # a user's function may lean on anything in its file, so it is loaded and not copied
            self.imports.add("from attn_conformance.backends import discovery")
            function = f"next(b for b in discovery.load({self.source!r}) if b.name == {backend.name!r}).function"
            sources |= {name: repr(x) for name, x in constants.items()}
        return f"{function}({', '.join(['*args', *(f'{name}={x}' for name, x in sources.items())])})"

    def _gradients(self) -> None:
        case, pack = self.case, _PACK.get(self.backend.layout, "{}")
        wanted = [name for name in self.names if name.startswith("d")]
        if not wanted:
            return
        if wanted[0].endswith("_lse"):
            shape = f".view({case.batch}, {case.q[0]}, {case.heads})" if self.backend.layout in _PACK else ""
            loss = f"{self.lse}, args, dlse.to(device).double(){shape}.mT"
        else:
            loss = f"out, args, {self._laid_out(3)}"
        self.lines.append(f"grads = torch.autograd.grad({loss}, materialize_grads=True)")
        for name in wanted:
            unpack = "{}.flatten(0, 1)[where]" if self.paged and name[1] != "q" else pack
            self.got[name] = unpack.format(f"grads[{'qkv'.index(name[1])}]")

    def _merge_call(self) -> None:
        """A merge op is given the right state of each part: the reference, with the other parts' keys hidden."""
        case, parts = self.case, self.case.parts or ()
        if "mask" not in self.given:
            self.given.append("mask")
            self.lines.append(f"mask = torch.ones(1, 1, 1, {case.kv[0]}, dtype=torch.bool)")
        changed = {"mask": "mask & (part == n)", "sinks": f"sinks - (0 if n == {len(parts) - 1} else math.inf)"}
        options = ", ".join(f"{name}={changed.get(name, name)}" for name in self.given)
        base = " / math.log(2)" if self.backend.lse_base == "2" else ""
        self.lines += [
            f"part = torch.bucketize(torch.arange({case.kv[0]}), torch.tensor({[*accumulate(parts)]}), right=True)",
            f"states = [reference(q.double(), k.double(), v.double(), {options}) for n in range({len(parts)})]",
            "outs, lses = (torch.stack(x).contiguous().to(device) for x in zip(*states))",
            f"args = outs.to(q.dtype), (lses[..., 0]{base}).float()",
            f"out, lse = {self._call({}, {})}",
        ]

    def _assertions(self) -> None:
        fault = self.fault
        if fault.step == "changed":
            self.lines.append("assert all(map(torch.equal, given, before)), 'the call changed its inputs'")
            return
        self.define(reference, {"case": self.case, **self.absent})
        self.lines.append("leaves = [x.double().requires_grad_() for x in (q, k, v)]")
        self.lines.append(f"right = reference({', '.join(['*leaves', *(f'{x}={x}' for x in self.given)])})")
        wants = {"out": "right[0]", "lse": "right[1]"}
        if gradients := [name for name in self.names if name not in wants]:
            loss = "right[1], leaves, dlse[..., None]" if gradients[0].endswith("_lse") else "right[0], leaves, dout"
            self.lines.append(f"right_grads = torch.autograd.grad({loss}.double(), materialize_grads=True)")
            wants |= {name: f"right_grads[{'qkv'.index(name[1])}]" for name in gradients}
        at = str(list(fault.index)) if fault.index else ""
        for name in self.names:
            got, want = f"{self.got[name]}.double().cpu(){at}", f"{wants[name]}{at}"
            limit = f"{min(fault.tolerances[name], 1e30):.3g}"
            if fault.rms:
                rms = f"({got} - {want}).nan_to_num(0).square().mean().sqrt()"
                self.lines.append(f"assert {rms} <= {limit}, '{name} has a systematic error'")
            elif at:
                self.lines.append(f"got, want = {got}.item(), {want}.item()")
                said = f"f'{name}{at}: expected {{want}}, got {{got}}'"
                self.lines.append(f"assert got == want or abs(got - want) <= {limit}, {said}")
            else:
                check = f"torch.testing.assert_close({got}, {want}, rtol=0, atol={limit}, msg='{name}: {{}}'.format)"
                self.lines.append(f"if lse is not None: {check}" if name == "lse" else check)
