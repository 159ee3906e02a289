"""From a user's tensors, in a kernel's layout, to a problem and an answer. What does not fit is an InputError."""

import math
from contextlib import suppress
from dataclasses import replace
from operator import gt
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.layouts import LAYOUTS, Layout
from attn_conformance.backends.layouts.caches import newest_keys
from attn_conformance.backends.layouts.dense import Bshd
from attn_conformance.backends.layouts.varlen import Varlen
from attn_conformance.cases.features import AXES, BY_KEYWORD
from attn_conformance.cases.problem import GRADIENTS, PER_KEY, Problem, Results
from attn_conformance.cases.recipes import follow
from attn_conformance.cases.tensors import TORCH_DTYPES
from attn_conformance.cases.user_input import InputError
from attn_conformance.clauses import cache, learned_grad
from attn_conformance.direct.keywords import INPUTS, LEARNED_GRADIENTS, RESULTS, Given, tidied
from attn_conformance.direct.sequences import Sequences, sequences
from attn_conformance.measure.answer import Answer
from attn_conformance.oracle import checked_options

_NEW = ("k_new", "v_new")
_MAY_BE_FP8 = {"q", "k", "v", "out"}
_FORWARD_ONLY = ("k_new", *(keyword for keyword in BY_KEYWORD if keyword.endswith(("_scale", "_cos"))))
_TENSOR_OPTIONS = [keyword for keyword in AXES if not keyword.endswith("_scale")]
_WITH_THE_INPUTS = (*INPUTS, *RESULTS, *_TENSOR_OPTIONS, *_NEW, *LEARNED_GRADIENTS)


def read(given: Given) -> tuple[Problem, Answer]:
    """The answer holds those of the results that are given, which may be none."""
    tidy = tidied(given)
    if tidy.get("latent") and "v" not in tidy and isinstance(tidy.get("k"), Tensor):
        if not isinstance(tidy.get("out"), Tensor):
            raise InputError("with latent=True and no v, out must say how many columns of k are v")
        tidy["v"] = tidy["k"][..., : tidy["out"].shape[-1]]
    _check_tensors(tidy)
    layout = LAYOUTS[tidy["layout"]]
    dtype = _dtype(tidy)
    try:
        found, options = _fitted(layout, tidy)
    except InputError as error:
        raise InputError(f"{error}{_other_layout(layout, tidy)}") from None
    learned, further = _learned(tidy, options)
    options |= {name: unexpanded(x) for name in {"mask", "bias"} - {learned} if (x := options[name]) is not None}
    fp8 = {name: tidy[name].dtype for name in _MAY_BE_FP8 if name in tidy and _is_fp8(tidy[name])}
    options |= {f"{name}_scale": 1.0 for name in fp8 if options[f"{name}_scale"] is None}
    packed = _packed(layout, tidy, found, dtype)
    inputs: dict[str, Any] = {name: packed.pop(name, None) for name in INPUTS}
    if "k_new" in tidy:
        further[cache.STEP.name] = {f"cached_{name}": inputs[name] for name in "kv"}
        newest = newest_keys(found.q_lens, found.kv_lens, tidy["k"].device)
        inputs |= {name: inputs[name].index_copy(0, newest, tidy[f"{name}_new"]) for name in "kv"}
    if inputs["dlse"] is not None:
        inputs["dlse"] = inputs["dlse"].double() / (math.log(2) if tidy["lse_base"] == "2" else 1)
        inputs["dout"], packed = _as_second_loss(inputs, packed)
    page = tidy["k"].shape[1] if layout.name == "paged" else None
    problem = Problem(**inputs, q_lens=found.q_lens, kv_lens=found.kv_lens, options=options, page=page)
    problem = replace(problem, fp8=fp8, appends="k_new" in tidy, learned=learned)
    return problem, Answer(packed, further, precision=tidy["precision"], lse_base=tidy["lse_base"])


def _learned(given: Given, options: dict[str, Any]) -> tuple[str | None, dict[str, Results]]:
    """The option whose gradient is given, if any, and that gradient as the step's result."""
    names = [name for name in LEARNED_GRADIENTS if name in given]
    if not names:
        return None, {}
    name = names[0]
    option = names[0][1:]
    if names[1:] or "dout" not in given or option not in given:
        raise InputError(f"{name} needs {option} and dout, and dbias and dsinks each need a call of their own")
    if given[name].shape != given[option].shape:
        raise InputError(f"{name} has shape {tuple(given[name].shape)}, but {option} has {tuple(given[option].shape)}")
    return option, {learned_grad.STEP.name: {name: given[name].view_as(options[option])}}


def unexpanded(x: Tensor) -> Tensor:
    """With a length of 1 on each axis that only repeats, so that no copy of it is ever large."""
    return x.detach()[tuple(slice(None if stride else 1) for stride in x.stride())]


def _check_tensors(given: dict[str, Any]) -> None:
    for name in (name for name in _WITH_THE_INPUTS if name in given or name in "qkv"):
        if not isinstance(x := given.get(name), Tensor):
            pair = "; pass the LSE as lse=" * (name == "out" and isinstance(x, tuple | list))
            raise InputError(f"{name} must be a torch tensor, not {type(x).__name__}{pair}")
        if x.is_nested or x.layout != torch.strided or x.is_meta:
            kind = "nested" if x.is_nested else "on the meta device" if x.is_meta else "sparse"
            raise InputError(f"{name} is {kind}; it must be a dense tensor that holds values")
        if x.device != given["q"].device:
            raise InputError(f"{name} is on {x.device}, but q is on {given['q'].device}; move them to one device")
        given[name] = x.detach()
    losses = given.keys() & {"dout", "dlse"}
    gradients = given.keys() & {*GRADIENTS}
    if len(losses) > 1:
        raise InputError("the gradients must be those of one loss: give dout or dlse, not both")
    if gradients and not losses:
        raise InputError("gradients need dout, the gradient that was sent into the output")


def _is_fp8(x: Tensor) -> bool:
    return x.is_floating_point() and x.itemsize == 1


def _dtype(given: Given) -> torch.dtype:
    """That in which the kernel computed."""
    dtype = given["q"].dtype
    of = "q"
    if _is_fp8(given["q"]):  # only the output can tell; bfloat16 holds any fp8 exactly
        dtype = given["out"].dtype if "out" in given and not _is_fp8(given["out"]) else torch.bfloat16
        of = "out"
    if dtype not in TORCH_DTYPES.values():
        raise InputError(
            f"{of} has dtype {dtype}; only kernels that compute in float32, bfloat16 or float16 are judged"
        )
    in_fp8 = [f"an fp8 {name}" for name in sorted(_MAY_BE_FP8) if name in given and _is_fp8(given[name])]
    forward_only = [*in_fp8, *(name for name in _FORWARD_ONLY if name in given)]
    if forward_only and given.keys() & {"dout", "dlse"}:
        raise InputError(f"with {forward_only[0]} only the forward pass is judged; leave out dout and the gradients")
    if "k_new" in given and in_fp8:
        raise InputError(f"k_new cannot be judged together with {in_fp8[0]}")
    for name in (name for name in (*INPUTS, *RESULTS, *_NEW) if name in given):
        x = given[name]
        if name in ("lse", "dlse"):
            if not x.is_floating_point() or _is_fp8(x):
                raise InputError(f"{name} has dtype {x.dtype}, not a floating-point dtype of 16 bits or more")
        elif x.dtype != dtype and not (name in _MAY_BE_FP8 and _is_fp8(x)):
            advice = "the budget follows the dtype, so give each tensor as the kernel took or gave it, with no cast"
            raise InputError(f"{name} has dtype {x.dtype}, but {of} has {dtype}; {advice}")
    return dtype


def _fitted(layout: Layout, given: Given) -> tuple[Sequences, dict[str, Any]]:
    """Checks every shape, and gives the sequences and the problem's options."""
    q = given["q"]
    k = given["k"]
    v = given["v"]
    for name, x, axes in (("q", q, layout.query_axes), ("k", k, layout.key_axes), ("v", v, layout.key_axes)):
        if x.ndim != axes.count(",") + 1:
            raise InputError(f'{name} has shape {tuple(x.shape)}, but in layout="{layout.name}" it is {axes}')
    shapes = f"got q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)}"
    if k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1]:
        order = "; the order is out, q, k, v" * (q.shape[:-1] == v.shape[:-1] or "out" in given)
        raise InputError(f"q and k must share their head dim, and k and v all their other axes; {shapes}{order}")
    heads = q.shape[layout.head_axis]
    kv_heads = k.shape[layout.head_axis]
    if not (heads and kv_heads and q.shape[-1] and v.shape[-1]):
        raise InputError(f"there must be at least one head, of a head dim of at least 1; {shapes}")
    if heads % kv_heads:
        raise InputError(f'in layout="{layout.name}", {kv_heads} KV heads do not divide {heads} query heads; {shapes}')
    for name, cached in zip(_NEW, (k, v), strict=True) if given.keys() & {*_NEW} else ():
        if name not in given or given[name].shape != (len(q), *cached.shape[2:]):
            raise InputError(f"{name} must be [Tq, Hkv, D] = {(len(q), *cached.shape[2:])}: a row for each query")
    found = sequences(layout, given)
    if "rotary_cos" in given and any(map(gt, found.q_lens, found.kv_lens)):
        raise InputError("rotary embedding turns a new key for each query, so it needs as many keys as queries")
    queries = q.transpose(-2, layout.head_axis).shape[-3]
    out = (*q.shape[:-1], v.shape[-1])
    lse = (*q.shape[:-3], heads, queries)
    wanted = {"out": out, "dout": out, "lse": lse, "dlse": lse, "dq": q.shape, "dk": k.shape, "dv": v.shape}
    for name in (name for name in wanted if name in given and given[name].shape != wanted[name]):
        axes = layout.lse_axes if "lse" in name else layout.key_axes if name in PER_KEY else layout.query_axes
        shape = tuple(given[name].shape)
        should = tuple(wanted[name])
        raise InputError(f"{name} has shape {shape}, not {axes} = {should}{_likely_mistake(name, shape, should)}")
    if found.slots is not None and given.keys() & {"dk", "dv"} and len(found.slots.unique()) < len(found.slots):
        raise InputError("block_table shares pages between sequences, so dk and dv cannot be told apart by sequence")
    scores = (len(found.q_lens), heads, max(found.q_lens, default=queries), max(found.kv_lens, default=0))
    if isinstance(layout, Bshd):
        scores = (*scores[:3], k.transpose(-2, layout.head_axis).shape[1])
    return found, checked_options(dict(given), scores, q.shape[-1], kv_heads)


def _likely_mistake(name: str, shape: tuple[int, ...], should: tuple[int, ...]) -> str:
    if sorted(shape) == sorted(should):
        return "; transpose it"
    if math.prod(shape) == math.prod(should):
        return "; reshape it"
    if "lse" in name and shape[:-1] == should[:-1] and shape[-1] > should[-1]:
        return "; cut off its padding"
    if name in GRADIENTS:
        return "; the order is dq, dk, dv, each shaped like its input"
    return "; the order is out, q, k, v" * (name == "out")


def _other_layout(layout: Layout, given: Given) -> str:
    if layout.mistaken_for:
        with suppress(InputError):
            _fitted(LAYOUTS[layout.mistaken_for], given)
            return f'; the shapes fit layout="{layout.mistaken_for}"'
        return '; packed sequences need layout="varlen", "paged" or "cache"' * (given["q"].ndim == 3)
    return "; flatten its first two axes, and those of out" * (given["q"].ndim == given["k"].ndim == 4)


def _packed(layout: Layout, given: Given, found: Sequences, dtype: torch.dtype) -> Results:
    layout = Varlen("".join(found.gapped)) if found.gapped else layout
    own = {name: given[name] for name in (*INPUTS, *RESULTS) if name in given}
    takers = dict.fromkeys(("k", "v", *PER_KEY), layout.take_keys) | dict.fromkeys(("lse", "dlse"), layout.take_lse)
    # Not every version of torch can index fp8, and the wider dtypes hold it exactly.
    variables = {name: x.to(dtype) if _is_fp8(x) else x for name, x in own.items()} | {"slots": found.slots}
    variables |= {f"{side}_slots": slots for side, slots in found.gapped.items()}
    taken = follow((takers.get(name, layout.take_queries)(name) for name in own), variables)
    return {name: taken[name] for name in own}


def _as_second_loss(inputs: dict[str, Any], results: Results) -> tuple[Tensor, Results]:
    """The judge takes a loss on the LSE only after one on the output, so that one is zero here."""
    if "lse" not in results:
        raise InputError("dlse needs lse, the result that it was sent into")
    of_lse = {f"{name}_lse": results[name] for name in ("dq", "dk") if name in results}
    zeros = {name: torch.zeros_like(inputs[name[1]]) for name in GRADIENTS} if of_lse else {}
    if "dv" in results:  # the LSE does not depend on V, so a dV that is given is held to that zero
        zeros.pop("dv", None)
    dout = inputs["q"].new_zeros(*inputs["q"].shape[:2], inputs["v"].shape[2])
    return dout, results | zeros | of_lse
