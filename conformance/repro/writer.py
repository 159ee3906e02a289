"""Writes a whole script: the call, its results, a float64 reference, and the assertion."""

from itertools import accumulate, pairwise

from attn_conformance import features
from attn_conformance.backends import call, formats
from attn_conformance.backends.layouts.states import to_states
from attn_conformance.cases.problem import PER_KEY
from attn_conformance.cases.recipes import Assignment
from attn_conformance.cases.sampling import sample_rows
from attn_conformance.repro import reference
from attn_conformance.repro.calls import CallWriter

TAKE_OUT_AND_LSE = "out, lse = returned if isinstance(returned, (tuple, list)) else (returned, None)"


class Writer(CallWriter):
    """Writes the script of a plain call. A subclass overrides the steps that its kind of call does otherwise."""

    def write(self) -> str:
        self.call_and_take_results()
        self.assertions()
        return self.text()

    def call_and_take_results(self) -> None:
        self.inputs()
        if self.layout.merges:
            self._call_merge_op()
        else:
            if self.options["dropout_p"] and self.tolerances:
                self.add("\n# What the kernel's dropout keeps under this seed.")
                probe = self.probe("probe")
                self.add(f"dropout_mask = {self.kept_set(probe)}")
            given = self.place(self.case)
            self.attend(given)
        self._take_results()

    def _call_merge_op(self) -> None:
        """A merge op is given the right state of each part: the reference, with the other parts' keys hidden."""
        lengths = self.case.parts or ()
        ends = [0, *accumulate(lengths[:-1]), None]
        self.constant("parts", [*pairwise(ends)])
        self.add(f"states = [reference({self.covered()}, slice(*part)) for part in parts]")
        self.add('outs, lses = (torch.stack([state[name] for state in states]) for name in ("out", "lse"))')
        self.add(Assignment("inputs", to_states, "outs", "lses", "device", "dtype", base=call.log_base(self.backend)))
        self.add(f"returned = {self.call({})}")

    # The results

    def _take_results(self) -> None:
        self.add(TAKE_OUT_AND_LSE)
        if "fp8-out" in self.case.features:
            self.add(Assignment("out", call.readable, "out"))
        uses_lse = self.loss == "lse" or "lse" in self.tolerances
        if uses_lse and self.backend.lse_base == "2":
            self.add("lse = None if lse is None else lse.double() * math.log(2)")
        if self.loss == "out":
            self.add(*call.placing_dout(self.layout, self.case, self.replay.fill))
        elif self.loss == "lse":
            self.add(self.layout.put_lse("dlse_in", "dlse", self.case))
            self.add("dlse_in = dlse_in.to(lse.dtype)")
        if self.loss:
            self.differentiate()
        self.add("if torch.cuda.is_initialized():\n    torch.cuda.synchronize()")

    def differentiate(self) -> None:
        self.add(f"dq, dk, dv = {self.gradients()}")

    def gradients(self) -> str:
        """The expression that runs the backward pass."""
        return f"torch.autograd.grad({self.loss}, inputs, d{self.loss}_in, materialize_grads=True)"

    # The reference and the assertions

    def covered(self) -> str:
        """The arguments of the script's `reference`: the sequences and the KV heads that it must cover."""
        lead = self.lead
        if lead.sequences and not self.layout.merges:
            return f"{lead.sequences}, {lead.kv_heads}"
        return f"range({self.case.batch}), range({self.case.kv_heads})"

    def _rows(self) -> str:
        """The queries of sequence n that the reference takes."""
        lead = self.lead
        # These sum over queries, or need a state for each, so one row is not enough for them.
        needs_every_row = lead.result in PER_KEY or self.replay.learned or self.layout.merges
        if lead.index and not needs_every_row:
            earlier_tokens = sum(self.case.q[: lead.sequences.start])
            return f"[{lead.index[0] - earlier_tokens}]"
        if lead.sample:
            of_this_head = "of_heads=range(kv_head, kv_head + 1), kv_heads=k.shape[1]"
            return f"{self.define(sample_rows)}(q_lens[n], {lead.sample}, {of_this_head})"
        return "range(q_lens[n])"

    def use_reference(self, *, learned: str = "", cache: bool = False) -> None:
        self.imports.add("import itertools")
        for meaning in features.in_use(self.options):
            for function in meaning.script_functions:
                self.define(function)
        if self.case.kv_format:
            self.add("\n# The right results start from what the stored rows hold.", *formats.as_decoded(self.case))
        self.reference = reference.source(
            self.options, self.loss, parts=self.layout.merges, rows=self._rows(), learned=learned, cache=cache
        )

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
            taker = self.taker(name)
            if name == "lse":
                self.add(f"lse = None if lse is None else {self.define(taker.function)}(lse)")
            else:
                self.add(taker)
            self.assert_near(name, tolerance)

    def assert_near(self, name: str, tolerance: float, *, one_element: bool = False) -> None:
        """Asserts on what the lead points at: one element, the RMS error of a row or a result, or every element."""
        index = ", ".join(map(str, self.lead.index))
        limit = f"{min(tolerance, 1e30):.3g}"  # `inf` is no name in the script
        if len(self.lead.index) == 3 or one_element:
            message = f'f"{name}[{index}]: expected {{want}}, got {{got}}"'
            self.add(f'got, want = {name}[{index}].item(), right["{name}"][{index}].item()')
            self.add(f"assert got == want or abs(got - want) <= {limit}, {message}")
        elif self.lead.result:
            row = f"[{index}]" if index else ""
            self.add(f'rms = ({name}{row} - right["{name}"]{row}).square().nanmean().sqrt().item()')
            self.add(f'assert rms <= {limit}, f"{name}{row} has an RMS error of {{rms}}"')
        else:
            compared = f'{name}[judged].double(), right["{name}"][judged]'
            check = f"torch.testing.assert_close({compared}, rtol=0, atol={limit})"
            self.add(f'judged = ~right["{name}"].isnan()')
            self.add(f"if lse is not None:\n    {check}" if name == "lse" else check)


class EarlierWriter(Writer):
    """Writes a call that is made only for what it leaves behind."""

    def differentiate(self) -> None:
        self.imports.add("import contextlib")
        self.add("with contextlib.suppress(Exception):  # a refused backward pass can leave state behind too")
        self.add(f"    {self.gradients()}")
