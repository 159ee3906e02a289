"""The two checks that kernel repositories commonly make, on the kind of input that they commonly use."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from attn_conformance.backends.call import Call
from attn_conformance.cases import Case, tensors
from attn_conformance.cases.tensors import Inputs
from attn_conformance.judge.problems import pack, problems
from attn_conformance.oracle import Attention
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


def _plain(problem: Attention, dout: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Unfused attention and its gradients in `dtype`, as a test file's own reference would compute them."""
    q, k, v = (x.to(dtype, copy=True).requires_grad_() for x in (problem.q, problem.k, problem.v))
    whole = slice(0, q.shape[2]), slice(0, k.shape[2])
    x = (q * problem.scale) @ k.mT
    if problem.softcap:
        x = problem.softcap * (x / problem.softcap).tanh()
    if problem.bias is not None:
        x = x + problem.bias.to(dtype)
    if problem.alibi_slopes is not None:
        x = x - (problem.alibi_slopes[:, None, None] * problem.distance(*whole)).to(dtype)
    if (visible := problem.visible(*whole)) is not None:
        x = x.masked_fill(~visible, -torch.inf)
    if problem.sinks is not None:
        x = torch.cat([x, problem.sinks.to(dtype)[:, None, None].expand_as(x[..., :1])], 3)
    out = x.softmax(3)[..., whole[1]].nan_to_num() @ v
    return out.detach(), *torch.autograd.grad(out, (q, k, v), dout.to(dtype))


def _references(inputs: Inputs, dtype: torch.dtype) -> dict[str, Tensor]:
    case, (problem,) = inputs.case, problems(inputs)
    dout = inputs.dout.unflatten(0, (case.batch, -1)).transpose(1, 2)
    out, dq, *per_key = _plain(problem, dout, dtype)
    dk, dv = (x.unflatten(1, (case.kv_heads, -1)).sum(2) for x in per_key)
    return {name: pack([x]).double().nan_to_num() for name, x in {"out": out, "dq": dq, "dk": dk, "dv": dv}.items()}


class Baselines:
    def __init__(self) -> None:
        self._kept: dict[Case, tuple[dict[str, Tensor], dict[str, float]]] = {}

    def _reference(self, inputs: Inputs) -> tuple[dict[str, Tensor], dict[str, float]]:
        """The float64 results, and the largest error in each of PyTorch in the inputs' dtype."""
        if inputs.case not in self._kept:
            right, same = _references(inputs, torch.float64), _references(inputs, inputs.q.dtype)
            errors = {name: float((same[name] - x).abs().max()) for name, x in right.items()}
            self._kept[inputs.case] = {name: x.float() for name, x in right.items()}, errors
        return self._kept[inputs.case]

    def _failed(self, kernel, inputs: Inputs) -> set[str]:
        right, errors = self._reference(inputs)
        call = Call(kernel, inputs)
        call.attend()
        results, failed = {"out": call.results()["out"], **(call.gradients() if call.backward else {})}, set()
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
            inputs = tensors.build(case)
            if failed := self._failed(fault.kernel, inputs) - caught:
                caught |= failed - self._failed(fault.mended, inputs)
            if len(caught) == len(NAMES):
                break
        return caught
