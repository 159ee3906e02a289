"""Canaries around what a kernel allocates on the CPU, where torch's allocator cannot be replaced.

A dispatch mode sees each operator that the kernel calls, and moves each new tensor between two runs of canaries before
the kernel gets it. Memory that does not come from an operator, such as numpy's or compiled code's, is not seen.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from attn_conformance.backends.guard_pages import CANARY, Side, moved

_CANARIES = 2**12  # bytes on each side; a multiple of torch's alignment
_ON_THE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class HostWrite(NamedTuple):
    address: int | None  # of the tensor's storage; None if the tensor has been freed
    size: int
    owner: str
    side: Side
    reach: int  # how many bytes away the furthest changed canary lies


class HostCanaries(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.owner = ""  # the pass that is under way
        self._live: dict[int, tuple[np.ndarray, str]] = {}  # by address: the room with its canaries, and the owner
        self._of_freed: list[HostWrite] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch.compile would run the kernel uncompiled."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or the first operator would import the compiler, which takes seconds."""
        return False

    def watches(self, x: Tensor) -> bool:
        return x.untyped_storage().data_ptr() in self._live

    def writes(self) -> list[HostWrite]:
        found = list(self._of_freed)
        for address, (room, owner) in list(self._live.items()):
            found += _writes(room, address=address, owner=owner)
        return found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten" or "attention" in func.__name__:
            # This is the kernel itself. Moving its results afterwards would show nothing, so look inside.
            with self:
                return func.redispatch(_ON_THE_CPU, *args, **kwargs)
        returned = func(*args, **kwargs)
        if any(result.alias_info for result in func._schema.returns):
            return returned
        given = {_address(x) for x in tree_leaves((args, kwargs))}
        return tree_map(lambda x: x if _address(x) in given or not _address(x) else self._placed(x), returned)

    def _placed(self, x: Tensor) -> Tensor:
        room = torch.empty(x.untyped_storage().nbytes() + 2 * _CANARIES, dtype=torch.uint8).numpy()
        room[:_CANARIES] = CANARY
        room[-_CANARIES:] = CANARY
        inside = room[_CANARIES:-_CANARIES]
        placed = moved(x, torch.from_numpy(inside))
        self._live[_address(placed)] = (room, self.owner)
        weakref.finalize(inside, self._freed, _address(placed))
        return placed

    def _freed(self, address: int) -> None:
        room, owner = self._live.pop(address)
        self._of_freed += _writes(room, address=None, owner=owner)


def _address(x: object) -> int:
    """0 for anything but a plain tensor with some bytes on the CPU."""
    if type(x) is not Tensor or x.device.type != "cpu" or x.layout != torch.strided:
        return 0
    storage = x.untyped_storage()
    return storage.data_ptr() if storage.nbytes() else 0


def _writes(room: np.ndarray, *, address: int | None, owner: str) -> list[HostWrite]:
    canary = bytes([CANARY])
    reaches: dict[Side, int] = {
        "before": len(room[:_CANARIES].tobytes().lstrip(canary)),
        "past": len(room[-_CANARIES:].tobytes().rstrip(canary)),
    }
    size = len(room) - 2 * _CANARIES
    return [HostWrite(address, size, owner, side, reach) for side, reach in reaches.items() if reach]
