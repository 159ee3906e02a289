"""Calls a user's `mask_mod` or `score_mod`, and turns whatever is wrong with it into one clear InputError."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations, product
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from attn_conformance.cases.mods import Mod, OnDevice, in_one_dtype, on_grid
from attn_conformance.cases.user_input import InputError

# The options that are such functions. Only an extension has the last.
FUNCTIONS = ("mask_mod", "score_mod", "also_visible")
_UNLIKE_LENGTHS = (2, 3, 5, 7)  # so that an operation that mixes axes shows in its shape


class _Unmapped(OnDevice):
    """With plain numbers for indices, one that is out of range is an exception, and not a fault on the device."""

    def apply(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*in_one_dtype(func, args), **kwargs)


@contextmanager
def blaming(name: str, where: str = "") -> Iterator[None]:
    """What a user's function raises is a fault of that function, and never of the kernel."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        said = str(error).partition("\n")[0]
        if "vmap" in said and "random" in said:
            raise InputError(f"{name} draws random numbers; draw them first, and let it index them") from None
        if "vmap" in said and ("control flow" in said or ".item()" in said):
            advice = "use torch.where, & and | in place of if, and, or, min and max"
            raise InputError(f"{name} reads the value of a tensor, which FlexAttention forbids; {advice}") from None
        raise InputError(f"{name} raised {type(error).__name__}{where}: {said}") from None


class _Elementwise(OnDevice):
    """Raises at the first operation that does not keep to one number for each query and key."""

    def apply(self, func: Any, args: Any, kwargs: Any) -> Any:
        value = super().apply(func, args, kwargs)
        if isinstance(value, torch.dtype | torch.device):
            return value
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if func in (Tensor.__getitem__, Tensor.new_ones, Tensor.new_zeros):  # their first does not count
            tensors = tensors[1:]
        shapes = [x.shape for x in tensors]
        if any(len(shape) not in (0, 4) for shape in shapes) or value.shape != torch.broadcast_shapes(*shapes):
            raise TypeError("not elementwise")
        # A tensor of one number widens another such tensor, and does not widen one with axes.
        if any(torch.result_type(x, y) != torch.promote_types(x.dtype, y.dtype) for x, y in combinations(tensors, 2)):
            raise TypeError("not in the same dtype")
        return value


def broadcasts(name: str, mod: Mod, *arguments: Tensor) -> bool:
    """Whether the function may be given whole axes of indices, which is several times quicker than vmap."""
    indices = [index[:1].expand(length) for index, length in zip(arguments[-4:], _UNLIKE_LENGTHS, strict=True)]
    scores = [score.expand(_UNLIKE_LENGTHS) for score in arguments[:-4]]
    with torch.no_grad():
        evaluated(name, mod, *arguments)
        try:
            _by_broadcasting(mod, *scores, *indices, mode=_Elementwise(arguments[-1].device))
        except Exception:
            return False
    return True


def _by_broadcasting(mod: Mod, *arguments: Tensor, mode: OnDevice | None) -> Tensor:
    mode = mode or OnDevice(arguments[-1].device)
    scores = [score if score.ndim else score.view(1, 1, 1, 1) for score in arguments[:-4]]
    indices = [index.view([-1 if axis == own else 1 for axis in range(4)]) for own, index in enumerate(arguments[-4:])]
    value = mode.call(mod, *scores, *indices)
    return value if value.ndim else value.view(1, 1, 1, 1)


def evaluated(name: str, mod: Mod, *arguments: Tensor, mode: OnDevice | None = None, whole: bool = False) -> Tensor:
    """As `on_grid`, with a length of 1 on each axis that the value does not depend on.

    `whole` is for a function that `broadcasts`.
    """
    with blaming(name):
        value = (_by_broadcasting if whole else on_grid)(mod, *arguments, mode=mode)
    if value.ndim != 4:
        raise InputError(f"{name} must give one value for a query and a key, not shape {tuple(value.shape[4:])}")
    takes_a_score = len(arguments) > 4
    if (value.dtype == torch.bool) == takes_a_score:
        raise InputError(f"{name} must give {'a number' if takes_a_score else 'a bool'}, not {value.dtype}")
    return value[tuple(slice(None if stride else 1) for stride in value.stride())]


def try_functions(
    options: Mapping[str, Any], q_lens: Sequence[int], kv_lens: Sequence[int], *, heads: int, device: torch.device
) -> None:
    """Raises an InputError unless each function works on the last of each index."""
    for name in FUNCTIONS:
        if options.get(name) is not None:
            _try(name, options[name], _corners(q_lens, kv_lens, heads), device)


def _corners(q_lens: Sequence[int], kv_lens: Sequence[int], heads: int) -> list[tuple[int, int, int, int]]:
    live = [n for n in range(len(q_lens)) if q_lens[n] and kv_lens[n]]
    if not live:
        return []
    telling = {live[-1], max(live, key=q_lens.__getitem__), max(live, key=kv_lens.__getitem__)}
    return [(n, heads - 1, *ends) for n in sorted(telling) for ends in product((0, q_lens[n] - 1), (0, kv_lens[n] - 1))]


def _try(name: str, mod: Any, corners: list[tuple[int, int, int, int]], device: torch.device) -> None:
    if not callable(mod):
        advice = "; pass its .mask_mod" if hasattr(mod, "mask_mod") else ""
        raise InputError(f"{name} must be a function, not {type(mod).__name__}{advice}")
    for corner in corners:
        where = " at b={}, h={}, q_idx={}, kv_idx={}".format(*corner)
        with torch.inference_mode(False), torch.no_grad():
            scores = [torch.zeros((), dtype=torch.float64, device=device)] if name == "score_mod" else []
            given = [*scores, *torch.tensor(corner, device=device)]
            with blaming(name, where), _Unmapped(device):
                mod(*given)
        if any(x._version for x in given):
            raise InputError(f"{name} writes into one of its arguments; make a new tensor instead")
