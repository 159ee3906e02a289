"""Scripts that look at something other than the output, the LSE, dQ, dK and dV."""

from typing import Any

from attn_conformance.clauses.cache import stray_slots
from attn_conformance.measure import dropout_masks
from attn_conformance.repro.writer import Writer


class LearnedWriter(Writer):
    """Looks at the gradient of a bias or of sinks."""

    def differentiate(self) -> None:
        name = self.case.learned
        self.add(f"d{name} = torch.autograd.grad(out, [*inputs, {name}_in], dout_in, materialize_grads=True)[-1]")

    def assertions(self) -> None:
        name = str(self.case.learned)
        for result, tolerance in self.tolerances.items():
            self.use_reference(learned=name)
            self.add(f"{name} = {name}.double().requires_grad_()")
            self.add(f"right = reference({self.covered()})")
            self.assert_near(result, tolerance, one_element=True)


class CacheWriter(Writer):
    """Looks at what a call that appends has left in the cache."""

    def attend(self, given: dict[str, Any]) -> None:
        self.add("before = [x.clone() for x in inputs[1:]]")
        super().attend(given)

    def assertions(self) -> None:
        for name, tolerance in self.tolerances.items():
            self.use_reference(cache=True)
            self.add(f"right = reference({self.covered()})")
            self.add(f"{name} = {name.removeprefix('cached_')}_in")
            self.add(self.layout.take_keys(name))
            self.assert_near(name, tolerance)
        self.add("for then, now in zip(before, inputs[1:]):")
        self.add(f"    stray = {self.define(stray_slots)}(then, now, slots)")
        self.add('    assert not len(stray), f"slots {stray.tolist()} of the cache changed, and hold no key"')


class KeptSetWriter(Writer):
    """Looks at which probabilities dropout keeps."""

    def write(self) -> str:
        fault = self.replay.kept_set
        self.inputs()
        probe = self.probe("probe")
        self.add(f"kept = {self.kept_set(probe)}")
        if fault == "dropout-unseeded":
            self.add(f"again = {self.kept_set(probe)}")
            self.add('assert torch.equal(kept, again), "one seed gives two sets"')
            return self.text()

        without_dropout = self.probe("without_dropout", but_for="")
        self.add(f"visible = {self.kept_set(without_dropout)}")
        rate = self.options["dropout_p"]
        if fault == "dropout-frozen":
            self._assert_next_call_differs(rate)
        else:
            test = dropout_masks.repetition if fault == "dropout-repeats" else dropout_masks.wrong_rate
            self.add(f"fault = {self.define(test)}(kept, visible, {rate!r})")
            self.add("assert not fault, fault")
        return self.text()

    def _assert_next_call_differs(self, rate: float) -> None:
        self.probe("unseeded", seeded=False)
        planes = self.define(dropout_masks.as_planes)
        alike = self.define(dropout_masks.alike)
        self.add("first, second = (call(0, min(max(kv_lens), v.shape[2])) != 0 for call in (probe, unseeded))")
        self.add(f"first, second = ({planes}(x, q_lens)[..., : max(kv_lens)] for x in (first, second))")
        self.add(f"same = {alike}(first, second, visible[..., : first.shape[3]], {rate!r})")
        self.add('assert not same.any(), "two calls in a row drop the same probabilities"')
