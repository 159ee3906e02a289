"""With chunks of C, a query at position p sees key j only if j // C equals p // C."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.features.align import shift
from attn_conformance.features.meaning import Hypothesis, Meaning, Shape


class _Moved(NamedTuple):
    """For hypotheses: chunks whose edges do not lie on the multiples of their size."""

    size: int
    origin: int


class Chunk(Meaning):
    def validate(self, shape: Shape) -> None:
        if type(self.value) is not int or not 0 < self.value < 2**60:
            raise InputError(f"chunk takes a positive whole number, or None for off, not {self.value!r}")

    def reach(self, position: Any) -> tuple[Any, Any]:
        size, origin = self.value if isinstance(self.value, _Moved) else (self.value, 0)
        first = (position - origin) // size * size + origin
        return first, first + size - 1

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        size = self.value
        options = problem.options
        yield Hypothesis("chunk-ignored", "chunk ignored: keys of other chunks are attended to", {"chunk": None})
        if options.get("window") is None:
            sentence = f"the chunk is taken for a sliding window of {size} keys"
            yield Hypothesis("chunk-as-window", sentence, {"chunk": None, "window": (size - 1, size - 1)})
        origins = {1: "start one key late", -1: "start one key early"}
        firsts = {shift(options["align"], *lengths) for lengths in zip(problem.q_lens, problem.kv_lens, strict=True)}
        if len(firsts) == 1:
            origins[firsts.pop()] = "are counted from the first query, not the first key"
        for origin, words in origins.items():
            if origin % size:
                yield Hypothesis("chunk-misplaced", f"the chunks {words}", {"chunk": _Moved(size, origin)})

    def script_hidden(self) -> str:
        return f"key // {self.value} != position // {self.value}"


MEANING = Chunk
