"""One call of a kernel: private inputs in the backend's layout going in, packed results coming out."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from attn_conformance.backends import formats, hardware, needs, storage
from attn_conformance.backends.base import Backend
from attn_conformance.backends.extension import own_copies, tensors_in
from attn_conformance.backends.guard_pages import cushioned
from attn_conformance.backends.layouts import LAYOUTS, Layout
from attn_conformance.backends.layouts.packed import poisons_the_bias, private
from attn_conformance.cases import Case, features
from attn_conformance.cases.features import fp8
from attn_conformance.cases.features.views import HALVES
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.recipes import Assignment, Recipe, follow
from attn_conformance.cases.tensors import TORCH_DTYPES

_SLOTS = ("q", "k", "v", "dout")
_WIDE = (torch.bfloat16, torch.float16, torch.float32)


class Miswired(Exception):
    """What came back has the wrong form, so the adapter is at fault rather than the kernel's arithmetic."""


def device_of(backend: Backend) -> torch.device:
    return torch.device(backend.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def gpu_of(backend: Backend) -> hardware.Gpu | None:
    return hardware.gpu(device_of(backend))


def layout_of(backend: Backend, case: Case | None = None) -> Layout:
    layout = LAYOUTS[backend.layout].with_page_sizes(backend.capabilities.page_sizes)
    return layout if case is None else layout.for_case(case)


def differentiates(backend: Backend, case: Case) -> bool:
    return backend.differentiates(case) and needs.allows_backward(backend, gpu_of(backend), case)


def has_backward(backend: Backend, case: Case) -> bool:
    return differentiates(backend, case) and not case.forward_only


def log_base(backend: Backend) -> float:
    return 2 if backend.lse_base == "2" else math.e


def seeded(function: Any) -> Any:
    """The function, to be called at once, with torch's generator set for its dropout."""
    torch.manual_seed(0)
    return function


def placing(layout: Layout, case: Case, options: dict[str, Any], fill: float) -> Recipe:
    """Makes what the kernel receives. For a variable `x` that it must not share with the problem, that is `x_in`."""
    yield from layout.indices(case)
    for name, value in options.items():
        if torch.is_tensor(value):
            yield Assignment(f"{name}_in", private, name, "device")
    if fill and poisons_the_bias(case) and len(options["bias"]) == case.batch:
        yield Assignment("bias_in", past_each_sequence, "bias_in", "q_lens", "kv_lens", fill=fill)
    yield layout.put_queries("q_in", "q", case, fill)
    yield from layout.put_keys("k", case, fill)
    yield from layout.put_keys("v", case, fill)
    for feature in case.in_use:
        yield from feature.storage(case)
    yield from formats.encoding(case)
    # Last and on the device, because `.to()` and `.clone()` erase strides.
    yield from viewing("q", layout, case, fill)
    if case.kv_format:
        yield from _viewing_rows(layout, case, fill)
    elif case.views[1] in HALVES:
        yield from _in_one_buffer(layout, case, fill)
    else:
        yield from viewing("k", layout, case, fill)
        yield from viewing("v", layout, case, fill)


def _viewing_rows(layout: Layout, case: Case, fill: float) -> Recipe:
    given = {"head_axis": layout.head_axis, "fill": fill}
    if case.views[1] in HALVES:
        yield Assignment("k_in v_in", storage.rows_in_halves, "k_in", "v_in", view=case.views[1], **given)
        return
    for name, view in zip(("k_in", "v_in"), case.views[1:3], strict=True):
        if view != "plain":
            yield Assignment(name, storage.rows_in_view, name, view=view, **given)


def _in_one_buffer(layout: Layout, case: Case, fill: float) -> Recipe:
    strides, offset = storage.geometry(layout.key_shape(case, case.d + case.dv), case.views[1], layout.head_axis)
    yield Assignment("both", storage.side_by_side, "k_in", "v_in")
    yield Assignment("both", storage.strided, "both", strides=strides, offset=offset, fill=fill)
    yield Assignment("k_in v_in", storage.halves, "both", width=case.d)


def past_each_sequence(bias: Tensor, q_lens: tuple[int, ...], kv_lens: tuple[int, ...], *, fill: float) -> Tensor:
    """A ragged batch's bias is as large as its longest sequence needs, and the others own only a corner of theirs."""
    for sequence, (queries, keys) in enumerate(zip(q_lens, kv_lens, strict=True)):
        bias[sequence, :, :, keys:] = fill
        if bias.shape[2] > 1:
            bias[sequence, :, queries:] = fill
    return bias


def viewing(name: str, layout: Layout, case: Case, fill: float) -> Recipe:
    view = case.views[_SLOTS.index(name)]
    if view == "plain":
        return
    shape_of = layout.key_shape if name in ("k", "v") else layout.query_shape
    width = case.d if name in ("q", "k") else case.dv
    strides, offset = storage.geometry(shape_of(case, width), view, layout.head_axis, fp8=name in fp8.stored(case))
    yield Assignment(f"{name}_in", storage.strided, f"{name}_in", strides=strides, offset=offset, fill=fill)


def placing_dout(layout: Layout, case: Case, fill: float) -> Recipe:
    return [layout.put_queries("dout_in", "dout", case, fill), *viewing("dout", layout, case, fill)]


def keyword_values(layout: Layout, case: Case, variables: dict[str, Any]) -> dict[str, Any]:
    """What each keyword is given, once `placing` has been followed."""
    names = (*features.BY_KEYWORD, *layout.all_keywords)
    values = {name: variables.get(f"{name}_in", variables.get(name)) for name in names} | layout.numbers(case)
    if case.extension:  # its functions say what its arguments mean, and are not for the kernel
        values |= {"mask_mod": None, "score_mod": None}
    return values


class Call:
    """`case` says how the problem's tensors are stored, and `fill` is what lies in the storage around them."""

    def __init__(self, backend: Backend, case: Case, problem: Problem, fill: float = 0.0) -> None:
        self.backend = backend
        self.case = case
        self.fill = fill
        self.layout = layout_of(backend, case)
        self.backward = has_backward(backend, case)
        recipe = placing(self.layout, case, dict(problem.options), fill)
        own = {"device": device_of(backend), "own_format": formats.own_format(backend.kv_format)}
        self._variables = follow(recipe, problem.variables | own)
        self.tensors = [self._variables[f"{name}_in"].requires_grad_(self.backward) for name in "qkv"]
        self.options = keyword_values(self.layout, case, self._variables)
        self.options |= own_copies(problem.arguments, device_of(backend))
        if case.learned and self.backward:
            self.options[case.learned].requires_grad_()
        self.move(lambda name, x: cushioned(x))

    def inputs(self) -> dict[str, Tensor]:
        given = dict(zip("qkv", self.tensors, strict=True)) | self.options
        return {name: x.detach() for name, x in tensors_in(given).items()}

    def owned(self) -> dict[str, Tensor]:
        """The tensors that must come back unchanged."""
        written = ("k", "v") if self.case.append else ()
        return {name: x for name, x in self.inputs().items() if name not in written}

    def move(self, place: Callable[[str, Tensor], Tensor]) -> None:
        """Gives the kernel what `place` makes of each tensor and its name."""
        self.tensors = [place(name, x) for name, x in zip("qkv", self.tensors, strict=True)]
        self.options = {name: _with_tensors_placed(name, x, place) for name, x in self.options.items()}

    def attend(self, seed: bool = True) -> tuple[Tensor, Tensor | None]:
        attend = seeded(self.backend.attend) if seed and self.case.random else self.backend.attend
        with torch.set_grad_enabled(self.backward):
            returned = attend(self.tensors, self.options)
        self.out, self.lse = checked(returned, self.tensors[0], self.layout, self.case)
        return self.out, self.lse

    def results(self) -> dict[str, Tensor]:
        results = self._taken([self.layout.take_queries("out")], out=readable(self.out))
        if self.lse is not None:
            results |= self._taken([self.layout.take_lse("lse")], lse=self.lse)
        return results

    def caches(self) -> dict[str, Tensor]:
        """The keys and values that the cache holds now."""
        _, k, v = self.tensors
        taking = [self.layout.take_keys("cached_k"), self.layout.take_keys("cached_v")]
        return self._taken(taking, cached_k=k.detach(), cached_v=v.detach())

    def slots(self) -> Tensor:
        return self._variables["slots"]

    def learned_gradient(self) -> Tensor | None:
        """None if the output does not depend on the option, as far as autograd knows."""
        leaves = [*self.tensors, self.options[str(self.case.learned)]]
        if not self.out.requires_grad:
            return None
        return torch.autograd.grad(self.out, leaves, self.dout(), allow_unused=True)[-1]

    def gradients(self) -> dict[str, Tensor]:
        """For a loss on the output alone."""
        # Zeros have no gradient to lose: a kernel may return fresh ones when no key is visible.
        if not self.out.requires_grad and self.out.any():
            raise Miswired("backward=True, but the output does not require grad; was it detached?")
        return self.packed_gradients(*self.differentiate(self.out, self.dout()))

    def dout(self) -> Tensor:
        return follow(placing_dout(self.layout, self.case, self.fill), dict(self._variables))["dout_in"]

    def lse_gradients(self) -> dict[str, Tensor]:
        """For a loss on the natural-log LSE alone."""
        assert self.lse is not None
        dlse = follow([self.layout.put_lse("dlse_in", "dlse", self.case)], dict(self._variables))["dlse_in"]
        upstream = (dlse.float() * math.log(log_base(self.backend))).to(self.lse)
        gradients = self.packed_gradients(*self.differentiate(self.lse, upstream))
        return {"dq_lse": gradients["dq"], "dk_lse": gradients["dk"]}

    def differentiate(self, result: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
        if not result.requires_grad:
            return tuple(map(torch.zeros_like, self.tensors))
        return torch.autograd.grad(result, self.tensors, upstream, materialize_grads=True)

    def packed_gradients(self, dq: Tensor, dk: Tensor, dv: Tensor) -> dict[str, Tensor]:
        return self._taken(taking_gradients(self.layout), dq=dq, dk=dk, dv=dv)

    def _taken(self, recipe: Recipe, **results: Tensor) -> dict[str, Tensor]:
        taken = follow(recipe, self._variables | results)
        return {name: taken[name] for name in results}


def _with_tensors_placed(name: str, value: Any, place: Callable[[str, Tensor], Tensor]) -> Any:
    if isinstance(value, tuple | list | dict):  # as an extension may give
        return tree_map_only(Tensor, partial(place, name), value)
    return place(name, value) if isinstance(value, Tensor) else value


def readable(x: Tensor) -> Tensor:
    """Few of torch's operations take fp8, and float16 holds it exactly."""
    return x.half() if x.is_floating_point() and x.itemsize == 1 else x


def taking_gradients(layout: Layout) -> list[Assignment]:
    return [layout.take_queries("dq"), layout.take_keys("dk"), layout.take_keys("dv")]


def checked(returned: Any, like: Tensor, layout: Layout, case: Case) -> tuple[Tensor, Tensor | None]:
    """`(out, lse)` from what a backend returned, if it has the form that the layout promises. `like` is its Q."""
    out, lse = _out_and_lse(returned)
    out_axes = layout.query_axes.replace("D", "Dv")
    _check_shape("the output", out, layout.query_shape(case, case.dv), out_axes, layout)
    _check_device("the output", out, like)
    if lse is not None:
        _check_shape("the LSE", lse, layout.lse_shape(case), layout.lse_axes, layout)
        _check_device("the LSE", lse, like)

    if like.itemsize == 1 and "fp8-out" not in case.features:  # no input says which dtype is wanted
        if out.dtype not in _WIDE:
            raise Miswired(f"the output has dtype {out.dtype}; without out_scale it must be bf16, fp16 or fp32")
    elif out.dtype not in _output_dtypes(like, case):
        raise Miswired(f"the output has dtype {out.dtype}, but the inputs have {like.dtype}")
    if lse is not None and lse.dtype not in (*_WIDE, torch.float64):
        raise Miswired(f"the LSE has dtype {lse.dtype}, not a floating-point dtype")
    return out, lse


def _output_dtypes(like: Tensor, case: Case) -> tuple[torch.dtype | None, ...]:
    """That of Q, a wider one, or that of V where V is in 16 bits."""
    wider = torch.float32 if like.itemsize == 2 else None
    return like.dtype, wider, TORCH_DTYPES.get(case.kv_format or "")


def _out_and_lse(returned: Any) -> tuple[Tensor, Tensor | None]:
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    match values:
        case [Tensor() as out] | [Tensor() as out, None]:
            return out, None
        case [Tensor() as out, Tensor() as lse]:
            return out, lse
    kinds = ", ".join(type(value).__name__ for value in values)
    raise Miswired(f"the kernel must return the tensors (out, lse), or out alone; it returned {kinds}")


def _check_shape(what: str, x: Tensor, shape: tuple[int, ...], axes: str, layout: Layout) -> None:
    if x.shape == shape:
        return
    message = f"{what} has shape {tuple(x.shape)}, not {axes} = {shape}"
    if sorted(x.shape) == sorted(shape):
        message += "; transpose it"
        if layout.mistaken_for:
            message += f', or set layout="{layout.mistaken_for}"'
    raise Miswired(message)


def _check_device(what: str, x: Tensor, like: Tensor) -> None:
    if x.device != like.device:
        raise Miswired(f"{what} is on device {x.device}, but the inputs are on {like.device}")
