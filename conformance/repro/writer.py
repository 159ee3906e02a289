"""Writes the script: the case's tensors, the adapter's own call, a float64 reference, and the assertion."""

from collections.abc import Mapping
from functools import partial
from itertools import accumulate, pairwise
from textwrap import indent
from typing import Any

from attn_conformance.backends import call
from attn_conformance.backends.function import Kernel
from attn_conformance.backends.layouts.states import to_states
from attn_conformance.cases import Case, tensors, variations
from attn_conformance.cases.problem import PER_KEY
from attn_conformance.cases.recipes import Assignment, Recipe, follow
from attn_conformance.cases.sampling import narrowed_loss, sample_rows
from attn_conformance.clauses.rule import Replay
from attn_conformance.measure.dropout_masks import as_planes, key_weights
from attn_conformance.measure.findings import Lead
from attn_conformance.repro import program, reference, user_code
from attn_conformance.repro.program import Code, Program

_LOADER = "from attn_conformance.backends import discovery"
_ROOM = program.WIDTH - len("    returned = ")


def _with_numbers_changed(options: Mapping[str, Any], changes: Recipe) -> tuple[dict[str, Any], list[Assignment]]:
    """A script spells out each option that is no tensor, so changes to those are made here. Also gives the rest."""
    changed = dict(options)
    rest = []
    for line in changes:
        if all(name in options and not hasattr(options[name], "shape") for name in line.targets):
            follow([line], changed)
        else:
            rest.append(line)
    return changed, rest


class Writer(Program):
    saved = ""  # a file whose tensors take the place of the case's
    hang_seconds = 0.0

    def __init__(
        self, backend: Kernel, source: str, case: Case, lead: Lead, replay: Replay, tolerances: Mapping[str, float]
    ) -> None:
        super().__init__()
        self.backend = backend
        self.source = source
        self.lead = lead
        self.replay = replay
        self.asked = case
        self.case = replay.case or case
        self.layout = call.layout_of(backend, self.case)
        self.options, self.changes = _with_numbers_changed(tensors.outline(self.case).options, replay.changes)
        self.loss = self.replay.loss or next(("lse" if "_lse" in n else "out" for n in tolerances if n[0] == "d"), "")
        self.loss = self.loss if call.has_backward(backend, self.case) else ""
        self.tolerances = {
            name.removesuffix("_lse"): x for name, x in tolerances.items() if self.loss or name[0] != "d"
        }

    def write(self) -> str:
        self.inputs()
        if self.layout.merges:
            self._merge_call()
        else:
            if self.options["dropout_p"] and self.tolerances:
                self.add("\n# What the kernel's dropout keeps under this seed.")
                self.add(f"dropout_mask = {self.kept_set(self.probe('probe'))}")
            self.attend(self.place(self.case))
        self._results()
        self.assertions()
        return self.text()

    def inputs(self, changed: bool = True) -> None:
        library = self.backend.about.library
        shown = ['"torch"', "torch.__version__"]
        if library and library.distributions and library.module != library.name:
            self.imports.add("from importlib.metadata import distributions")
            names = [name.replace("_", "-") for name in library.distributions]
            shown.append(f'{{d.name: d.version for d in distributions() if d.name.replace("_", "-") in {names}}}')
        elif library and library.name != "torch":
            self.imports.add(f"import {(package := library.module.partition('.')[0])}")
            shown += [f'"{package}"', f"{package}.__version__"]
        device = repr(self.backend.device) if self.backend.device else '"cuda" if torch.cuda.is_available() else "cpu"'
        self.add(program.call("print", shown, {}), f"device = {device}")
        if self.hang_seconds:
            self.imports.add("import faulthandler")
            self.add("# The call does not return, so this ends the script. Allow more if the kernel compiles first.")
            self.add(f"faulthandler.dump_traceback_later({self.hang_seconds:g}, exit=True)")
        self.add(f"dtype, float32 = {tensors.TORCH_DTYPES[self.case.dtype]}, torch.float32")
        self.constant("q_lens", self.asked.q)
        self.constant("kv_lens", self.asked.kv)
        self.add("\n# The inputs, with the sequences end to end: [tokens, heads, head dim].")
        if self.saved:
            self._load(self.saved)
        else:
            self.add(*tensors.recipe(self.asked), *narrowed_loss(self.lead.sample), *(self.changes if changed else ()))

    def _load(self, file: str) -> None:
        self.imports |= {"from pathlib import Path", "from safetensors.torch import load_file"}
        self.add(f"saved = load_file(Path(__file__).with_name({file!r}), device=device)")
        self.add(*(f'{name} = saved["{name}"].flatten(0, -3)' for name in ("q", "k", "v", *["dout"] * bool(self.loss))))
        self.add(*(f'{name} = saved["{name}"]' for name, x in self.options.items() if hasattr(x, "shape")))

    def _placing(self, case: Case, options: Mapping[str, Any]) -> tuple[list[Assignment], dict[str, object]]:
        placing = [*call.placing(self.layout, case, dict(options), self.replay.fill)]
        made = {target: Code(target) for line in placing for target in line.targets}
        given = call.keyword_values(self.layout, case, {**options, "kv_lens": None, **made})
        return placing, {name: given[name] for name in self.backend.keywords}

    def _requiring_grad(self, case: Case) -> list[str]:
        lines = [
            "inputs = [x.requires_grad_() for x in inputs]",
            *[f"{case.learned}_in.requires_grad_()"] * bool(case.learned),
        ]
        return lines * call.has_backward(self.backend, case)

    def place(self, case: Case) -> dict[str, object]:
        """Makes `inputs`, and returns the kernel's keywords."""
        placing, given = self._placing(case, self.options)
        self.add("\n# The same, as the kernel takes them.", *placing)
        self.add("inputs = [q_in, k_in, v_in]", *self._requiring_grad(case))
        return given

    def probe(self, name: str, but_for: str = "dropout_p", seeded: bool = True) -> str:
        """Defines a function that gives the output with Q = 0 and V one-hot on some keys, and returns its name."""
        changes = [*variations.probe(tensors.outline(self.case), 0, 0, but_for)]
        changes[0].constants = {"start": Code("start"), "stop": Code("stop")}
        options, changes = _with_numbers_changed(self.options, changes)
        placing, given = self._placing(self.case, options)
        body = [*map(self.spelt, (*changes, *placing)), "inputs = [q_in, k_in, v_in]", *self._requiring_grad(self.case)]
        body += [f"returned = {self.call(given, seeded and bool(options['dropout_p']))}"]
        body += ["out = returned[0] if isinstance(returned, (tuple, list)) else returned"]
        body += [self.spelt(self.taker("out")), "return out"]
        own = "".join(f", {x}={x}" for x in dict.fromkeys(x for line in changes for x in line.targets))
        self.add(f"\n\ndef {name}(start, stop{own}):\n" + indent("\n".join(body), "    ") + "\n\n")
        return name

    def kept_set(self, probe: str) -> str:
        weights = f"{self.define(key_weights)}({probe}, max(kv_lens), v.shape[2])"
        return f"{self.define(as_planes)}({weights}, q_lens) != 0"

    def attend(self, given: dict[str, object]) -> None:
        replay = self.replay
        if replay.watch_inputs:
            own = "inputs[0]" if self.case.append else "*inputs"
            self.add(f"watched = [{', '.join([own, *(x for x in given.values() if isinstance(x, Code))])}]")
            self.add("before = [x.detach().clone() for x in watched]")
        if replay.dirty_memory:
            self.add("# This leaves NaN in free memory.")
            self.add("[torch.full((2**n,), math.nan, device=device) for n in range(7, 23) for _ in range(8)]")
        statement = f"returned = {self.call(given)}"
        if replay.calls > 1:
            statement = f"for _ in range({replay.calls}):\n    " + statement.replace("\n", "\n    ")
        self.add(statement)

    def _merge_call(self) -> None:
        """A merge op is given the right state of each part: the reference, with the other parts' keys hidden."""
        ends = [0, *accumulate((self.case.parts or ())[:-1]), None]
        self.constant("parts", [*pairwise(ends)])
        self.add(
            f"states = [reference({self.covered()}, slice(*part)) for part in parts]",
            'outs, lses = (torch.stack([state[name] for state in states]) for name in ("out", "lse"))',
            Assignment("inputs", to_states, "outs", "lses", "device", "dtype", base=call.log_base(self.backend)),
            f"returned = {self.call({})}",
        )

    def call(self, given: dict[str, object], seeded: bool = True) -> str:
        """The expression that calls the kernel."""
        bound = partial(self.backend.function).keywords if self.backend.about.library else {}
        function = self._function()
        function = f"{self.define(call.seeded)}({function})" if seeded and self.case.random else function
        return program.call(function, ["*inputs"], given | bound, _ROOM)

    def _function(self) -> str:
        if self.backend.about.library:
            return self.define(partial(self.backend.function).func)
        if self.user_code:
            return user_code.FUNCTION
        if _LOADER not in self.imports:
            self.imports.add(_LOADER)
            self.add(f"kernels = {{kernel.name: kernel for kernel in discovery.load({self.source!r})}}")
            self.add(f"attend = kernels[{self.backend.name!r}].function")
        return "attend"

    def _results(self) -> None:
        layout = self.layout
        case = self.case
        self.add("out, lse = returned if isinstance(returned, (tuple, list)) else (returned, None)")
        if "fp8-out" in case.features:
            self.add(Assignment("out", call.readable, "out"))
        if self.backend.lse_base == "2" and (self.loss == "lse" or "lse" in self.tolerances):
            self.add("lse = None if lse is None else lse.double() * math.log(2)")
        if self.loss == "out":
            self.add(*call.placing_dout(layout, case, self.replay.fill))
        elif self.loss:
            self.add(layout.put_lse("dlse_in", "dlse", case), "dlse_in = dlse_in.to(lse.dtype)")
        if self.loss:
            self.differentiate()
        self.add("if torch.cuda.is_initialized():\n    torch.cuda.synchronize()")

    def differentiate(self) -> None:
        self.add(f"dq, dk, dv = torch.autograd.grad({self.loss}, inputs, d{self.loss}_in, materialize_grads=True)")

    def taker(self, name: str) -> Assignment:
        """Packs a result like the inputs."""
        takers = self.layout.take_queries("out"), self.layout.take_lse("lse"), *call.taking_gradients(self.layout)
        return next(line for line in takers if line.targets == [name])

    def covered(self) -> str:
        lead = self.lead
        if lead.sequences and not self.layout.merges:
            return f"{lead.sequences}, {lead.kv_heads}"
        return f"range({self.case.batch}), range({self.case.kv_heads})"

    def _rows(self) -> str:
        """The queries of sequence n that the reference takes."""
        lead = self.lead
        if lead.index and lead.result not in PER_KEY and not self.replay.learned and not self.layout.merges:
            return f"[{lead.index[0] - sum(self.case.q[: lead.sequences.start])}]"
        return f"{self.define(sample_rows)}(q_lens[n], {lead.sample})" if lead.sample else "range(q_lens[n])"

    def use_reference(self, **more: Any) -> None:
        self.imports.add("import itertools")
        self.reference = reference.source(self.options, self.loss, self.layout.merges, self._rows(), **more)

    def assertions(self) -> None:
        if self.replay.watch_inputs:
            self.add("for now, then in zip(watched, before):")
            self.add('    assert torch.equal(now.float(), then.float()), "the call changed its inputs"')
        if self.tolerances or self.layout.merges:
            self.use_reference()
        if self.tolerances:
            self.add("\n# The results, packed like the inputs, against the right ones.")
            self.add(f"right = reference({self.covered()})")
        for name, tolerance in self.tolerances.items():
            if name == "lse":
                self.add(f"lse = None if lse is None else {self.define(self.taker(name).function)}(lse)")
            else:
                self.add(self.taker(name))
            self.assert_near(name, tolerance)

    def assert_near(self, name: str, tolerance: float, one_element: bool = False) -> None:
        index = ", ".join(map(str, self.lead.index))
        limit = f"{min(tolerance, 1e30):.3g}"
        if len(self.lead.index) == 3 or one_element:
            self.add(f'got, want = {name}[{index}].item(), right["{name}"][{index}].item()')
            said = f'f"{name}[{index}]: expected {{want}}, got {{got}}"'
            self.add(f"assert got == want or abs(got - want) <= {limit}, {said}")
        elif self.lead.result:
            at = index and f"[{index}]"
            self.add(f'rms = ({name}{at} - right["{name}"]{at}).square().nanmean().sqrt().item()')
            self.add(f'assert rms <= {limit}, f"{name}{at} has an RMS error of {{rms}}"')
        else:
            self.add(f'judged = ~right["{name}"].isnan()')
            check = (
                f'torch.testing.assert_close({name}[judged].double(), right["{name}"][judged], rtol=0, atol={limit})'
            )
            self.add(f"if lse is not None:\n    {check}" if name == "lse" else check)
