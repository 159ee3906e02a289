"""From a user's tensors, in a kernel's layout, to a problem and an answer. What does not fit is an InputError."""

import math
from contextlib import suppress
from operator import gt
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.layouts import LAYOUTS, Layout
from attn_conformance.backends.layouts.caches import newest_keys
from attn_conformance.backends.layouts.dense import Bshd
from attn_conformance.backends.layouts.varlen import Varlen
from attn_conformance.cases.features import AXES, BY_KEYWORD
from attn_conformance.cases.mod_checks import try_functions
from attn_conformance.cases.problem import GRADIENTS, PER_KEY, Problem, Results
from attn_conformance.cases.recipes import follow
from attn_conformance.cases.tensors import TORCH_DTYPES
from attn_conformance.cases.user_input import InputError
from attn_conformance.clauses import cache, learned_grad
from attn_conformance.direct import stored_rows
from attn_conformance.direct.keywords import INPUTS, LEARNED_GRADIENTS, RESULTS, Given, tidied
from attn_conformance.direct.sequences import Sequences, sequences
from attn_conformance.measure.answer import Answer
from attn_conformance.oracle import checked_options

_NEW = ("k_new", "v_new")
_MAY_BE_FP8 = ("k", "out", "q", "v")
_FORWARD_ONLY = ("k_new", *(keyword for keyword in BY_KEYWORD if keyword.endswith(("_scale", "_cos"))))
_TENSOR_OPTIONS = [keyword for keyword in AXES if not keyword.endswith("_scale")]
_WITH_THE_INPUTS = (*INPUTS, *RESULTS, *_TENSOR_OPTIONS, *_NEW, *LEARNED_GRADIENTS)


def read(given: Given) -> tuple[Problem, Answer]:
    """The answer holds those of the results that are given, which may be none."""
    tidy = tidied(given)
    _take_latent_v(tidy)
    _check_tensors(tidy)
    rows = stored_rows.StoredRows(tidy) if stored_rows.has_rows(tidy) else None
    if rows is None:
        stored_rows.name_16_bits(tidy)
    layout = LAYOUTS[tidy["layout"]]
    dtype = _dtype(tidy)
    try:
        found, options = _fitted(layout, tidy)
    except InputError as error:
        raise InputError(f"{error}{_other_layout(layout, tidy)}") from None

    heads = tidy["q"].shape[layout.head_axis]
    try_functions(options, found.q_lens, found.kv_lens, heads=heads, device=tidy["q"].device)
    learned, further = _learned(tidy, options)
    for name in ("mask", "bias"):
        if options[name] is not None and name != learned:  # a gradient has the shape that the user gave
            options[name] = unexpanded(options[name])
    fp8 = {name: tidy[name].dtype for name in _in_fp8(tidy)}
    for name in fp8:
        if options[f"{name}_scale"] is None:
            options[f"{name}_scale"] = 1.0

    results = _packed(layout, tidy | rows.to_pack if rows else tidy, found, dtype)
    inputs: dict[str, Any] = {name: results.pop(name, None) for name in INPUTS}
    if rows:
        inputs |= rows.values(inputs)
    if "k_new" in tidy:
        # The cache is a result here. The inputs are what it should hold: the old keys, then the new ones.
        further[cache.STEP.name] = {"cached_k": inputs["k"], "cached_v": inputs["v"]}
        newest = newest_keys(found.q_lens, found.kv_lens, tidy["k"].device)
        for name in "kv":
            inputs[name] = inputs[name].index_copy(0, newest, tidy[f"{name}_new"])
    if inputs["dlse"] is not None:
        log_base = math.log(2) if tidy["lse_base"] == "2" else 1
        inputs["dlse"] = inputs["dlse"].double() / log_base
        inputs["dout"], results = _as_second_loss(inputs, results)

    problem = Problem(
        **inputs,
        q_lens=found.q_lens,
        kv_lens=found.kv_lens,
        options=options,
        page=tidy["k"].shape[1] if layout.name == "paged" else None,
        fp8=fp8,
        latent=bool(rows and rows.latent),
        decoded=True,
        appends="k_new" in tidy,
        learned=learned,
    )
    return problem, Answer(results, further, precision=tidy["precision"], lse_base=tidy["lse_base"])


def _take_latent_v(tidy: dict[str, Any]) -> None:
    """With `latent`, V is the first columns of K."""
    if stored_rows.has_rows(tidy) and stored_rows.is_latent(tidy):
        tidy["v"] = tidy.get("k")
    if tidy.get("latent") and "v" not in tidy and isinstance(tidy.get("k"), Tensor):
        if not isinstance(tidy.get("out"), Tensor):
            raise InputError("with latent=True and no v, out must say how many columns of k are v")
        tidy["v"] = tidy["k"][..., : tidy["out"].shape[-1]]


def _learned(given: Given, options: dict[str, Any]) -> tuple[str | None, dict[str, Results]]:
    """The option whose gradient is given, if any, and that gradient as the step's result."""
    names = [name for name in LEARNED_GRADIENTS if name in given]
    if not names:
        return None, {}
    name = names[0]
    option = name.removeprefix("d")
    if len(names) > 1 or "dout" not in given or option not in given:
        raise InputError(f"{name} needs {option} and dout, and dbias and dsinks each need a call of their own")
    if given[name].shape != given[option].shape:
        raise InputError(f"{name} has shape {tuple(given[name].shape)}, but {option} has {tuple(given[option].shape)}")
    return option, {learned_grad.STEP.name: {name: given[name].view_as(options[option])}}


def unexpanded(x: Tensor) -> Tensor:
    """With a length of 1 on each axis that only repeats, so that no copy of it is ever large."""
    return x.detach()[tuple(slice(None if stride else 1) for stride in x.stride())]


def _check_tensors(given: dict[str, Any]) -> None:
    """Also detaches each."""
    for name in _WITH_THE_INPUTS:
        if name not in given and name not in ("q", "k", "v"):
            continue
        tensor = _dense_tensor(name, given.get(name))
        if tensor.device != given["q"].device:
            raise InputError(f"{name} is on {tensor.device}, but q is on {given['q'].device}; move them to one device")
        given[name] = tensor.detach()
    losses = given.keys() & {"dout", "dlse"}
    gradients = given.keys() & {*GRADIENTS}
    if len(losses) > 1:
        raise InputError("the gradients must be those of one loss: give dout or dlse, not both")
    if gradients and not losses:
        raise InputError("gradients need dout, the gradient that was sent into the output")


def _dense_tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        advice = "; pass the LSE as lse=" if name == "out" and isinstance(value, tuple | list) else ""
        raise InputError(f"{name} must be a torch tensor, not {type(value).__name__}{advice}")
    kinds = {"nested": value.is_nested, "on the meta device": value.is_meta, "sparse": value.layout != torch.strided}
    for kind, is_so in kinds.items():
        if is_so:
            raise InputError(f"{name} is {kind}; it must be a dense tensor that holds values")
    return value


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def _in_fp8(given: Given) -> list[str]:
    return [name for name in _MAY_BE_FP8 if name in given and _is_fp8(given[name])]


def _dtype(given: Given) -> torch.dtype:
    """That in which the kernel computed. Checks that each tensor agrees."""
    in_fp8 = _in_fp8(given)
    witness = "out" if "q" in in_fp8 else "q"
    # With fp8 in and out nothing can tell, and bfloat16 holds any fp8 exactly.
    dtype = given[witness].dtype if witness in given and witness not in in_fp8 else torch.bfloat16
    if dtype not in TORCH_DTYPES.values():
        limit = "only kernels that compute in float32, bfloat16 or float16 are judged"
        raise InputError(f"{witness} has dtype {dtype}; {limit}")

    forward_only = [f"an fp8 {name}" for name in in_fp8] + [name for name in _FORWARD_ONLY if name in given]
    if stored_rows.is_scaled(given):
        forward_only.append("kv_format")
        if "k_new" in given:
            raise InputError("k_new cannot be judged together with kv_format; give the cache as it is after the call")
    if forward_only and given.keys() & {"dout", "dlse"}:
        raise InputError(f"with {forward_only[0]} only the forward pass is judged; leave out dout and the gradients")
    if "k_new" in given and in_fp8:
        raise InputError(f"k_new cannot be judged together with an fp8 {in_fp8[0]}")

    for name in (*INPUTS, *RESULTS, *_NEW):
        if name not in given or name in in_fp8:
            continue
        tensor = given[name]
        if name in ("lse", "dlse"):
            if not tensor.is_floating_point() or _is_fp8(tensor):
                raise InputError(f"{name} has dtype {tensor.dtype}, not a floating-point dtype of 16 bits or more")
        elif tensor.dtype not in _may_be(name, dtype, given):
            advice = "the budget follows the dtype, so give each tensor as the kernel took or gave it, with no cast"
            if name == "k" and not tensor.is_floating_point():
                advice = "if it holds the rows of a stored format, say which with kv_format"
            raise InputError(f"{name} has dtype {tensor.dtype}, but {witness} has {dtype}; {advice}")
    return dtype


def _may_be(name: str, dtype: torch.dtype, given: Given) -> tuple[torch.dtype | None, ...]:
    """A result may be wider than the inputs. Where K and V are in 16 bits beside Q, it may have either dtype."""
    of_keys = TORCH_DTYPES.get(given.get("kv_format", ""))
    if name in ("k", "v", *_NEW):
        return (of_keys or dtype,)
    if name == "dout" and "out" in given:
        return dtype, given["out"].dtype
    return dtype, of_keys, torch.float32


def _fitted(layout: Layout, given: Given) -> tuple[Sequences, dict[str, Any]]:
    """Checks every shape, and gives the sequences and the problem's options."""
    _check_input_shapes(layout, given)
    found = sequences(layout, given)
    if "rotary_cos" in given and any(map(gt, found.q_lens, found.kv_lens)):
        raise InputError("rotary embedding turns a new key for each query, so it needs as many keys as queries")
    # With the heads next to last, the tokens come just before them in every layout.
    q = given["q"].transpose(-2, layout.head_axis)
    k = given["k"].transpose(-2, layout.head_axis)
    queries, heads, d = q.shape[-3:]
    _check_result_shapes(layout, given, lse_shape=(*q.shape[:-3], heads, queries))
    has_key_gradients = "dk" in given or "dv" in given
    if has_key_gradients and found.slots is not None and len(found.slots.unique()) < len(found.slots):
        raise InputError("block_table shares pages between sequences, so dk and dv cannot be told apart by sequence")

    most_queries = max(found.q_lens, default=queries)
    most_keys = k.shape[1] if isinstance(layout, Bshd) else max(found.kv_lens, default=0)
    scores = (len(found.q_lens), heads, most_queries, most_keys)
    return found, checked_options(dict(given), scores, d=d, kv_heads=k.shape[-2])


def _check_input_shapes(layout: Layout, given: Given) -> None:
    q = given["q"]
    k = given["k"]
    v = given["v"]
    for name, x, axes in (("q", q, layout.query_axes), ("k", k, layout.key_axes), ("v", v, layout.key_axes)):
        if x.ndim != axes.count(",") + 1:
            raise InputError(f'{name} has shape {tuple(x.shape)}, but in layout="{layout.name}" it is {axes}')
    shapes = f"got q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)}"
    if k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1]:
        may_be_misordered = q.shape[:-1] == v.shape[:-1] or "out" in given
        order = "; the order is out, q, k, v" if may_be_misordered else ""
        raise InputError(f"q and k must share their head dim, and k and v all their other axes; {shapes}{order}")
    heads = q.shape[layout.head_axis]
    kv_heads = k.shape[layout.head_axis]
    if not (heads and kv_heads and q.shape[-1] and v.shape[-1]):
        raise InputError(f"there must be at least one head, of a head dim of at least 1; {shapes}")
    if heads % kv_heads:
        raise InputError(f'in layout="{layout.name}", {kv_heads} KV heads do not divide {heads} query heads; {shapes}')
    if given.keys().isdisjoint(_NEW):
        return
    for name, cached in zip(_NEW, (k, v), strict=True):
        wanted = (len(q), *cached.shape[2:])
        if name not in given or given[name].shape != wanted:
            raise InputError(f"{name} must be [Tq, Hkv, D] = {wanted}: a row for each query")


def _check_result_shapes(layout: Layout, given: Given, *, lse_shape: tuple[int, ...]) -> None:
    out_shape = (*given["q"].shape[:-1], given["v"].shape[-1])
    shapes_and_axes = {
        "out": (out_shape, layout.query_axes),
        "dout": (out_shape, layout.query_axes),
        "lse": (lse_shape, layout.lse_axes),
        "dlse": (lse_shape, layout.lse_axes),
        "dq": (tuple(given["q"].shape), layout.query_axes),
        "dk": (tuple(given["k"].shape), layout.key_axes),
        "dv": (tuple(given["v"].shape), layout.key_axes),
    }
    for name, (should, axes) in shapes_and_axes.items():
        if name in given and given[name].shape != should:
            shape = tuple(given[name].shape)
            raise InputError(f"{name} has shape {shape}, not {axes} = {should}{_likely_mistake(name, shape, should)}")


def _likely_mistake(name: str, shape: tuple[int, ...], should: tuple[int, ...]) -> str:
    if sorted(shape) == sorted(should):
        return "; transpose it"
    if math.prod(shape) == math.prod(should):
        return "; reshape it"
    if "lse" in name and shape[:-1] == should[:-1] and shape[-1] > should[-1]:
        return "; cut off its padding"
    if name in GRADIENTS:
        return "; the order is dq, dk, dv, each shaped like its input"
    return "; the order is out, q, k, v" if name == "out" else ""


def _other_layout(layout: Layout, given: Given) -> str:
    if layout.mistaken_for:
        with suppress(InputError):
            _fitted(LAYOUTS[layout.mistaken_for], given)
            return f'; the shapes fit layout="{layout.mistaken_for}"'
        return '; packed sequences need layout="varlen", "paged" or "cache"' if given["q"].ndim == 3 else ""
    return "; flatten its first two axes, and those of out" if given["q"].ndim == given["k"].ndim == 4 else ""


def _packed(layout: Layout, given: Given, found: Sequences, dtype: torch.dtype) -> Results:
    """The inputs and results with their sequences end to end, as a problem holds them."""
    if found.gapped:
        layout = Varlen("".join(found.gapped))
    own = {name: given[name] for name in (*INPUTS, *RESULTS) if name in given}
    takers = dict.fromkeys(("k", "v", *PER_KEY), layout.take_keys)
    takers |= dict.fromkeys(("lse", "dlse"), layout.take_lse)
    # Not every version of torch can index fp8, and the wider dtypes hold it exactly.
    variables: dict[str, Any] = {name: x.to(dtype) if _is_fp8(x) else x for name, x in own.items()}
    variables |= {"slots": found.slots}
    variables |= {f"{side}_slots": slots for side, slots in found.gapped.items()}
    recipe = [takers.get(name, layout.take_queries)(name) for name in own]
    taken = follow(recipe, variables)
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
