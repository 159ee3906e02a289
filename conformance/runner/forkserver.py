"""The process that workers are forked from. It has only imported torch, so a worker starts in milliseconds."""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import sys

CONTEXT = multiprocessing.get_context("forkserver")


def start(*further: str) -> None:
    """Returns at once. Call it before importing torch, and the two imports go side by side.

    `further` names other modules for it to import.
    """
    # Workers end by being killed, so the tracker is left their libraries' semaphores to free, and would warn of it.
    sys.warnoptions.append("ignore:resource_tracker")  # type: ignore[attr-defined, unused-ignore]
    try:
        multiprocessing.resource_tracker.ensure_running()
    finally:
        sys.warnoptions.pop()  # type: ignore[attr-defined, unused-ignore]
    # autograd would import the second module, which is slow, in each new worker.
    CONTEXT.set_forkserver_preload([f"{__package__}.worker", "torch.fx.experimental.symbolic_shapes", *further])
    multiprocessing.forkserver.ensure_running()
