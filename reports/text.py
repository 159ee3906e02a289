"""Keeps text from kernels and results files as text, whatever it is written into."""

import re
from typing import TextIO

# Control characters, lone surrogates, and the marks that reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")
_MARKDOWN = {ord(c): f"\\{c}" for c in "\\`*_[]~#$"} | {ord(c): f"&#{ord(c)};" for c in "&<>|"}


def one_line(text: str) -> str:
    """Safe for a terminal: no escape sequences and no line breaks."""
    return " ".join(_UNPRINTABLE.sub(" ", text).split())


def log_text(text: str) -> str:
    """Safe in a CI log, whose runner obeys `::` at the start of a line and `##[` anywhere. Keeps the layout."""
    lines = (re.sub(r"^(\W*?:)(?=:)", r"\1 ", _UNPRINTABLE.sub(" ", line)) for line in text.split("\n"))
    return re.sub(r"##(?=\w*\[)", "## ", "\n".join(lines))


def say(*blocks: str, file: TextIO | None = None) -> None:
    """How every command prints, since any of its words may come from a kernel or a file."""
    print(log_text("\n\n".join(blocks)), file=file)


def markdown_text(text: str) -> str:
    """Safe in a Markdown paragraph, list item or table cell."""
    escaped = one_line(text).translate(_MARKDOWN)
    # At the start of a line these would open a list or draw a rule.
    return re.sub(r"^(\d+(?=[.)](?: |$))|(?=[-+=]))", r"\1\\", escaped)


def csv_text(text: str) -> str:
    """Safe in a spreadsheet, which runs a cell that starts like a formula."""
    line = one_line(text)
    return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line


def web_link(link: str | None) -> str | None:
    """The link if it is plain http(s), else None."""
    return link if link and re.fullmatch(r"(?i:https?)://[^\s/\\]\S*", link) and link.isprintable() else None


def plural(count: int, noun: str, nouns: str = "") -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"
