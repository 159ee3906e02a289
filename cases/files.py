"""Reading the text files that people write and edit."""

import codecs
from pathlib import Path

from attn_conformance.cases.user_input import InputError

MAX_TEXT_BYTES = 2**26


def read_text(path: Path) -> str:
    """A text file as editors save it: UTF-8 or UTF-16, with or without a BOM, with any line ending."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: the file is past the limit of {MAX_TEXT_BYTES // 2**20} MiB")
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}: the file is not UTF-8 or UTF-16 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
