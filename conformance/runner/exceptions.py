"""What an exception in a step says: whose fault it is, and whether the process can go on."""

import contextlib
import traceback
from pathlib import Path
from types import FrameType

import torch

from attn_conformance.backends import discovery
from attn_conformance.backends.base import Backend, Unsupported
from attn_conformance.backends.call import Miswired
from attn_conformance.backends.caller import Caller
from attn_conformance.backends.memory import finish_on_device
from attn_conformance.cases import Case
from attn_conformance.measure.answer import Stop
from attn_conformance.reports.records import Outcome

_ADAPTERS = Path(discovery.__file__).parent
_PROGRAMMING_ERRORS = (AttributeError, ImportError, NameError, TypeError, LookupError)
# An exception that says one of these leaves the process's CUDA context unusable.
_DEVICE_FAULTS = (
    "illegal memory access",
    "device-side assert triggered",
    "misaligned address",
    "illegal instruction",
    "unspecified launch failure",
    "illegal address",
)


def classify(error: BaseException, backend: Backend, case: Case) -> Stop:
    if isinstance(error, Unsupported):
        return Stop(Outcome.UNSUPPORTED, str(error) or "declined by the kernel")
    if isinstance(error, Miswired):
        return Stop(Outcome.ERROR, str(error))
    if isinstance(error, SystemExit):
        return Stop(Outcome.CRASH, f"the kernel called exit({error.code!r})")
    if any(words in str(error) for words in _DEVICE_FAULTS) or _device_is_broken():
        return Stop(Outcome.CRASH, summary(error))
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    entered = any(_calls_the_kernel(frame) for frame in frames)
    in_our_code = Path(frames[-1].f_code.co_filename).is_relative_to(_ADAPTERS)
    deliberate = isinstance(error, Exception) and backend.refuses(error)
    if not entered or (in_our_code and isinstance(error, _PROGRAMMING_ERRORS) and not deliberate):
        return Stop(Outcome.ERROR, summary(error))
    return Stop(Outcome.REFUSED if deliberate or case.optional else Outcome.RAISED, summary(error))


def _calls_the_kernel(frame: FrameType) -> bool:
    name, ours = frame.f_code.co_name, frame.f_code.co_filename == Caller.attend.__code__.co_filename
    return name in ("attend", "_differentiate", "finish_on_device") and not ours


def _device_is_broken() -> bool:
    """A failed launch is reported once, and is then gone. A fault on the device is reported for ever."""
    for _ in range(2 if torch.cuda.is_initialized() else 0):
        with contextlib.suppress(RuntimeError):
            finish_on_device()
            return False
    return torch.cuda.is_initialized()


def summary(error: BaseException) -> str:
    text = " ".join(str(error).split())
    frames = traceback.extract_tb(error.__traceback__)
    frames = traceback.StackSummary.from_list([f for f in frames if not f.filename.startswith("<")])
    where = f" (at {Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {text if len(text) <= 600 else f'{text[:400]} ... {text[-200:]}'}{where}"
