"""Reading what people type: the error for bad input, and the nearest valid word."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The caller's input is wrong. The message names the cause and needs no traceback."""


def unknown(what: str, word: object, choices: Iterable[str]) -> InputError:
    valid = list(map(str, choices))
    nearest = get_close_matches(str(word).lower(), valid, n=1, cutoff=0.55)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(valid)}"
    return InputError(f"unknown {what} {word!r}; {hint}")


def one_of(what: str, word: object, choices: Iterable[str]) -> str:
    """The choice that `word` spells, whatever its letter case and outer spaces."""
    if type(word) is str and isinstance(choices, dict) and word in choices:  # as for each key of each case's id
        return word
    valid = list(map(str, choices))
    spelt = str(word).strip().lower()
    for choice in valid:
        if choice.lower() == spelt:
            return choice
    raise unknown(what, word, valid)
