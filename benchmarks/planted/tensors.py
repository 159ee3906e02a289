"""The tensors that a user would have in hand after one call of a kernel, and inputs that are far from noise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.call import Call, placing_dout
from attn_conformance.backends.caller import Caller
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import Case, tensors
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.recipes import follow
from attn_conformance.clauses import dropout, learned_grad
from attn_conformance.measure.answer import Answer
from planted import rows
from planted.fault import put


def in_hand(kernel: Kernel, case: Case, problem: Problem | None = None, loss: str = "out") -> dict[str, Any]:
    """The arguments of `check_attention`, in the kernel's own layout. `loss` is the result that is differentiated."""
    problem = problem or tensors.build(case)
    caller = Caller(kernel, case, problem)
    untouched = Call(kernel, case, problem)
    call = caller.attend(problem)
    given = dict(zip("qkv", untouched.tensors, strict=True))
    given |= dict(zip("kv", call.tensors[1:], strict=True)) if case.append else {}
    given |= {"out": call.out, "lse": call.lse, "align": case.align}
    given |= {name: getattr(kernel, name) for name in ("layout", "lse_base", "precision")}
    given |= {name: untouched.options[name] for name in kernel.keywords}
    if case.kv_format == "custom":
        given["kv_format"] = rows.OWN
    if call.backward:
        recipe = [*placing_dout(call.layout, case, 0.0), call.layout.put_lse("dlse_in", "dlse", case)]
        given[f"d{loss}"] = upstream = follow([*call.layout.indices(case), *recipe], problem.variables)[f"d{loss}_in"]
        with caller.free_memory(backward=True):
            given["grads"] = torch.autograd.grad(given[loss], call.tensors, upstream.to(given[loss].dtype))
    if case.learned and loss == "out":
        given[f"d{case.learned}"] = learned_grad.STEP.run(caller)[f"d{case.learned}"]
    if case.dropout:
        drawn = dropout.with_kept_set(problem, Answer(further={dropout.STEP.name: dropout.STEP.run(caller)}))
        given["dropout_mask"] = drawn.options["dropout_mask"]
    return given


def _token(x: Tensor) -> Tensor:
    return torch.arange(len(x))


def _smooth(x: Tensor) -> Tensor:
    return (torch.arange(x.numel()).view(x.shape) / 97).sin()


def _signs(x: Tensor, period: int) -> Tensor:
    return (1 - 2 * (_token(x) // period % 2))[:, None, None]


def _each(change: Callable[[Tensor], Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    return lambda *noise: tuple(map(change, noise))


# From noise for q, k, v and dout to other tensors of those shapes.
KINDS: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "noise": _each(lambda x: x),
    "ones": _each(torch.ones_like),
    "zeros": _each(torch.zeros_like),
    "constant": lambda q, k, v, dout: (q * 0 + 0.3, k * 0 + 0.7, v * 0 + 0.1, dout * 0 + 0.9),
    "positive": _each(lambda x: x.abs() / 2),
    "small": _each(lambda x: x / 50),
    "whole numbers": _each(torch.round),
    "smooth": _each(_smooth),
    "few tokens": _each(lambda x: x[_token(x) ** 2 % 7 % len(x)]),
    "each token 16 times": _each(lambda x: x[_token(x) // 16]),
    "nearly one token": _each(lambda x: x[:1] + x / 256),
    "one direction": _each(lambda x: x[..., :1] * x[:1]),
    "a shared mean": _each(lambda x: x + 3 * x[:1]),
    "outliers": _each(lambda x: torch.where(x.abs() > 3, x * 30, x)),
    "huge columns": lambda q, k, v, dout: (put(q, (..., 0), 200), put(k, (..., 0), -300), put(v, (..., 1), 900), dout),
    "logits near 1e9": lambda q, k, v, dout: (put(q * 9, (..., 0), 6e4), put(k, (..., 0), 6e4), v.relu(), dout / 99),
    "one heavy key": lambda q, k, v, dout: (q.abs(), put(k, 0, 1.5), v * 0 + 1.1, dout),
    "two that cancel": lambda q, k, v, dout: (q / 64, k[_token(k) % 2], v[:1] * _signs(v, 1), dout[:1] * _signs(q, 1)),
    "halves that cancel": lambda q, k, v, dout: (q / 8, k, v[:1] * _signs(v, len(v) // 2), dout),
    "v is k": lambda q, k, v, dout: (q, k, k, q),
    "v is k, flat": lambda q, k, v, dout: (q / 512, k, k, q),
    "a sum for a loss": lambda q, k, v, dout: (q, k, v, dout * 0 + 1),
    "a sum, v off zero": lambda q, k, v, dout: (q / 4 + 0.5, k, v / 4 + 1.3, dout * 0 + 1),
}


def of_kind(kind: str, case: Case) -> Problem:
    problem = tensors.build(case)
    made = KINDS[kind](*(x.float() for x in (problem.q, problem.k, problem.v, problem.dout)))
    return replace(problem, **{n: x.to(problem.q.dtype) for n, x in zip(("q", "k", "v", "dout"), made, strict=True)})
