"""Watches `flex_attention`: runs a call as its caller meant it to run, and reads what it asked.

A watch runs compiled code eagerly, so that no call is hidden. Eager FlexAttention is another kernel, and holds every
score. So a call that would have been compiled is compiled on its own, with its caller's settings.
"""

import inspect
import math
import sys
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.cases.user_input import InputError
from attn_conformance.direct.checks import check
from attn_conformance.direct.hints import passes_as
from attn_conformance.direct.keywords import Given
from attn_conformance.direct.result import Result, Status

_MODULE = "torch.nn.attention.flex_attention"
_ASKED = ("query", "key", "value", "score_mod", "block_mask", "scale", "kernel_options")


class FlexCall(NamedTuple):
    arguments: Mapping[str, Any]  # of `flex_attention`, with its defaults filled in
    compiler: Any  # what `torch.compile` made of its settings, or None for an eager call


def is_flex(func: Any) -> bool:
    return getattr(func, "__name__", "") == "flex_attention" and hasattr(func, "py_impl")


def is_the_function(function: Any) -> bool:
    """Whether it is `flex_attention`, compiled or not."""
    return _MODULE in sys.modules and inspect.unwrap(function) is sys.modules[_MODULE].flex_attention


def is_block_mask(value: Any) -> bool:
    return _MODULE in sys.modules and isinstance(value, sys.modules[_MODULE].BlockMask)


def call_under_way() -> FlexCall | None:
    """From within the operator. None if that was not reached through `flex_attention`."""
    arguments = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if arguments is None and module == _MODULE and frame.f_code.co_name == "flex_attention":
            arguments = {name: frame.f_locals[name] for name in _ASKED}
        elif arguments is not None and module == "torch._dynamo.eval_frame":
            context = frame.f_locals.get("self")
            if isinstance(context, torch._dynamo.eval_frame.OptimizeContext):
                return FlexCall(arguments, context)
            if isinstance(context, torch._dynamo.eval_frame.DisableContext):
                break
    return None if arguments is None else FlexCall(arguments, None)


def _operator_alone(operator: Any, *arguments: Any) -> Any:
    for tensor in arguments[:3]:  # as `flex_attention` does when it is compiled
        torch._dynamo.mark_static(tensor, -3)
        torch._dynamo.mark_static(tensor, -1)
    out, *statistics = operator(*arguments)
    # The CPU's compiler gives the output alone, and fails on a graph that returns what was not asked for.
    options = arguments[-1]
    asked = (options["OUTPUT_LOGSUMEXP"], options.get("OUTPUT_MAX"))
    return out, *(x if asked[place] else out.new_empty(0) for place, x in enumerate(statistics))


def run(operator: Any, arguments: tuple[Any, ...], call: FlexCall) -> Any:
    if call.compiler is None:
        return operator(*arguments)
    # Past its limit on compilations, which every watched call shares here, torch would run eagerly without a word.
    with torch.compiler.set_stance("default"), torch._dynamo.utils.disable_cache_limit():
        return call.compiler(_operator_alone)(operator, *arguments[: len(_ASKED)])


def of_flex(call: FlexCall, returned: tuple[Tensor, ...]) -> Given:
    arguments = call.arguments
    flex = sys.modules[_MODULE]
    out = returned[0]
    q, k, v = (arguments[name] for name in ("query", "key", "value"))
    if torch.is_autocast_enabled(out.device.type):  # which narrows the inputs after we have seen them
        q, k, v = (tensor.to(out.dtype) for tensor in (q, k, v))
    given = {
        "layout": "bhsd",
        "q": q,
        "k": k.expand(len(q), -1, -1, -1),  # one sequence of keys may serve the whole batch
        "v": v.expand(len(q), -1, -1, -1),
        "out": out,
        "scale": arguments["scale"],
    }
    if arguments["score_mod"] is not flex._identity:
        given["score_mod"] = arguments["score_mod"]
    options = arguments["kernel_options"]
    if options["OUTPUT_LOGSUMEXP"]:
        is_natural = call.compiler is not None and options.get("BACKEND") == "FLASH"
        given["lse"] = returned[1] if is_natural else returned[1] * math.log(2)
    in_tf32 = q.is_cuda and q.dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32
    if in_tf32 or (options.get("PRESCALE_QK") and q.itemsize == 2):
        given["precision"] = "tf32" if in_tf32 else "scores16"
    return given


def layout_told_by(block_mask: Any, tensors: Given) -> Given:
    """A function that takes a block mask most often has FlexAttention's layout, and the mask's lengths show that."""
    third_axes = tuple(size for name in "qk" for size in getattr(tensors[name], "shape", ())[2:3])
    return {"layout": "bhsd"} if third_axes == tuple(block_mask.shape[-2:]) else {}


def check_under(block_mask: Any, given: Given) -> tuple[Given, Result]:
    """A block mask says twice which keys are seen: by its function, and by its lists of blocks."""
    has_function = block_mask.mask_mod is not sys.modules[_MODULE].noop_mask
    if has_function:
        given = {"mask_mod": block_mask.mask_mod, **given}
    result = check(given)
    if result.status != Status.WRONG:
        return given, result
    by_lists = {**given, "mask_mod": _as_listed(block_mask)}
    if not passes_as(by_lists):
        return given, result
    if not has_function:  # as from `BlockMask.from_kv_blocks`, so the lists are all that was asked
        return by_lists, check(by_lists)
    raise InputError(
        "its block mask's lists of blocks disagree with its mask_mod, and the result follows the lists;"
        " build the mask again for this batch, these heads and these lengths"
    )


def _as_listed(block_mask: Any) -> Any:
    """The function within the blocks that are listed as partial, and every key of those listed as full."""
    rows, keys = block_mask.BLOCK_SIZE

    def listed(counts: Tensor | None, indices: Tensor | None) -> Any:
        if counts is None or indices is None:
            return lambda *at: False
        is_entry = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        width = int(indices.masked_fill(~is_entry, 0).max()) + 2
        # The last column takes the unused entries, and then stands for every later block.
        blocks = is_entry.new_zeros(*indices.shape[:-1], width)
        blocks.scatter_(-1, indices.long().masked_fill(~is_entry, width - 1), True)[..., -1] = False
        blocks = blocks[(None,) * (4 - blocks.ndim)]
        batch, heads, tall, _ = blocks.shape
        return lambda b, h, i, j: blocks[b % batch, h % heads, i // rows % tall, (j // keys).clamp(max=width - 1)]

    partial = listed(block_mask.kv_num_blocks, block_mask.kv_indices)
    full = listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)

    def as_listed(*at: Tensor) -> Any:
        return partial(*at) & block_mask.mask_mod(*at) | full(*at)

    return as_listed
