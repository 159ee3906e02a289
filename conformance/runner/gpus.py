"""Which GPU a process uses. Under pytest-xdist, the workers take the visible GPUs in turn."""

import os
import re

import torch


def own_index() -> int | None:
    """None where there is no choice to make."""
    worker = re.fullmatch(r"gw(\d+)", os.environ.get("PYTEST_XDIST_WORKER", ""))
    if not worker:
        return None
    count = torch.cuda.device_count()
    return int(worker[1]) % count if count > 1 else None


def worker_environment() -> dict[str, str]:
    environment = dict(os.environ)
    index = own_index()
    if index is not None:
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    return environment
