"""`watch`: judges the attention calls that a block of code makes. docs/your-tensors.md describes it."""

import shlex
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.cases.user_input import InputError
from attn_conformance.direct import dumps
from attn_conformance.direct.checks import check
from attn_conformance.direct.flex_calls import FlexCall, check_under, is_the_function, layout_told_by, of_flex
from attn_conformance.direct.hints import passes_as
from attn_conformance.direct.keywords import Given, check_names
from attn_conformance.direct.layers import LayerCall, is_transformers_model, layer_spy
from attn_conformance.direct.result import Result, Status
from attn_conformance.direct.spying import SDPA, function_spy, sdpa_spy
from attn_conformance.direct.translation import Translation
from attn_conformance.direct.unreadable import nan_failure
from attn_conformance.direct.watched_calls import FunctionCall, WatchedFunction, of_sdpa
from attn_conformance.direct.written_out import without_functions
from attn_conformance.reports.text import log_text, one_line, plural, say

_MOST_SHOWN = 5
_NOT_THE_CALLER = (str(Path(__file__).parent), str(Path(torch.__file__).parent))


class JudgedCall(NamedTuple):
    number: int  # among all the calls, from 1
    made_at: str
    result: Result


class Seen(Sequence[Result]):
    """A result for each call that was judged. `skipped` counts by the reason those that could not be."""

    def __init__(self, *, name: str, why_no_calls: str) -> None:
        self.calls = 0
        self.skipped = Counter[str]()
        self.judged = list[JudgedCall]()
        self.saved = ""  # what became of the call that was to be saved
        self._name = name
        self._why_no_calls = why_no_calls

    def note_function(self, name: str) -> None:
        """Of those that the watch covers, one that is being called."""
        if not self.calls:
            self._name = name
        elif name not in self._name:
            self._name += f" and {name}"

    def __len__(self) -> int:
        return len(self.judged)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [call.result for call in self.judged[index]]
        return self.judged[index].result

    @property
    def ok(self) -> bool:
        """Whether there were calls, and each one that was looked at could be judged and is right."""
        return bool(self.judged) and not self.skipped and all(result.ok for result in self)

    def __repr__(self) -> str:
        headline = f"watch: {len(self):,} of {plural(self.calls, 'call')} of {self._name} judged"
        for status, count in Counter(result.status for result in self).items():
            headline += f", {count:,} {status}"
        lines = [headline if self.ok else f"{headline}; not ok"]
        if not self.calls:
            lines.append(f"  none was made in this thread; {self._why_no_calls}")
        for reason, count in self.skipped.items():
            lines.append(f"  {plural(count, 'call')} not judged: {one_line(reason)}")
        lines += self._table_of_the_worst()
        gravest = max(self.judged, key=lambda call: call.result.status.gravity, default=None)
        if gravest and not gravest.result.ok:
            lines.append(f"call {gravest.number}: {gravest.result}")
        if self.saved:
            lines.append(self.saved)
        return log_text("\n".join(lines))

    def _table_of_the_worst(self) -> list[str]:
        if not self.judged:
            return []
        worst = sorted(self.judged, key=lambda call: (-call.result.status.gravity, -call.result.ratio))
        table = [("call", "status", "error / budget", "made at", "tensors")]
        for number, made_at, result in worst[:_MOST_SHOWN]:
            table.append((str(number), result.status, f"{result.ratio:.2f}", made_at, result.call))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


class _Watcher:
    def __init__(
        self, *, function: WatchedFunction | None, every: int, save: Path | None, keywords: Given, model: Any = None
    ) -> None:
        self.function = function
        self.every = every
        self.save = save
        self.keywords = {**function.options, **keywords} if function else keywords
        self._saved_status = Status.RIGHT
        if function:
            self.seen = Seen(name=function.body.__name__, why_no_calls="the block must call that very function")
        elif model is not None:
            self.seen = Seen(
                name=f"{type(model).__name__}'s attention", why_no_calls="the block must run that very model"
            )
        else:
            advice = "for a transformers model, use watch(model)"
            self.seen = Seen(name="scaled_dot_product_attention", why_no_calls=advice)

    def observe(self, arguments: dict[str, Any] | FlexCall | LayerCall, returned: Any = None) -> None:
        seen = self.seen
        if not self.function and not isinstance(arguments, LayerCall):
            seen.note_function("flex_attention" if isinstance(arguments, FlexCall) else SDPA.__name__)
        seen.calls += 1
        if (seen.calls - 1) % self.every:
            return
        try:
            given, result = self._judge(arguments, returned)
        except InputError as error:
            seen.skipped[str(error)] += 1
            return
        except Exception as error:  # such as running out of memory; the model must run on as if unwatched
            first_line = str(error).partition("\n")[0]
            seen.skipped[f"judging raised {type(error).__name__}: {first_line}; try a smaller, plain call"] += 1
            return
        seen.judged.append(JudgedCall(seen.calls, result.layer or _caller(), result))
        if self.save and result.status.gravity > self._saved_status.gravity:
            self._saved_status = result.status
            seen.saved = _save(self.save, given)

    def _judge(self, arguments: dict[str, Any] | FlexCall | LayerCall, returned: Any) -> tuple[Given, Result]:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise InputError("a CUDA graph was being captured; run the model once without one")
        # A trace would record the judge too.
        if torch.jit.is_tracing():  # type: ignore[attr-defined, unused-ignore]
            raise InputError("torch.jit.trace was recording; run the model once without it")
        if isinstance(arguments, LayerCall):
            given = {**arguments.read(), **self.keywords}
            return given, replace(check(given), layer=arguments.name)
        if isinstance(arguments, FlexCall):
            return check_under(arguments.arguments["block_mask"], {**of_flex(arguments, returned), **self.keywords})
        if self.function:
            call = self.function.read(arguments, returned)
            known: Given = call.tensors  # as much of the call as can be saved if the rest cannot be read
            others = [*call.arguments.values(), *call.not_understood.values()]
        else:
            known = {**of_sdpa(arguments, returned), **self.keywords}
            others = [known.get("bias"), known.get("scale")]
        try:
            return self._judge_function_call(call) if self.function else (known, check(known))
        except InputError as error:
            failure = nan_failure(known, other_arguments=others, why_unreadable=str(error))
            if failure is None:
                raise
            return known, failure

    def _judge_function_call(self, call: FunctionCall) -> tuple[Given, Result]:
        if call.not_understood:
            # Plain attention would prove nothing: a pass may mean that the function ignored them.
            names = sorted(call.not_understood)
            advice = f"if that cannot change the answer, pass ignore={names}"
            raise InputError(f"what {' or '.join(names)} means is not known; {advice}")
        translation = Translation(call.tensors | call.arguments, self.keywords)
        given = _with_output_narrowed(translation.given)
        if call.block_mask is None:
            result = check(given)
        else:
            given, result = check_under(call.block_mask, {**layout_told_by(call.block_mask, given), **given})
        if result.status == Status.WRONG:
            for doubt in translation.doubts:
                if passes_as({**given, **doubt.changes}):
                    raise InputError(f"it is right only if {doubt.meaning}; if it does, watch with {doubt.keyword}")
        return given, result


def _with_output_narrowed(given: Given) -> Given:
    """A function may return its output wider than its inputs. The budget allows for rounding that once."""
    q = given.get("q")
    out = given["out"]
    if isinstance(q, Tensor) and q.is_floating_point() and out.is_floating_point() and 1 < q.itemsize < out.itemsize:
        return {**given, "out": out.to(q.dtype)}
    return given


def _caller() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if not file.startswith(_NOT_THE_CALLER):
            return one_line(f"{Path(file).name}:{line}")
    return ""


def _save(path: Path, given: Given) -> str:
    """Gives the line that says what became of it."""
    try:
        dumps.save(path, without_functions(given))
    except Exception as error:  # the model must run on as if unwatched
        return one_line(f"that call could not be saved: {error}")
    command = shlex.join(["attn-conformance", "check", str(path)])
    return one_line(f"that call is saved; judge it again with: {command}")


@contextmanager
def watch(
    function: Callable[..., Any] | None = None,
    *,
    every: int = 1,
    save: str | PathLike[str] | None = None,
    ignore: Collection[str] = (),
    **keywords: Any,
) -> Iterator[Seen]:
    """Judges the block's calls of SDPA and of `flex_attention`, or those of `function`, and prints the worst.

    Given a transformers model in place of a function, it judges each of its attention layers.

    With `every=N` it takes the first call and each Nth after it. `save` is a file for the first of the worst calls,
    if any is not ok. `ignore` names arguments of `function` that cannot change its answer. The keywords are those
    of `check_attention`, and hold for every call.

    >>> with watch(save="bad.safetensors") as seen:
    ...     model(tokens)
    >>> seen.ok
    True
    """
    if type(every) is not int or every < 1:
        raise InputError(f"every takes a positive whole number, not {every!r}")
    path = None if save is None else Path(save)
    if path:
        dumps.check_suffix(path)
    check_names(keywords)
    watched = None
    ignored = [ignore] if isinstance(ignore, str) else ignore
    model = function if is_transformers_model(function) else None
    if model is None and function is not None and function is not SDPA and not is_the_function(function):
        watched = WatchedFunction(function, ignored=ignored)
    watcher = _Watcher(function=watched, every=every, save=path, keywords=keywords, model=model)
    if model is not None:
        spy = layer_spy(model, watcher.observe, ignored)
    else:
        spy = function_spy(watched.body, watcher.observe) if watched else sdpa_spy(watcher.observe)
    try:
        with spy:
            yield watcher.seen
    finally:
        say(str(watcher.seen))
    if not watcher.seen:
        warnings.warn(str(watcher.seen), stacklevel=3)
