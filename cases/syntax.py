"""How the values in a case id are read, spelt and bounded."""

import re
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any, NamedTuple

from attn_conformance.cases.user_input import InputError, one_of

MAX_BATCH = 2**17
_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off", "none")


def spell(value: object) -> str:
    if isinstance(value, tuple):
        return "+".join(map(str, value))
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(int(value) if isinstance(value, bool) else value)


class Syntax(NamedTuple):
    read: Callable[[str], Any]
    wanted: str = ""  # what to ask for when `read` raises a ValueError; without it, that error speaks for itself
    spell: Callable[[Any], str] = spell

    def value(self, key: str, text: str) -> Any:
        try:
            return self.read(text)
        except ValueError:
            if not self.wanted:
                raise
            raise InputError(f"{key} takes {self.wanted}, not {text!r}") from None


def integer(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,30}", text):
        raise ValueError(text)
    return int(text)


def choice(key: str, choices: Iterable[str]) -> Syntax:
    return Syntax(lambda text: one_of(key, text, choices))


def bounded(name: str, values: Iterable[int | None], least: int, most: int) -> None:
    for value in values:
        if value is not None and not least <= value <= most:
            raise InputError(f"{name} must be between {least} and the limit of {most:,}, not {value:,}")


def finite(name: str, value: float | None, limit: float) -> None:
    if not abs(value or 0) <= limit:
        raise InputError(f"{name} must be finite and within the limit of {limit:g} either side of 0")


def _lengths(text: str) -> tuple[int, ...]:
    runs = []
    for run in text.split("+"):
        length, repeated, times = run.partition("x")
        runs.append((integer(length), integer(times) if repeated else 1))
    if min(count for _, count in runs) < 1 or sum(count for _, count in runs) > MAX_BATCH:
        raise ValueError(text)
    return tuple(length for length, count in runs for _ in range(count))


def spell_runs(lengths: tuple[int, ...]) -> str:
    runs = []
    for length, same in groupby(lengths):
        run = tuple(same)
        runs.append(f"{length}x{len(run)}" if len(run) > 3 else spell(run))
    return "+".join(runs)


WHOLE = Syntax(integer, "a whole number")
NUMBER = Syntax(lambda text: float(text) + 0.0, "a number")  # -0.0 and 0.0 are one case
SWITCH_WORDS = _ON + _OFF
SWITCH = Syntax(lambda text: one_of("switch", text, SWITCH_WORDS) in _ON, "1 or 0")
LENGTHS = Syntax(_lengths, f"up to {MAX_BATCH:,} whole numbers joined by +, with 7x3 for 7+7+7")
