"""Writes the first half of a script: the case's tensors, and the adapter's own call on them.

The script's variables have fixed names. `q`, `k`, `v` and `dout` hold the sequences end to end. `NAME_in` is a tensor
as the kernel takes it, `inputs` lists those of q, k and v, and `returned` is what the kernel gave.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from attn_conformance.backends import call, extending, formats
from attn_conformance.backends.base import Backend
from attn_conformance.backends.extension import own_copies, tensors_in
from attn_conformance.backends.memory import leave_nan_in_free_memory
from attn_conformance.backends.ranks.joining import across_ranks
from attn_conformance.cases import Case, tensors, variations
from attn_conformance.cases.kv_formats import CUSTOM
from attn_conformance.cases.mod_checks import FUNCTIONS
from attn_conformance.cases.recipes import Assignment, Recipe, follow
from attn_conformance.cases.sampling import narrowed_loss
from attn_conformance.clauses.rule import Replay
from attn_conformance.measure.dropout_masks import as_planes, key_weights
from attn_conformance.measure.findings import Lead
from attn_conformance.repro import program, stand_ins, versions
from attn_conformance.repro.kernel_file import KernelFile
from attn_conformance.repro.program import Code, Expression, Program

TAKE_OUT = "out = returned[0] if isinstance(returned, (tuple, list)) else returned"
# What a built-in extension may read of its case.
_OF_A_CASE = ("q", "kv", "batch", "heads", "kv_heads", "dtype", "causal", "window", "chunk", "alibi", "sinks")
_CALL_WIDTH = program.WIDTH - len("    returned = ")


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


def _is_gradient(result: str) -> bool:
    return result.startswith("d")


def _loss_behind(results: Mapping[str, float]) -> str:
    """What must be differentiated to get these results: "out", "lse", or "" for nothing."""
    for name in results:
        if _is_gradient(name):
            return "lse" if name.endswith("_lse") else "out"
    return ""


class CallWriter(Program):
    def __init__(
        self,
        *,
        backend: Backend,
        source: str,
        case: Case,
        lead: Lead,
        replay: Replay,
        tolerances: Mapping[str, float],
        saved: str,
        hang_seconds: float,
        kernel_file: KernelFile | None,
    ) -> None:
        super().__init__()
        self.backend = backend
        self.source = source
        self.lead = lead
        self.replay = replay
        self.saved = saved  # a file whose tensors take the place of the case's
        self.hang_seconds = hang_seconds
        self.kernel_file = kernel_file
        self.kernel_is_loaded = False
        self.has_begun = False

        # The tensors are drawn for the case that was asked. A step may then call the kernel on a variation of it.
        self.asked = case
        self.case = replay.case or case
        self.layout = call.layout_of(backend, self.case)
        self.outline = extending.extended(tensors.outline(self.case), backend, self.case)
        self.options, self.changes = _with_numbers_changed(self.outline.options, replay.changes)

        self.loss = ""
        if call.has_backward(backend, self.case):
            self.loss = replay.loss or _loss_behind(tolerances)
        # A script takes one loss, so its gradients are dq, dk and dv whichever that is.
        self.tolerances = {}
        for name, tolerance in tolerances.items():
            if self.loss or not _is_gradient(name):
                self.tolerances[name.removesuffix("_lse")] = tolerance

    # The inputs

    def begin(self) -> None:
        if self.has_begun:
            return
        self.has_begun = True
        versions.print_them(self, self.backend.about.library)
        if self.backend.device:
            self.add(f"device = {self.backend.device!r}")
        else:
            self.add('device = "cuda" if torch.cuda.is_available() else "cpu"')
        if self.hang_seconds:
            self.imports.add("import faulthandler")
            self.add("# The call does not return, so this ends the script. Allow more if the kernel compiles first.")
            self.add(f"faulthandler.dump_traceback_later({self.hang_seconds:g}, exit=True)")

    def inputs(self, *, changed: bool = True) -> None:
        """Makes the problem's tensors. With `changed`, the step's changes are made to them."""
        self.begin()
        self.add(f"dtype, float32 = {tensors.TORCH_DTYPES[self.case.dtype]}, torch.float32")
        self.constant("q_lens", self.asked.q)
        self.constant("kv_lens", self.asked.kv)

        self.add("\n# The inputs, with the sequences end to end: [tokens, heads, head dim].")
        if self.saved:
            self._load_saved()
            return
        self.add(*tensors.recipe(self.asked))
        if self.case.extension:
            self._add_extension()
        self.add(*narrowed_loss(self.lead.sample))
        if changed:
            self.add(*self.changes)

    def _add_extension(self) -> None:
        """Makes `arguments` for the kernel, and the functions that say what they mean."""
        case = self.case
        self.imports.add("import random")
        self.add("\n# The kernel's own arguments, and what they mean.")
        if self.backend.about.library:
            self.imports.add("from types import SimpleNamespace")
            known = {name: getattr(case, name) for name in _OF_A_CASE}
            self.add(program.call("case = SimpleNamespace", [], known))
            function = self.define(extending.by_name(self.backend.extensions)[str(case.extension)])
        else:
            self._users_function()
            self.imports.add("from attn_conformance import Case")
            self.add(f"case = Case.parse({case.id!r})")
            place = self.backend.capabilities.extensions.index(str(case.extension))
            function = f"kernels[{self.backend.name!r}].extensions[{place}]"
        self.add(f"extension = {function}(case, random.Random({case.id!r}))")
        self.add(f"arguments = {self.define(own_copies)}(extension.arguments, device)")
        self.add(*(f"{name} = extension.{name}" for name in FUNCTIONS if self.options[name] is not None))

    def _load_saved(self) -> None:
        self.imports.add("from pathlib import Path")
        self.imports.add("from safetensors.torch import load_file")
        self.add(f"saved = load_file(Path(__file__).with_name({self.saved!r}), device=device)")
        names = ["q", "k", "v"]
        if self.loss:
            names.append("dout")
        for name in names:
            self.add(f'{name} = saved["{name}"].flatten(0, -3)')
        self.add(*formats.from_rows(self.case))
        for name, value in self.options.items():
            if hasattr(value, "shape"):
                self.add(f'{name} = saved["{name}"]')

    def place(self, case: Case) -> dict[str, object]:
        """Makes `inputs`, and returns the kernel's keywords."""
        if case.kv_format == CUSTOM:
            self._users_function()
        placing, given = self._placing(case, self.options)
        self.add("\n# The same, as the kernel takes them.", *placing)
        self.add(*self._listing_inputs(case))
        return given

    def _placing(self, case: Case, options: Mapping[str, Any]) -> tuple[list[Assignment], dict[str, object]]:
        """The lines that lay the tensors out, and the kernel's keywords, in which a tensor is its variable's name."""
        placing = [*call.placing(self.layout, case, dict(options), self.replay.fill)]
        variables: dict[str, Any] = {target: Code(target) for line in placing for target in line.targets}
        variables |= {f"{name}_in": Expression(f"{name}_in") for name in FUNCTIONS if f"{name}_in" in variables}
        given = call.keyword_values(self.layout, case, {**options, "kv_lens": None, **variables})
        of_extension = {}
        for name, value in self.outline.arguments.items():
            of_extension[name] = (Code if hasattr(value, "shape") else Expression)(f"arguments[{name!r}]")
        return placing, self.backend.arguments(given) | of_extension

    def _listing_inputs(self, case: Case) -> list[str]:
        lines = ["inputs = [q_in, k_in, v_in]"]
        if call.has_backward(self.backend, case):
            lines.append("inputs = [x.requires_grad_() for x in inputs]")
            if case.learned:
                lines.append(f"{case.learned}_in.requires_grad_()")
        return lines

    # Probes, which read back what dropout keeps

    def probe(self, name: str, *, but_for: str = "dropout_p", seeded: bool = True) -> str:
        """Defines a function that gives the output with Q = 0 and V one-hot on some keys, and returns its name."""
        changes = [*variations.probe(self.outline, 0, 0, but_for)]
        changes[0].constants = {"start": Code("start"), "stop": Code("stop")}
        options, changes = _with_numbers_changed(self.options, changes)
        placing, given = self._placing(self.case, options)

        body = [self.spelt(line) for line in (*changes, *placing)]
        body += self._listing_inputs(self.case)
        kernel_call = self.call(given, seeded=seeded and bool(options["dropout_p"]))
        body.append(f"returned = {kernel_call}")
        body.append(TAKE_OUT)
        body.append(self.spelt(self.taker("out")))
        body.append("return out")

        # The function reads and then rebinds some of the script's variables, so it takes those as defaults.
        rebound = dict.fromkeys(target for line in changes for target in line.targets)
        defaults = "".join(f", {variable}={variable}" for variable in rebound)
        self.add(program.function(f"{name}(start, stop{defaults})", body))
        return name

    def kept_set(self, probe: str) -> str:
        """An expression that is true for each probability that `probe` shows to be kept."""
        weights = f"{self.define(key_weights)}({probe}, max(kv_lens), v.shape[2])"
        return f"{self.define(as_planes)}({weights}, q_lens) != 0"

    # The call

    def attend(self, given: dict[str, object]) -> None:
        """Makes `returned`."""
        replay = self.replay
        if replay.watch_inputs:
            watched = ["inputs[0]" if self.case.append else "*inputs"]  # a call that appends must change K and V
            watched += [value for value in given.values() if isinstance(value, Code)]
            self.add(f"watched = [{', '.join(watched)}]")
            if self.case.extension:
                self.add(f"watched += {self.define(tensors_in)}(arguments).values()")
            self.add("before = [x.detach().clone() for x in watched]")
        if replay.dirty_memory:
            self.add(f"{self.define(leave_nan_in_free_memory)}(device)")
        statement = f"returned = {self.call(given)}"
        if replay.calls > 1:
            statement = f"for _ in range({replay.calls}):\n    " + statement.replace("\n", "\n    ")
        self.add(statement)

    def call(self, given: dict[str, object], *, seeded: bool = True) -> str:
        """The expression that calls the kernel."""
        if self.backend.about.library:
            adapter = partial(self.backend.function)  # which unwraps an adapter that is a partial itself
            function = self.define(adapter.func)
            given = given | adapter.keywords
        else:
            function = self._users_function()
        if self.backend.ranks:
            sharding = {name: getattr(self.backend, name) for name in ("ranks", "split", "layout")}
            function = program.call(self.define(across_ranks), [function], sharding)
        if seeded and self.case.random:
            function = f"{self.define(call.seeded)}({function})"
        return program.call(function, ["*inputs"], given, width=_CALL_WIDTH)

    def taker(self, name: str) -> Assignment:
        """Packs a result like the inputs."""
        takers = self.layout.take_queries("out"), self.layout.take_lse("lse"), *call.taking_gradients(self.layout)
        return next(line for line in takers if line.targets == [name])

    def _users_function(self) -> str:
        """The variable that holds it. The first use adds the statements that load it."""
        if self.kernel_is_loaded:
            return "attend"
        self.kernel_is_loaded = True
        file = self.kernel_file
        if file:
            self.definitions = {"KERNEL_FILE": f"KERNEL_FILE = {file.literal}", **self.definitions}
            write = self.define(stand_ins.write_kernel_file)
            self.add(f"kernel_path = {write}({file.name!r}, KERNEL_FILE, {file.encoding!r})")
        has_own_format = self.case.kv_format == CUSTOM
        if file and not file.suite_names and not self.case.extension and not has_own_format:
            self.add(f"attend = {self.define(stand_ins.declared_functions)}(kernel_path)[{self.backend.name!r}]")
        else:
            path = "kernel_path" if file else repr(self.source)
            self.imports.add("from attn_conformance.backends import discovery")
            self.add(f"kernels = {{kernel.name: kernel for kernel in discovery.load({path})}}")
            self.add(f"attend = kernels[{self.backend.name!r}].function")
        if has_own_format:
            self.imports.add("from attn_conformance.backends import formats")
            self.add(f"own_format = formats.own_format(kernels[{self.backend.name!r}].kv_format)")
        return "attend"
