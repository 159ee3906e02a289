"""Keeps text from kernels and results files as text, whatever it is written into."""

import re
from itertools import chain
from typing import TextIO

# Control characters, lone surrogates, and the marks that reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")
# A terminal's colours, cursor moves and titles, as compilers print them.
_ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]{0,2000}(\x07|\x1b\\)|[()][0-B])")
# Where a long message says what went wrong, the surest first.
_TELLING = (
    re.compile(r"(?i)(error|exception|fatal|cause)\w*[:(]|assertion"),
    re.compile(r"(?i)\b(cause|because|must|cannot|can't|invalid|unsupported|not supported|expected|requires?|fail)"),
)
# Only what could be taken for markup, so that `a_b` and `q > kv` can be read, and pasted as a title. An underscore
# before a letter cannot end an emphasis, and none can start without an end. A bracket makes no link without another.
_BACKSLASHED = re.compile(r"[\\`*~$]|_(?![^\W_])|\](?=[(\[:]|$)|(?<!\S)#|\[(?=[\^! x]?\])")
_ENTITY = re.compile(r"&(?=#?\w+;)|<(?![\s=]|-?\d+(?:\s|$))|^>|\|")


def one_line(text: str) -> str:
    """Safe for a terminal: no escape sequences and no line breaks."""
    return " ".join(_printable(text).split())


def _printable(line: str) -> str:
    return _UNPRINTABLE.sub(" ", _ESCAPE_SEQUENCE.sub("", line))


def abridged(text: str, limit: int) -> str:
    """About `limit` characters of a message: its start, its end, and the places between that name a cause.

    A compiler's log starts with the command and ends with "build stopped". What went wrong is in the middle.
    """
    if len(text) <= limit:
        return text
    piece = limit // 5
    end = len(text) - piece
    starts: list[int] = []
    for match in chain.from_iterable(pattern.finditer(text, piece, end) for pattern in _TELLING):
        start = match.start() - piece // 4
        if all(abs(start - other) > piece // 2 for other in starts):
            starts.append(start)
        if len(starts) == 3:
            break
    kept = text[:piece]
    reached = piece
    for start in [*sorted(starts or [(len(text) - piece) // 2]), end]:
        if start > reached:
            kept += " ... "
        kept += text[max(start, reached) : start + piece]
        reached = max(reached, start + piece)
    return kept


def log_text(text: str) -> str:
    """Safe in a CI log, whose runner obeys `::` at the start of a line and `##[` anywhere. Keeps the layout."""
    lines = (re.sub(r"^(\W*?:)(?=:)", r"\1 ", _printable(line)) for line in text.split("\n"))
    return re.sub(r"##(?=\w*\[)", "## ", "\n".join(lines))


def say(*blocks: str, file: TextIO | None = None) -> None:
    """How every command prints, since any of its words may come from a kernel or a file."""
    print(log_text("\n\n".join(blocks)), file=file)


def markdown_text(text: str) -> str:
    """Safe in a Markdown paragraph, list item or table cell."""
    escaped = _BACKSLASHED.sub(r"\\\g<0>", one_line(text))
    escaped = _ENTITY.sub(lambda found: f"&#{ord(found[0])};", escaped)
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
