"""What is not the kernel's fault: inputs that were already bad, and right answers that the dtype cannot hold."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from attn_conformance.cases.problem import PER_KEY, Problem, Results
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.error_places import Spread
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.sections import Section, sections

# Each input, and the result that it is shaped like.
_SHAPED_LIKE = {"q": "dq", "k": "dk", "v": "dv", "dout": "out", "dlse": "lse"}
_MAY_BE_MINUS_INF = ("bias", "sinks")


def _extremes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[float, float]]:
    """The least and greatest of each, or NaN. It takes one wait for the device, and no copy of a tensor."""
    pairs = [torch.stack(x.aminmax()) if x.numel() else x.new_zeros(2) for x in tensors.values()]
    values = torch.stack([pair.double() for pair in pairs]).tolist() if pairs else []
    return dict(zip(tensors, map(tuple, values), strict=True))


def _first_true(flags: Tensor) -> int:
    return int(flags.flatten().byte().argmax())


class BadInputs:
    """NaN and infinities in a problem's tensors. Only a bias or a sink may be -inf."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.notes = list[str]()
        # The pairs of a sequence and a KV head that they can reach.
        self.reached = torch.zeros(len(problem.q_lens), problem.kv_heads, dtype=torch.bool, device="cpu")
        self.only_hidden = True  # all lie in keys that no query sees

        inputs = {name: getattr(problem, name) for name in _SHAPED_LIKE if getattr(problem, name) is not None}
        options = {name: x for name, x in problem.options.items() if torch.is_tensor(x) and x.is_floating_point()}
        for name, (low, high) in _extremes(inputs | options).items():
            # Each comparison is false for NaN.
            if high < math.inf and (low > -math.inf or name in _MAY_BE_MINUS_INF):
                continue
            if name in inputs:
                self._add_input(name, inputs[name])
            else:
                self._add_option(name, options[name])

    def _add_input(self, name: str, tensor: Tensor) -> None:
        problem = self.problem
        whole = Section.whole(problem)
        like = _SHAPED_LIKE[name]
        is_per_key = like in PER_KEY
        bad = ~tensor.isfinite()
        bad_rows = bad.any(2)

        token, head = divmod(_first_true(bad_rows), tensor.shape[1])
        column = _first_true(bad[token, head])
        sequence, position = whole.place(like, token)
        where = f"{name}[seq={sequence}, {'key' if is_per_key else 'query'}={position}, head={head}, dim={column}]"
        spread = Spread(like)
        spread.add(whole, whole.cut(like, bad))
        count = f"{int(bad.sum()):,} of {bad.numel():,} elements are not finite"
        self.notes.append(f"{where} is {tensor[token, head, column].item()}; {count}, in {spread.places(problem)}")

        by_kv_head = bad_rows.unflatten(1, (problem.kv_heads, -1)).any(2).cpu()
        for sequence, own in enumerate(by_kv_head.split(problem.kv_lens if is_per_key else problem.q_lens)):
            self.reached[sequence] |= own.any(0)
        if not is_per_key or (whole.cut(like, bad) & ~Expected(whole).unseen).any():
            self.only_hidden = False

    def _add_option(self, name: str, option: Tensor) -> None:
        bad = option.isnan() | (option.isposinf() if name in _MAY_BE_MINUS_INF else option.isinf())
        first = [int(index) for index in torch.unravel_index(torch.tensor(_first_true(bad)), option.shape)]
        value = option[tuple(first)].item()
        self.notes.append(f"{name}{first} is {value}; {int(bad.sum()):,} of its elements are as bad")

        # As [sequences, heads], with a length of 1 for an axis that it does not have.
        if option.ndim == 4:
            by_head = bad.flatten(2).any(2)
        elif option.ndim == 1:
            by_head = bad[None]
        else:
            by_head = bad.any().view(1, 1)
        by_head = by_head.repeat_interleave(self.problem.heads // by_head.shape[1], 1)
        self.reached |= by_head.unflatten(1, (self.problem.kv_heads, -1)).any(2).cpu()
        self.only_hidden = False

    def without_hidden(self) -> Problem:
        """The same problem, if `only_hidden`: the values of keys that no query sees do not matter."""
        return replace(self.problem, k=self.problem.k.nan_to_num(0, 0, 0), v=self.problem.v.nan_to_num(0, 0, 0))

    def untouched(self) -> Iterator[Section]:
        """The sections that the kernel must get right all the same."""
        reached = self.reached.tolist()
        for section in sections(self.problem):
            # A section is a run of sequences by a run of KV heads, so sequences go together where their heads agree.
            for flags, sequences in _runs(section.sequences, reached.__getitem__):
                for is_reached, kv_heads in _runs(section.kv_heads, flags.__getitem__):
                    if not is_reached:
                        yield Section(self.problem, sequences, kv_heads)


def _runs(numbers: range, key: Callable[[int], Any]) -> Iterator[tuple[Any, range]]:
    for value, run in groupby(numbers, key):
        members = [*run]
        yield value, range(members[0], members[-1] + 1)


def at_the_limit(results: Results) -> bool:
    """Whether a result holds NaN, an infinity or its dtype's largest value, but for the -inf of an LSE."""
    for name, (low, high) in _extremes(results).items():
        largest = torch.finfo(results[name].dtype).max
        may_be_minus_inf = name == "lse" and results[name].itemsize > 2  # in 16 bits that may be an overflow
        if not (high < largest and (low > -largest or may_be_minus_inf)):
            return True
    return False


def overflows(problem: Problem, answer: Answer, parts: list[Section]) -> dict[str, str]:
    """For each result whose right value its dtype cannot hold, where that is."""
    dtypes = {"lse": torch.float32}  # kernels hold their logits so, whether or not they return an LSE
    for name, result in answer.main.items():
        dtypes[name] = problem.fp8.get(name, result.dtype)
    found: dict[str, str] = {}
    for section in parts:
        right = Expected(section).reference(answer.precision, answer.losses).right
        for name, dtype in dtypes.items():
            past = _is_past(dtype, right[name])
            if name not in found and past.any():
                token, head, column = past.nonzero()[0].tolist()
                where = _element(section, name, token=token, head=head, column=column)
                value = right[name][token, head, column].item()
                most = torch.finfo(dtype).max
                found[name] = f"the right {where} is {value:.7g}, and {dtype} holds at most {most:.7g}"
    return found


def _is_past(dtype: torch.dtype, right: Tensor) -> Tensor:
    # A cast tells nothing for fp8: some saturate, and some give NaN.
    past = right.abs() > torch.finfo(dtype).max if dtype.itemsize == 1 else right.to(dtype).isinf()
    return past & right.isfinite()


def _element(section: Section, name: str, *, token: int, head: int, column: int) -> str:
    """Spells an element of the section in the problem's terms."""
    sequence, position = section.place(name, int(section.in_problem(name, torch.tensor(token))))
    axes = [f"seq={sequence}", f"key={position}" if name in PER_KEY else f"query={position}"]
    axes.append(f"head={head + section.heads(name).start}")
    if name != "lse":
        axes.append(f"dim={column}")
    return f"{name}[{', '.join(axes)}]"
