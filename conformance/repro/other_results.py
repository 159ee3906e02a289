"""Scripts that look at something other than the output, the LSE, dQ, dK and dV."""

from typing import Any

from attn_conformance.clauses.cache import stray_slots
from attn_conformance.measure import dropout_masks
from attn_conformance.repro.writer import Writer


class LearnedWriter(Writer):
    def differentiate(self) -> None:
        name = self.case.learned
        self.add(f"d{name} = torch.autograd.grad(out, [*inputs, {name}_in], dout_in, materialize_grads=True)[-1]")

    def assertions(self) -> None:
        name = str(self.case.learned)
        for result, tolerance in self.tolerances.items():
            self.use_reference(learned=name)
            self.add(f"{name} = {name}.double().requires_grad_()", f"right = reference({self.covered()})")
            self.assert_near(result, tolerance, one_element=True)


class CacheWriter(Writer):
    def attend(self, given: dict[str, Any]) -> None:
        self.add("before = [x.clone() for x in inputs[1:]]")
        super().attend(given)

    def assertions(self) -> None:
        for name, tolerance in self.tolerances.items():
            self.use_reference(cache=True)
            self.add(f"right = reference({self.covered()})", f"{name} = {name.removeprefix('cached_')}_in")
            self.add(self.layout.take_keys(name))
            self.assert_near(name, tolerance)
        self.add(
            "for then, now in zip(before, inputs[1:]):", f"    stray = {self.define(stray_slots)}(then, now, slots)"
        )
        self.add('    assert not len(stray), f"slots {stray.tolist()} of the cache changed, and hold no key"')


class KeptSetWriter(Writer):
    def write(self) -> str:
        fault = self.replay.kept_set
        p = self.options["dropout_p"]
        self.inputs()
        self.add(f"kept = {self.kept_set(self.probe('probe'))}")
        if fault == "dropout-unseeded":
            self.add(f"again = {self.kept_set('probe')}", 'assert torch.equal(kept, again), "one seed gives two sets"')
            return self.text()
        self.add(f"visible = {self.kept_set(self.probe('without_dropout', but_for=''))}")
        if fault == "dropout-frozen":
            self.probe("unseeded", seeded=False)
            self.add("first, second = (call(0, min(max(kv_lens), v.shape[2])) != 0 for call in (probe, unseeded))")
            planes = self.define(dropout_masks.as_planes)
            self.add(f"first, second = ({planes}(x, q_lens)[..., : max(kv_lens)] for x in (first, second))")
            same = f"{self.define(dropout_masks.alike)}(first, second, visible[..., : first.shape[3]], {p!r})"
            self.add(f"same = {same}", 'assert not same.any(), "two calls in a row drop the same probabilities"')
        else:
            test = dropout_masks.repetition if fault == "dropout-repeats" else dropout_masks.wrong_rate
            self.add(f"fault = {self.define(test)}(kept, visible, {p!r})", "assert not fault, fault")
        return self.text()
