"""One call of a kernel: private inputs in the backend's layout going in, packed results coming out."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends import storage
from attn_conformance.backends.base import Backend
from attn_conformance.cases.case import PLAIN, Case
from attn_conformance.cases.tensors import K_SCALE, TENSOR_OPTIONS, V_SCALE, Inputs


class BadAnswer(Exception):
    """What came back has the wrong form, so the adapter is at fault rather than the kernel's arithmetic."""


def device_of(backend: Backend) -> torch.device:
    return torch.device(backend.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def has_gaps(backend: Backend, case: Case) -> bool:
    """Whether the tensors of this call lie in storage that it does not wholly own."""
    return backend.layout in ("paged", "cache") or case.views != PLAIN


def cache_plan(backend: Backend, case: Case) -> tuple[list[list[int]], int, int]:
    """The block table, page count and page size. A plain cache is one long page for each sequence."""
    if backend.layout == "cache":
        return [[n] for n in range(case.batch)], case.batch, (max(case.kv) // 64 + 1) * 64
    sizes = backend.capabilities.page_sizes
    page = case.page or (16 if sizes is None or 16 in sizes else sizes[0])
    return *storage.block_table(case.kv, page), page


def plain_options(case: Case) -> dict[str, Any]:
    """The keywords that are not tensors."""
    return {
        **{name: getattr(case, name) for name in ("causal", "align", "window", "softcap", "splits")},
        "scale": case.softmax_scale,
        "k_scale": K_SCALE if case.fp8 else None,
        "v_scale": V_SCALE if case.fp8 else None,
        "max_seqlen_q": max(case.q),
        "max_seqlen_k": max(case.kv),
    }


def integer_options(backend: Backend, case: Case) -> dict[str, list[Any]]:
    """The keywords that say where each sequence lies, which a kernel gets as int32 tensors."""
    if backend.layout in ("bshd", "bhsd"):
        return {}
    queries = {"cu_seqlens_q": [0, *accumulate(case.q)]}
    if backend.layout == "varlen":
        return {**queries, "cu_seqlens_k": [0, *accumulate(case.kv)]}
    return {**queries, "block_table": cache_plan(backend, case)[0], "kv_lens": list(case.kv)}


class Call:
    """Views and poison are built here, last and on the device, because `.to()` and `.clone()` erase strides."""

    def __init__(self, backend: Backend, inputs: Inputs, fill: float = 0.0) -> None:
        self.backend, self.case, self.fill = backend, inputs.case, fill
        self.layout, self.device, self.dtype = backend.layout, device_of(backend), inputs.q.dtype
        self.dense = self.layout in ("bshd", "bhsd")
        self.backward = backend.differentiates(self.case)
        self._inputs = inputs
        self._slots: Tensor | None = None
        case = self.case
        self.options = plain_options(case)
        self.options |= {n: self._private(getattr(inputs, n)) for n in TENSOR_OPTIONS}
        for name, values in integer_options(backend, case).items():
            self.options[name] = torch.tensor(values, dtype=torch.int32, device=self.device)
        q = self._arrange(inputs.q, case.q)
        if self.layout in ("paged", "cache"):
            table, pages, page = cache_plan(backend, case)
            self._slots = storage.slots(table, case.kv, page).to(self.device)
            k, v = (storage.scatter(x.to(self.device), self._slots, pages, page, fill) for x in (inputs.k, inputs.v))
        else:
            k, v = self._arrange(inputs.k, case.kv), self._arrange(inputs.v, case.kv)
        if case.fp8:
            k, v = (k / K_SCALE).to(torch.float8_e4m3fn), (v / V_SCALE).to(torch.float8_e4m3fn)
        self.tensors = [self._view(x, view).requires_grad_(self.backward) for x, view in zip((q, k, v), case.views)]  # noqa: B905

    def _private(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else x.to(self.device, copy=True, memory_format=torch.contiguous_format)

    def _arrange(self, packed: Tensor, lengths: tuple[int, ...]) -> Tensor:
        x = packed.unflatten(0, (len(lengths), lengths[0])) if self.dense else packed
        x = x.transpose(1, 2) if self.layout == "bhsd" else x
        return x.to(self.device, copy=True, memory_format=torch.contiguous_format)

    def _pack(self, x: Tensor) -> Tensor:
        x = x.detach().transpose(1, 2) if self.layout == "bhsd" else x.detach()
        return x.flatten(0, 1) if self.dense else x

    def _view(self, x: Tensor, view: str) -> Tensor:
        if view == "plain":
            return x
        strides, offset = storage.geometry(tuple(x.shape), view, -3 if self.layout == "bhsd" else -2)
        return storage.strided(x, strides, offset, self.fill).detach()

    def owned(self) -> dict[str, Tensor]:
        """The tensors that must come back unchanged."""
        options = {name: x for name, x in self.options.items() if isinstance(x, Tensor)}
        return dict(zip("qkv", (x.detach() for x in self.tensors), strict=True)) | options

    def attend(self) -> None:
        with torch.set_grad_enabled(self.backward):
            answer = self.backend.attend(self.tensors, self.options)
        q, case = self.tensors[0], self.case
        lse_shape = (case.batch, case.heads, case.q[0]) if self.dense else (case.heads, sum(case.q))
        self.out, self.lse = checked(answer, q, (*q.shape[:-1], case.dv), lse_shape, self.layout)

    def results(self) -> dict[str, Tensor]:
        results = {"out": self._pack(self.out)}
        if self.lse is not None:
            results["lse"] = self.lse.detach().mT.flatten(0, -2)[..., None]
        return results

    def gradients(self) -> dict[str, Tensor]:
        """For a loss on the output alone."""
        # Zeros have no gradient to lose: a kernel may return fresh ones when no key is visible.
        if not self.out.requires_grad and self.out.any():
            raise BadAnswer("backward=True, but the output does not require grad; was it detached?")
        dout = self._view(self._arrange(self._inputs.dout, self.case.q), self.case.views[3])
        return dict(zip(("dq", "dk", "dv"), self._differentiate(self.out, dout), strict=True))

    def lse_gradients(self) -> dict[str, Tensor]:
        """For a loss on the natural-log LSE alone."""
        assert self.lse is not None
        dlse = self._inputs.dlse.float() * (math.log(2) if self.backend.lse_base == "2" else 1)
        dlse = dlse.unflatten(0, (self.case.batch, self.case.q[0])) if self.dense else dlse
        dq, dk, _ = self._differentiate(self.lse, dlse.mT.contiguous().to(self.lse))
        return {"dq_lse": dq, "dk_lse": dk}

    def _differentiate(self, result: Tensor, upstream: Tensor) -> list[Tensor]:
        if result.requires_grad:
            dq, dk, dv = torch.autograd.grad(result, self.tensors, upstream, materialize_grads=True)
        else:
            dq, dk, dv = map(torch.zeros_like, self.tensors)
        if self._slots is not None:
            return [dq, dk.flatten(0, 1)[self._slots], dv.flatten(0, 1)[self._slots]]
        return [self._pack(x) for x in (dq, dk, dv)]


def checked(
    answer: Any, like: Tensor, out_shape: tuple[int, ...], lse_shape: tuple[int, ...], layout: str
) -> tuple[Tensor, Tensor | None]:
    """`(out, lse)` from what a backend returned, if it has the form that the layout promises."""
    out, lse, *rest = (*answer, None) if isinstance(answer, tuple | list) and answer else (answer, None, None)
    if len(rest) > 1 or not isinstance(out, Tensor) or not isinstance(lse, Tensor | None):
        kinds = ", ".join(type(x).__name__ for x in (answer if isinstance(answer, tuple | list) else [answer]))
        raise BadAnswer(f"the kernel must return the tensors (out, lse), or out alone; it returned {kinds}")
    axes = {"bshd": ("[B, Sq, Hq, Dv]", "[B, Hq, Sq]"), "bhsd": ("[B, Hq, Sq, Dv]", "[B, Hq, Sq]")}
    names = axes.get(layout, ("[T, Hq, Dv]", "[Hq, T]"))
    for what, x, shape, name in (("the output", out, out_shape, names[0]), ("the LSE", lse, lse_shape, names[1])):
        if x is not None and x.shape != shape:
            other = {"bshd": "bhsd", "bhsd": "bshd"}.get(layout)
            swapped = sorted(x.shape) == sorted(shape)
            hint = "; transpose it" + (f', or set layout="{other}"' if other else "") if swapped else ""
            raise BadAnswer(f"{what} has shape {tuple(x.shape)}, not {name} = {shape}{hint}")
        if x is not None and x.device != like.device:
            raise BadAnswer(f"{what} is on device {x.device}, but the inputs are on {like.device}")
    if out.dtype != like.dtype:
        raise BadAnswer(f"the output has dtype {out.dtype}, but the inputs have {like.dtype}")
    if lse is not None and lse.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise BadAnswer(f"the LSE has dtype {lse.dtype}, not a floating-point dtype")
    return out, lse
