"""Which GPU this is."""

from functools import cache
from typing import NamedTuple

import torch


class Absent(Exception):
    """Raised by a library's `check`: it is installed and whole, and the row is not for this machine."""


class Gpu(NamedTuple):
    name: str
    arch: str  # such as "sm90" or "gfx90a"

    @property
    def sm(self) -> int | None:
        """NVIDIA's compute capability, such as 90. ROCm's torch reports one too, which means something else."""
        return int(self.arch[2:]) if self.arch.startswith("sm") else None


@cache
def gpu(device: torch.device) -> Gpu | None:
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # its name goes on with features, as in gfx90a:sramecc+:xnack-
        return Gpu(properties.name, properties.gcnArchName.partition(":")[0])
    return Gpu(properties.name, f"sm{properties.major}{properties.minor}")
