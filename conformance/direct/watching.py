"""`watch`: judges the attention calls that a block of code makes. docs/your-tensors.md describes it."""

import shlex
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from attn_conformance.cases.user_input import InputError
from attn_conformance.direct import dumps, watched_calls
from attn_conformance.direct.checks import check
from attn_conformance.direct.keywords import Given, check_names
from attn_conformance.direct.result import Result, Status
from attn_conformance.direct.spying import SDPA, SdpaSpy, function_spy
from attn_conformance.direct.watched_calls import Signature
from attn_conformance.reports.text import log_text, one_line, plural, say

_SHOWN = 5
_SEVERITY = [Status.RIGHT, Status.UNPROVEN, Status.OVERFLOW, Status.BAD_INPUTS, Status.WRONG]
_NOT_THE_CALLER = (str(Path(__file__).parent), str(Path(torch.__file__).parent))


class _Place(NamedTuple):
    number: int  # among all the calls, from 1
    line: str


class Seen(Sequence[Result]):
    """A result for each call that was judged. `skipped` counts the others by the reason."""

    def __init__(self, name: str) -> None:
        self.calls = 0
        self.skipped = Counter[str]()
        self._name = name
        self._results = list[Result]()
        self._places = list[_Place]()
        self._saved = ""

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, index: Any) -> Any:
        return self._results[index]

    @property
    def ok(self) -> bool:
        """Whether some call was judged, and every result is ok."""
        return bool(self._results) and all(self._results)

    def __repr__(self) -> str:
        counts = "".join(f", {n:,} {status}" for status, n in Counter(each.status for each in self).items())
        lines = [f"watch: {len(self):,} of {plural(self.calls, 'call')} of {self._name} judged{counts}"]
        if not self.calls:
            lines.append('  none was made in this thread; a transformers model needs attn_implementation="sdpa"')
        lines += [f"  {plural(n, 'call')} not judged: {one_line(why)}" for why, n in self.skipped.items()]
        judged = [*zip(self._places, self._results, strict=True)]
        worst = sorted(judged, key=lambda pair: (-_SEVERITY.index(pair[1].status), -pair[1].ratio))[:_SHOWN]
        rows = [(str(n), result.status, f"{result.ratio:.2f}", line, result.call) for (n, line), result in worst]
        table = [("call", "status", "error / budget", "made at", "tensors"), *rows] if rows else []
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        lines += [f"call {place.number}: {result}" for place, result in judged if not result.ok][:1]
        return log_text("\n".join(filter(None, [*lines, self._saved])))


class _Watcher:
    def __init__(self, signature: Signature | None, every: int, save: Path | None, keywords: Given) -> None:
        self.signature = signature
        self.every = every
        self.save = save
        self.keywords = keywords
        self.seen = Seen(signature.body.__name__ if signature else "scaled_dot_product_attention")

    def observe(self, arguments: dict[str, Any], returned: Any) -> None:
        seen = self.seen
        seen.calls += 1
        if (seen.calls - 1) % self.every:
            return
        try:
            given, result = self._judge(arguments, returned)
        except InputError as error:
            seen.skipped[str(error)] += 1
        except Exception as error:  # such as running out of memory; the model must run on as if unwatched
            seen.skipped[f"judging raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"] += 1
        else:
            seen._results.append(result)
            seen._places.append(_Place(seen.calls, _caller()))
            if self.save and not result.ok and not seen._saved:
                seen._saved = _saved(self.save, given)

    def _judge(self, arguments: dict[str, Any], returned: Any) -> tuple[Given, Result]:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise InputError("a CUDA graph was being captured")
        if self.signature is None:
            given = watched_calls.of_sdpa(arguments, returned)
            strange = list[str]()
        else:
            given, strange = self.signature.read(arguments, returned)
        result = check(given := {**given, **self.keywords})
        if strange and result.status == Status.WRONG:
            raise InputError(f"it fails as plain attention, but what {' or '.join(strange)} means is not known")
        return given, result


def _caller() -> str:
    files = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    return next(
        (one_line(f"{Path(file).name}:{line}") for file, line in files if not file.startswith(_NOT_THE_CALLER)), ""
    )


def _saved(path: Path, given: Given) -> str:
    try:
        dumps.save(path, given)
    except (OSError, TypeError) as error:
        return one_line(f"that call could not be saved: {error}")
    return one_line(f"that call is saved; judge it again with: {shlex.join(['attn-conformance', 'check', str(path)])}")


@contextmanager
def watch(
    function: Callable[..., Any] | None = None,
    *,
    every: int = 1,
    save: str | PathLike[str] | None = None,
    **keywords: Any,
) -> Iterator[Seen]:
    """Judges each call of `scaled_dot_product_attention` in the block, or of `function`, and prints the worst.

    With `every=N` it takes the first call and each Nth after it. `save` is a file for the first call that is not ok.
    The keywords are those of `check_attention`, and hold for every call.

        with watch(save="bad.safetensors") as seen:
            model(tokens)
        assert seen.ok
    """
    if type(every) is not int or every < 1:
        raise InputError(f"every takes a positive whole number, not {every!r}")
    if save is not None:
        dumps.check_suffix(Path(save))
    check_names(keywords)
    signature = None if function is None or function is SDPA else watched_calls.Signature(function)
    watcher = _Watcher(signature, every, None if save is None else Path(save), keywords)
    observe = watcher.observe
    if "torch._dynamo" in sys.modules:  # torch.compile must not trace the judge; importing it takes seconds
        observe = torch.compiler.disable(observe)
    try:
        with function_spy(signature.body, observe) if signature else SdpaSpy(observe):
            yield watcher.seen
    finally:
        say(str(watcher.seen))
    if not watcher.seen:
        warnings.warn(str(watcher.seen), stacklevel=3)
