"""What Python 3.10 lacks."""

import sys

if sys.version_info >= (3, 11):
    from contextlib import chdir
    from enum import StrEnum

    import tomllib
else:
    import os
    from collections.abc import Iterator
    from contextlib import contextmanager
    from enum import Enum
    from pathlib import Path

    import tomli as tomllib

    class StrEnum(str, Enum):
        __str__ = str.__str__

    @contextmanager
    def chdir(path: Path) -> Iterator[None]:
        before = Path.cwd()
        os.chdir(path)
        try:
            yield
        finally:
            os.chdir(before)


__all__ = ["StrEnum", "chdir", "tomllib"]
