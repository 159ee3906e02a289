"""What `mask_mod` and `score_mod` share: where they are evaluated, and how kernels slip with them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from attn_conformance.blocks import Block
from attn_conformance.cases.mod_checks import FUNCTIONS, broadcasts, evaluated
from attn_conformance.cases.mods import Mod, OnDevice
from attn_conformance.cases.problem import Problem
from attn_conformance.features.meaning import Hypothesis, Meaning

T = TypeVar("T")


class Part(NamedTuple):
    """Which of a problem's sequences and heads are at hand. It is the option `part` of a `Visibility`."""

    sequences: Sequence[int]
    heads: Sequence[int]
    has_scores: bool
    device: torch.device
    of_functions: dict[Any, Any]  # the problem's


class ModMeaning(Meaning):
    name: str
    further_names: tuple[str, ...] = ()

    @property
    def functions(self) -> dict[str, Mod]:
        names = (self.name, *self.further_names)
        return {name: self.options[name] for name in names if self.options.get(name) is not None}

    @property
    def part(self) -> Part:
        return self.options["part"]

    @cached_property
    def _planes(self) -> list[Tensor]:
        # A copy that blocks would wait for all the work that the device has queued.
        numbers = (self.part.sequences, self.part.heads)
        return [torch.tensor(each).to(self.part.device, non_blocking=True) for each in numbers]

    def indices(self, block: Block | None) -> list[Tensor]:
        """b, h, q_idx and kv_idx of a block, or of the first query and key."""
        device = self.part.device
        if block is None:
            first = torch.zeros(1, dtype=torch.int64, device=device)
            return [*self._planes, first, first]
        keys = torch.arange(block.keys.start, block.keys.stop, device=device)
        return [*self._planes, block.position[:, 0] - block.shift, keys]

    def remembered(self, what: str, function: Mod, find: Callable[[], T]) -> T:
        known = self.part.of_functions
        key = (what, id(function))
        if key not in known:
            known[key] = (find(), function)  # held, so that its id stays its own
        return known[key][0]

    def evaluate(self, name: str, block: Block | None, *scores: Tensor, mode: OnDevice | None = None) -> Tensor | None:
        """One of `functions`, or None where there is no query or no key."""
        function = self.functions[name]
        indices = self.indices(block)
        if not self.part.has_scores or not all(map(len, indices)):
            return None
        if any(score.requires_grad for score in scores):  # the judge's own tensors cannot be saved for a backward pass
            indices = [index.clone() for index in indices]
        zeros = (score.new_zeros(()) for score in scores)
        whole = self.remembered("broadcasts", function, lambda: broadcasts(name, function, *zeros, *self.indices(None)))
        return evaluated(name, function, *scores, *indices, mode=mode, whole=whole)

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        extension = problem.options.get("extension")
        kind = "extension" if extension else self.name.replace("_", "-")
        ignored = f"{kind}-ignored"
        counted = self.name == "mask_mod"
        if extension:
            yield Hypothesis(ignored, f"the extension {extension} is ignored", dict.fromkeys(FUNCTIONS))
        for name, function in self.functions.items():
            whose = f"the {name} of the extension {extension}" if extension else name
            yield Hypothesis(ignored, f"{whose} is ignored", {name: None}, counted=counted)
            for words, misread in _misreadings(problem).items():
                options = {name: _reading(function, misread)}
                yield Hypothesis(f"{kind}-misindexed", f"{whose} {words}", options, counted=counted, unless=ignored)


def _misreadings(problem: Problem) -> Mapping[str, Any]:
    """Each stays within the indices that the function is known to take."""
    ways: dict[str, Any] = {}
    if len(problem.q_lens) > 1 and len({*zip(problem.q_lens, problem.kv_lens, strict=True)}) == 1:
        ways["is that of the first sequence for all"] = lambda b, h, i, j: (b * 0, h, i, j)
    if problem.heads > 1:
        ways["is that of the first head for all"] = lambda b, h, i, j: (b, h * 0, i, j)
    if 1 < problem.kv_heads < problem.heads:
        ways["gets the KV head in place of the query head"] = lambda b, h, i, j: (b, h // problem.group, i, j)
    if problem.q_lens == problem.kv_lens:
        ways["gets q_idx and kv_idx swapped"] = lambda b, h, i, j: (b, h, j, i)
    return ways


def _reading(mod: Mod, misread: Any) -> Any:
    """As an option of a hypothesis, where a function stands for what makes the option."""
    return lambda own: lambda *arguments: mod(*arguments[:-4], *misread(*arguments[-4:]))
