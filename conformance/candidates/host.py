"""The program of a host. It runs one check at a time, and ends when its caller does or has long been silent."""

import os
import pickle
import queue
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from attn_conformance.candidates.hosts import Order
from attn_conformance.cases.user_input import InputError
from attn_conformance.runner import forkserver

_IDLE_SECONDS = 600.0  # after which it gives back the memory that it holds, on a GPU too
_SECONDS_TO_UNWIND = 3.0


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    folder = Path.cwd()
    # The folder by a short name, since the path of the fork server's socket may have only about 100 characters.
    tempfile.tempdir = f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    orders = queue.SimpleQueue[Order]()
    threading.Thread(target=_listen, args=(connection, orders, folder), daemon=True).start()
    try:
        forkserver.start(f"{__package__}.parcel", f"{__package__}.warming")
        _serve(connection, orders, folder)
    except KeyboardInterrupt:
        pass
    except BaseException:
        traceback.print_exc()
        _end(None)  # the caller reads the log, and then removes the folder
    _end(folder)


def _serve(connection: Connection, orders: "queue.SimpleQueue[Order]", folder: Path) -> None:
    from attn_conformance.candidates.checking import Checker  # it imports torch, side by side with the fork server

    checker = Checker(folder)
    while True:
        try:
            order = orders.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            checker.release()
            order = orders.get()
        answer: object
        try:
            answer = checker.check(order)
        except InputError as error:
            answer = error
        except Exception:
            answer = RuntimeError(
                f"the suite itself failed, which says nothing of the kernel\n{traceback.format_exc()}"
            )
        with suppress(ConnectionError):  # `_listen` finds that too
            connection.send_bytes(pickle.dumps(answer))
        checker.restock()


def _listen(connection: Connection, orders: "queue.SimpleQueue[Order]", folder: Path) -> None:
    with suppress(EOFError, OSError):
        while True:
            orders.put(pickle.loads(connection.recv_bytes()))
    # A check that unwinds gives a compiler the time to remove its lock file.
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    time.sleep(_SECONDS_TO_UNWIND)
    _end(folder)


def _end(folder: Path | None) -> None:
    """Returns to no one. When the caller sees this process gone, so are all that it started."""
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 1
    while any(map(_is_running, descendants)) and time.monotonic() < deadline:
        time.sleep(0.005)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    main()
