"""Changes an expectations file, and keeps its owner's comments and layout."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import AoT, Array, Table, Whitespace

from attn_conformance.cases.user_input import InputError
from attn_conformance.gate.expectations import FORMAT

_LOCKED = "locked = true  # `attn-conformance accept` keeps the exact outcomes in the .lock file beside this one\n"
PREAMBLE = f"""\
# Known deviations from the attention contract. Edit reasons, kinds and links freely; comments are kept.
format = {FORMAT}
{_LOCKED}"""


def updated(path: Path, text: str, stale: Sequence[bool], added: Sequence[dict[str, Any]]) -> str:
    """`text`, marked as locked, with the `added` entries and without those that `stale` flags."""
    document = tomlkit.parse(text.rstrip("\n") + "\n")
    entries = document.get("deviation", AoT([]))
    if "locked" in document:
        document["locked"] = True
    pieces = []
    if isinstance(entries, AoT):
        document.pop("deviation", None)
        for entry, gone in zip(entries.body, stale, strict=True):
            pieces += _comments(entry) if gone else [tomlkit.dumps({"deviation": AoT([entry], parsed=True)})]
    elif added or any(stale):
        raise InputError(f"{path}: cannot update this file; start each entry with a [[deviation]] line of its own")
    start = "" if "locked" in document else f"{_LOCKED}\n"
    kept = "".join([start, document.as_string(), *pieces]).rstrip("\n") + "\n"
    return "\n".join([kept, *(tomlkit.dumps({"deviation": [entry]}) for entry in added)])


def _comments(entry: Table) -> list[str]:
    """The comments in an entry and after it. Those after it lead into the next entry, and keep their blank lines."""
    lines = [f"{entry.trivia.comment}\n"] if entry.trivia.comment else []
    for _, item in entry.value.body:
        if isinstance(item, Whitespace):
            if lines:
                lines.append(item.as_string())
        else:
            inner = _within(item) if isinstance(item, Array) else ()
            lines += [f"{comment}\n" for comment in (*inner, item.trivia.comment) if comment]
    return lines


def _within(array: Array) -> Iterator[str]:
    text = array.as_string()
    for value in array:  # a value may hold a # too
        text = text.replace(value.as_string(), "", 1)
    return (line[line.index("#") :] for line in text.split("\n") if "#" in line)
