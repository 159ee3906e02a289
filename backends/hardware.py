"""Which GPU this is, and what a row needs of one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


class Absent(Exception):
    """Raised by a library's `check`: it is installed and whole, and the row is not for this machine or release."""


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str  # such as "sm90" or "gfx90a"

    @property
    def sm(self) -> int | None:
        """NVIDIA's compute capability, such as 90. ROCm's torch reports one too, which means something else."""
        return int(self.arch[2:]) if self.arch.startswith("sm") else None


def gpu(device: torch.device | None = None) -> Gpu | None:
    if not torch.cuda.is_available():
        return None
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # its name goes on with features, as in gfx90a:sramecc+:xnack-
        return Gpu(properties.name, properties.gcnArchName.partition(":")[0])
    return Gpu(properties.name, f"sm{properties.major}{properties.minor}")


@dataclass(frozen=True)
class Gpus:
    """A set of GPUs, as a library's source gives it."""

    words: str
    nvidia: Callable[[int], bool]
    amd: bool = False

    def hold_this_one(self) -> bool:
        """True where there is no GPU: that has its own message."""
        found = gpu()
        if found is None:
            return True
        return self.amd if found.sm is None else self.nvidia(found.sm)

    def require(self) -> None:
        found = gpu()
        if found and not self.hold_this_one():
            raise Absent(f"needs {self.words}, and this GPU is {found.arch}")
