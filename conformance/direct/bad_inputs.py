"""What is not the kernel's fault: inputs that were already bad, and right answers that the dtype cannot hold."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from attn_conformance.cases.problem import PER_KEY, Problem, Results
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.error_places import Spread
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.sections import Section, sections

# Each input, and the result that it is shaped like.
_LIKE = {"q": "dq", "k": "dk", "v": "dv", "dout": "out", "dlse": "lse"}


def _extremes(tensors: list[Tensor]) -> list[tuple[float, float]]:
    """The least and greatest of each, or NaN. It takes one wait for the device, and no copy of a tensor."""
    ends = [end.double() for x in tensors for end in (x.aminmax() if x.numel() else x.new_zeros(2))]
    values = torch.stack(ends).tolist() if ends else []
    return [*zip(values[::2], values[1::2], strict=True)]


class BadInputs:
    """NaN and infinities in a problem's tensors. Only a bias or a sink may be -inf."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.notes = list[str]()
        # The pairs of a sequence and a KV head that they can reach.
        self.reached = torch.zeros(len(problem.q_lens), problem.kv_heads, dtype=torch.bool, device="cpu")
        self.only_hidden = True  # all lie in keys that no query sees
        inputs = {name: x for name in _LIKE if (x := getattr(problem, name)) is not None}
        options = {name: x for name, x in problem.options.items() if torch.is_tensor(x) and x.is_floating_point()}
        both = inputs | options
        for (name, x), (low, high) in zip(both.items(), _extremes([*both.values()]), strict=True):
            if name in inputs and not -math.inf < low <= high < math.inf:
                self._add_input(name, x)
            elif name in options and not (high < math.inf and (low > -math.inf or name in ("bias", "sinks"))):
                self._add_option(name, x)

    def _add_input(self, name: str, x: Tensor) -> None:
        problem = self.problem
        like = _LIKE[name]
        bad = ~x.isfinite()
        whole = Section.whole(problem)
        rows = bad.any(2)
        token, head = divmod(int(rows.flatten().byte().argmax()), x.shape[1])
        sequence, position = whole.place(like, token)
        column = int(bad[token, head].byte().argmax())
        noun = "key" if like in PER_KEY else "query"
        where = f"{name}[seq={sequence}, {noun}={position}, head={head}, dim={column}]"
        spread = Spread(like)
        spread.add(whole, whole.cut(like, bad))
        count = f"{int(bad.sum()):,} of {bad.numel():,} elements are not finite"
        self.notes.append(f"{where} is {x[token, head, column].item()}; {count}, in {spread.places(problem)}")
        lengths = problem.kv_lens if like in PER_KEY else problem.q_lens
        for n, own in enumerate(rows.unflatten(1, (problem.kv_heads, -1)).any(2).cpu().split(lengths)):
            self.reached[n] |= own.any(0)
        self.only_hidden &= like in PER_KEY and not (whole.cut(like, bad) & ~Expected(whole).unseen).any()

    def _add_option(self, name: str, x: Tensor) -> None:
        bad = x.isnan() | (x.isposinf() if name in ("bias", "sinks") else x.isinf())
        first = [int(n) for n in torch.unravel_index(bad.flatten().byte().argmax(), x.shape)]
        self.notes.append(f"{name}{first} is {x[tuple(first)].item()}; {int(bad.sum()):,} of its elements are as bad")
        by_head = bad[None] if x.ndim == 1 else bad.flatten(2).any(2) if x.ndim == 4 else bad.any().view(1, 1)
        by_head = by_head.repeat_interleave(self.problem.heads // by_head.shape[1], 1)
        self.reached |= by_head.unflatten(1, (self.problem.kv_heads, -1)).any(2).cpu()
        self.only_hidden = False

    def without_hidden(self) -> Problem:
        """The same problem, if `only_hidden`: the values of keys that no query sees do not matter."""
        return replace(self.problem, k=self.problem.k.nan_to_num(0, 0, 0), v=self.problem.v.nan_to_num(0, 0, 0))

    def untouched(self) -> Iterator[Section]:
        """The sections that the kernel must get right all the same."""
        for section in sections(self.problem):
            own = self.reached[:, section.kv_heads.start : section.kv_heads.stop].tolist()
            for reached, alike in groupby(section.sequences, own.__getitem__):
                members = [*alike]
                for bad, run in groupby(zip(section.kv_heads, reached, strict=True), lambda pair: pair[1]):
                    if not bad:
                        heads = [head for head, _ in run]
                        yield Section(self.problem, range(members[0], members[-1] + 1), range(heads[0], heads[-1] + 1))


def at_the_limit(results: Results) -> bool:
    """Whether a result holds NaN, an infinity or its dtype's largest value, but for the -inf of an LSE."""
    return any(
        not high < (most := torch.finfo(x.dtype).max) or (not low > -most and (name != "lse" or x.itemsize == 2))
        for (name, x), (low, high) in zip(results.items(), _extremes([*results.values()]), strict=True)
    )


def overflows(problem: Problem, answer: Answer, parts: list[Section]) -> dict[str, str]:
    """For each result whose right value its dtype cannot hold, where that is."""
    found: dict[str, str] = {}
    for section in parts:
        right = Expected(section).reference(answer.precision, answer.losses).right
        # Kernels hold their logits in float32, whether or not they return an LSE.
        dtypes = {"lse": torch.float32} | {name: problem.fp8.get(name, x.dtype) for name, x in answer.main.items()}
        for name, dtype in dtypes.items():
            # Some casts to fp8 saturate, and some give NaN.
            past = right[name].abs() > torch.finfo(dtype).max if dtype.itemsize == 1 else right[name].to(dtype).isinf()
            past &= right[name].isfinite()
            if name not in found and past.any():
                token, head, column = past.nonzero()[0].tolist()
                sequence, position = section.place(name, int(section.in_problem(name, torch.tensor(token))))
                place = f"seq={sequence}, {'key' if name in PER_KEY else 'query'}={position}"
                where = f"{name}[{place}, head={head + section.heads(name).start}{f', dim={column}' * (name != 'lse')}]"
                value = right[name][token, head, column].item()
                most = torch.finfo(dtype).max
                found[name] = f"the right {where} is {value:.7g}, and {dtype} holds at most {most:.7g}"
    return found
