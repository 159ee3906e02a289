"""The two checks that kernel repositories commonly make, on the kind of input that they commonly use."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from attn_conformance.backends.call import Call
from attn_conformance.cases import Case, tensors
from attn_conformance.cases.problem import Problem
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.sections import Section
from planted.fault import Fault

SIZES = ("q=128,kv=128", "q=256,kv=256", "q=113,kv=203", "q=1,kv=512")
OPTIONS = ("", "window=32:", "scale=0.25", "softcap=30", "alibi=1", "sinks=1", "mask=random", "bias=dense")
NAMES = ("allclose", "twice")


def ordinary_cases(fault: Fault) -> Iterator[Case]:
    """A batch of two at each size, causal and not, with each option that the kernel takes on its own."""
    design = fault.design
    shared = f"b=2,d={(design.head_dims or (64,))[-1]},dtype={design.dtypes[0]}"
    for size, causal, option in product(SIZES, ("", f"causal={design.align}"), ("h=4/2", *OPTIONS)):
        heads = "" if option.startswith("h=") else "h=2"
        yield Case.parse(",".join(filter(None, (size, heads, shared, causal, f"align={design.align}", option))))


def _references(problem: Problem, dtype: torch.dtype) -> dict[str, Tensor]:
    """Unfused attention and its gradients in `dtype`, as a test file's own reference would compute them."""
    leaves = [x.to(dtype, copy=True).requires_grad_() for x in (problem.q, problem.k, problem.v)]
    options = problem.options
    q, k, v, dout = (x.unflatten(0, (len(problem.q_lens), -1)).transpose(1, 2) for x in (*leaves, problem.dout))
    k, v = (x.repeat_interleave(problem.group, 1) for x in (k, v))
    (visibility,) = Expected(Section.whole(problem)).visibilities
    x = (q * options["scale"]) @ k.mT
    if options["softcap"]:
        x = options["softcap"] * (x / options["softcap"]).tanh()
    if options["bias"] is not None:
        x = x + options["bias"].to(dtype)
    if options["alibi_slopes"] is not None:
        x = x - (options["alibi_slopes"][:, None, None] * (visibility.position - torch.arange(k.shape[2])).abs()).to(
            dtype
        )
    x = x.masked_fill(~visibility.grid(slice(0, q.shape[2]), slice(0, k.shape[2])), -torch.inf)
    if options["sinks"] is not None:
        x = torch.cat([x, options["sinks"].to(dtype)[:, None, None].expand_as(x[..., :1])], 3)
    out = x.softmax(3)[..., : k.shape[2]].nan_to_num() @ v
    results = out.detach().transpose(1, 2).flatten(0, 1), *torch.autograd.grad(out, leaves, dout.to(dtype))
    return {name: x.double().nan_to_num() for name, x in zip(("out", "dq", "dk", "dv"), results, strict=True)}


class Baselines:
    def __init__(self) -> None:
        self._kept: dict[Case, tuple[dict[str, Tensor], dict[str, float]]] = {}

    def _reference(self, case: Case, problem: Problem) -> tuple[dict[str, Tensor], dict[str, float]]:
        """The float64 results, and the largest error in each of PyTorch in the inputs' dtype."""
        if case not in self._kept:
            right = _references(problem, torch.float64)
            same = _references(problem, problem.q.dtype)
            errors = {name: float((same[name] - x).abs().max()) for name, x in right.items()}
            self._kept[case] = {name: x.float() for name, x in right.items()}, errors
        return self._kept[case]

    def _failed(self, kernel, case: Case, problem: Problem) -> set[str]:
        right, errors = self._reference(case, problem)
        call = Call(kernel, case, problem)
        call.attend()
        results = {"out": call.results()["out"], **(call.gradients() if call.backward else {})}
        failed = set()
        for name, got in results.items():
            if not torch.allclose(got.float(), right[name], rtol=1e-2, atol=1e-2):
                failed.add("allclose")
            if not (got.float() - right[name]).abs().max() <= 2 * errors[name] + 1e-5:
                failed.add("twice")
        return failed

    def catch(self, fault: Fault) -> set[str]:
        """The baselines that fail the faulty kernel on a case where they pass the same kernel without the fault."""
        caught: set[str] = set()
        for case in filter(fault.may_show, ordinary_cases(fault)):
            problem = tensors.build(case)
            if failed := self._failed(fault.kernel, case, problem) - caught:
                caught |= failed - self._failed(fault.mended, case, problem)
            if len(caught) == len(NAMES):
                break
        return caught
