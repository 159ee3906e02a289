"""The process that workers are forked from. It has only imported torch, so a worker starts in milliseconds."""

import multiprocessing
import multiprocessing.forkserver

CONTEXT = multiprocessing.get_context("forkserver")


def start() -> None:
    """Returns at once. Call it before importing torch, and the two imports go side by side."""
    # autograd would import the second module, which is slow, in each new worker.
    CONTEXT.set_forkserver_preload([f"{__package__}.worker", "torch.fx.experimental.symbolic_shapes"])
    multiprocessing.forkserver.ensure_running()
