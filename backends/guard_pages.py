"""Memory in which an overrun shows. Each block lies in a mapping of its own, with nothing mapped on either side.

A block that touches an end of its mapping has a guard there: any access past it ends the process. Elsewhere it has
canaries, bytes of a known value that show a write and do no harm.
"""

import ctypes
import mmap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Side = Literal["before", "past"]

GAP = 2**25  # left unmapped on each side of a mapping
TORCH_ROUNDING = 512  # of the size and the address of every CUDA allocation
CANARIES = 2**15  # bytes on each side of a block
MARGIN = 2**21  # mapped on each side of a block that has no guard
# A read past an index tensor must find a valid index, or the kernel would go on to fault somewhere else.
_INDEX_CANARY = 0
CANARY = 0xA5
_MOST_UNCHECKED = 32
_CUSHION = 2**13
_MOST_CUSHIONED = 2**22


class Memory(Protocol):
    def map(self, size: int) -> int:
        """The address of a new mapping, with a gap on each side."""

    def fill(self, address: int, size: int, byte: int) -> None: ...

    def read(self, spans: list[tuple[int, int]]) -> list[bytes]:
        """What lies at each address and size, once all work is done."""


class HostMemory:
    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []

    def map(self, size: int) -> int:
        self._mappings.append(mmap.mmap(-1, size + 2 * GAP, flags=mmap.MAP_PRIVATE))
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._mappings[-1]))
        for gap in (start, start + GAP + size):
            if ctypes.CDLL(None).mprotect(ctypes.c_void_p(gap), ctypes.c_size_t(GAP), 0):
                raise OSError("mprotect failed")
        return start + GAP

    def fill(self, address: int, size: int, byte: int) -> None:
        ctypes.memset(address, byte, size)

    def read(self, spans: list[tuple[int, int]]) -> list[bytes]:
        return [ctypes.string_at(*span) for span in spans]


class Key(NamedTuple):
    """Finds the same block again in another call."""

    owner: str  # an input's name, or the pass in which the kernel allocated it
    size: int
    number: int  # among those of that owner and size


class Guard(NamedTuple):
    side: Side
    rounded: bool = False  # the block takes as much room as torch would give it


@dataclass(eq=False)
class Allocation:
    key: Key | None  # None for our own
    mapping: tuple[int, int]  # address and size
    address: int
    canary: int


class Write(NamedTuple):
    key: Key
    side: Side
    reach: int  # how many bytes away the furthest changed canary lies


def moved(x: Tensor, room: Tensor) -> Tensor:
    """`x`, with its strides, in the storage of `room`."""
    storage = room.untyped_storage().copy_(x.untyped_storage())
    copy = x.detach().new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def cushioned(x: Tensor) -> Tensor:
    """For ordinary calls on the CPU: with spare room on each side, a small overrun cannot damage the heap."""
    size = x.untyped_storage().nbytes()
    if x.device.type != "cpu" or not 0 < size <= _MOST_CUSHIONED:
        return x
    room = torch.empty(size + 2 * _CUSHION, dtype=torch.uint8).numpy()
    room[:_CUSHION] = 0
    room[-_CUSHION:] = 0
    return moved(x, torch.from_numpy(room[_CUSHION:-_CUSHION]))


def _holds_indices(x: Tensor | None) -> bool:
    return x is not None and x.dtype in (torch.int32, torch.int64)


class Guards:
    """Places blocks. On a GPU it is torch's allocator, and so it places a kernel's results and scratch too."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.mapped_bytes = 0
        self.tight = True  # inputs are aligned only as a slice of a tensor would be
        # Index tensors too start on 16 bytes. Triton compiles a kernel anew for each set of pointers that do not.
        self.whole_words = False
        self.placed: dict[Key, int] = {}  # the addresses given out since `trial` began
        self._plan: Callable[[Key], Guard | None] = lambda key: None
        self._owner: str | None = None
        self._input: Tensor | None = None  # the one being placed
        self._numbers: Counter[tuple[str, int]] = Counter()
        self._spare: defaultdict[int, list[int]] = defaultdict(list)
        self._live: dict[int, Allocation] = {}
        self._freed: list[Allocation] = []
        self._writes: list[Write] | None = None

    @contextmanager
    def trial(self, plan: Callable[[Key], Guard | None] | None) -> Iterator[list[Write]]:
        """`plan` gives each block its guard. With no plan none has one, and the list then takes the writes seen."""
        self._check([])
        writes = list[Write]()
        self._plan = plan or (lambda key: None)
        self._writes = None if plan else writes
        self._numbers.clear()
        self.placed = {}
        try:
            yield writes
            self._check([self._live[at] for at in self.placed.values() if at in self._live])
        finally:
            self._writes = None

    @contextmanager
    def owned_by(self, owner: str) -> Iterator[None]:
        self._owner = owner
        try:
            yield
        finally:
            self._owner = None

    def copy(self, name: str, x: Tensor) -> Tensor:
        """`x`, with its strides, in a block that is as large as its storage."""
        size = x.untyped_storage().nbytes()
        if not size:
            return x
        self._input = x
        with self.owned_by(name):
            room = torch.empty(size, dtype=torch.uint8, device=x.device) if x.is_cuda else self._on_host(size)
        self._input = None
        return moved(x, room)

    def _on_host(self, size: int) -> Tensor:
        address = self.allocate(size)
        guards = self

        class Room(ctypes.c_uint8 * size):  # type: ignore[misc]
            def __del__(self) -> None:
                guards.free(address)

        return torch.frombuffer(Room.from_address(address), dtype=torch.uint8)

    def allocate(self, size: int) -> int:
        if len(self._freed) > _MOST_UNCHECKED:
            self._check([])
        span = 2 * MARGIN + max(MARGIN, 1 << size.bit_length())
        if not self._spare[span]:
            self._spare[span].append(self.memory.map(span))
            self.mapped_bytes += span
        base = self._spare[span].pop()
        canary = _INDEX_CANARY if _holds_indices(self._input) else CANARY
        if self._owner is None:
            block = Allocation(None, (base, span), base + MARGIN, canary)
        else:
            key = Key(self._owner, size, self._numbers[self._owner, size])
            self._numbers[self._owner, size] += 1
            block = Allocation(key, (base, span), base + self._offset(key, span), canary)
            self.placed[key] = block.address
            start = max(base, block.address - CANARIES)
            self.memory.fill(start, min(base + span, block.address + size + CANARIES) - start, canary)
        self._live[block.address] = block
        return block.address

    def _offset(self, key: Key, span: int) -> int:
        guard = self._plan(key)
        if guard and guard.side == "before":
            return 0
        # A kernel may count on torch's alignment in what it allocates itself.
        alignment = TORCH_ROUNDING
        if self._input is not None and self.tight and not (guard and guard.rounded):
            alignment = 16
            if _holds_indices(self._input) and not self.whole_words:
                alignment = self._input.element_size()
        aligned_size = key.size + -key.size % alignment
        end = span if guard else span - MARGIN
        return end - aligned_size

    def free(self, address: int) -> None:
        if block := self._live.pop(address, None):
            self._freed.append(block)

    def _check(self, live: list[Allocation]) -> None:
        """Looks at the canaries of the freed blocks, which can then be used again, and at those of `live`."""
        freed = self._freed
        self._freed = []
        if self._writes is not None:
            self._writes.extend(self._changed_canaries([*freed, *live]))
        for block in freed:
            address, span = block.mapping
            self._spare[span].append(address)

    def _changed_canaries(self, blocks: list[Allocation]) -> Iterator[Write]:
        of_this_trial = []
        spans = []
        for block in blocks:
            if block.key and self.placed.get(block.key) == block.address:
                of_this_trial.append((block.key, block))
                spans += [(block.address - CANARIES, CANARIES), (block.address + block.key.size, CANARIES)]
        found = self.memory.read(spans)  # all at once, because each read waits for the device
        for (key, block), before, past in zip(of_this_trial, found[::2], found[1::2], strict=True):
            canary = bytes([block.canary])
            if before != canary * CANARIES:
                yield Write(key, "before", len(before.lstrip(canary)))
            if past != canary * CANARIES:
                yield Write(key, "past", len(past.rstrip(canary)))
