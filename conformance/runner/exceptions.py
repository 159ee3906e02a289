"""What an exception in a step says: whose fault it is, and whether the process can go on."""

import contextlib
import dis
import re
import traceback
from pathlib import Path
from types import FrameType

import torch

from attn_conformance.backends import discovery
from attn_conformance.backends.base import Backend, Unsupported
from attn_conformance.backends.call import Miswired
from attn_conformance.backends.caller import Caller
from attn_conformance.backends.memory import finish_on_device, ran_out
from attn_conformance.backends.ranks.group import RankDied, RankRaised
from attn_conformance.cases import Case
from attn_conformance.measure.answer import Stop
from attn_conformance.reports.records import Outcome
from attn_conformance.reports.text import abridged, one_line

_ADAPTERS = Path(discovery.__file__).parent
_LONGEST_MESSAGE = 4000  # characters
_SLIPS = (AttributeError, ImportError, NameError, LookupError)
# The arguments got past every check, and the driver or a library call then failed.
_DEVICE_ERROR = re.compile(
    r"(CUDA|HIP)( driver)? error|Error \[CUDA\]|CUDA_ERROR_|cudaError|launch failed"
    r"|CU(BLAS|DNN)_STATUS_(?!NOT_SUPPORTED|BAD_PARAM)",
    re.IGNORECASE,
)
# An exception that says one of these leaves the process's CUDA context unusable.
DEVICE_FAULTS = (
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
    if isinstance(error, RankDied):
        return Stop(Outcome.CRASH, str(error))
    if any(words in str(error) for words in DEVICE_FAULTS) or _device_is_broken():
        return Stop(Outcome.CRASH, summary(error))
    if isinstance(error, RankRaised):
        refused = backend.refuses(error.error) or (case.optional and _is_clean(error.error))
        return Stop(Outcome.REFUSED if refused else Outcome.RAISED, abridged(one_line(str(error)), _LONGEST_MESSAGE))
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    entered = any(_calls_the_kernel(frame) for frame in frames)
    in_our_code = Path(frames[-1].f_code.co_filename).is_relative_to(_ADAPTERS)
    deliberate = isinstance(error, Exception) and not ran_out(summary(error)) and backend.refuses(error)
    if not entered or (in_our_code and isinstance(error, (*_SLIPS, TypeError)) and not deliberate):
        return Stop(Outcome.ERROR, summary(error))
    return Stop(
        Outcome.REFUSED if deliberate or (case.optional and _is_clean(error)) else Outcome.RAISED, summary(error)
    )


def _is_clean(error: BaseException) -> bool:
    """Whether an exception can be a check of the arguments, rather than an accident."""
    accidents = (*_SLIPS, ArithmeticError, OSError, RecursionError, StopIteration, SyntaxError)
    if not isinstance(error, Exception) or isinstance(error, accidents):
        return False
    if isinstance(error, TypeError):  # only one that a `raise` statement made
        trace = error.__traceback__
        while trace and trace.tb_next:
            trace = trace.tb_next
        return trace is not None and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    return not ran_out(summary(error)) and not _DEVICE_ERROR.search(str(error))


def _calls_the_kernel(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    ours = frame.f_code.co_filename == Caller.attend.__code__.co_filename
    return name in ("attend", "differentiate", "learned_gradient", "finish_on_device") and not ours


def _device_is_broken() -> bool:
    """A failed launch is reported once, and is then gone. A fault on the device is reported for ever."""
    for _ in range(2 if torch.cuda.is_initialized() else 0):
        with contextlib.suppress(RuntimeError):
            finish_on_device()
            return False
    return torch.cuda.is_initialized()


def summary(error: BaseException) -> str:
    """One line. Compilers wrap what went wrong in an exception of their own, so the first cause is told too."""
    text = f"{type(error).__name__}: {abridged(one_line(str(error)), _LONGEST_MESSAGE)}"
    cause = _first_cause(error)
    if one_line(str(cause))[:200] not in text:
        text += f"; caused by {type(cause).__name__}: {abridged(one_line(str(cause)), _LONGEST_MESSAGE // 4)}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "<frozen" not in frame.filename]
    if frames:
        text += f" (at {Path(frames[-1].filename).name}:{frames[-1].lineno})"
    return text


def _first_cause(error: BaseException) -> BaseException:
    chain = [error]
    while chain[-1].__cause__ is not None and chain[-1].__cause__ not in chain:
        chain.append(chain[-1].__cause__)
    return chain[-1]
