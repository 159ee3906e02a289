"""Makes sure that a run which cannot start does not leave an earlier run's green files to stand for it."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from attn_conformance.cases.user_input import InputError
from attn_conformance.reports import results
from attn_conformance.reports.files import write_atomically
from attn_conformance.settings import Settings, resolve

_VIEWS = ("index.html", "matrix.csv", "matrix.md", "junit.xml")


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Keeps other runs out of the folder."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing to {folder}; give this one its own --out") from None
        except OSError as error:
            raise InputError(f"cannot use {folder} for results: {error.strerror}") from None
        yield


def discard(settings: Settings, *, failed: bool = False) -> None:
    """Removes what an earlier run wrote. Under `--resume` its results stay, as a partial run if this one has failed."""
    path = Path(settings.out) / results.FILE_NAME
    if settings.junit and Path(settings.junit).is_file():
        Path(settings.junit).unlink()
    if not path.is_file():
        return
    # What is wrong with the folder or its results is the recorder's to say.
    with suppress(InputError), held(path.parent):
        for name in _VIEWS if settings.resume else (*_VIEWS, path.name):
            path.with_name(name).unlink(missing_ok=True)
        if settings.resume and failed:
            partial = replace(results.read(path), closing=None)
            write_atomically({path: "".join(map(results.encode, partial.records))})


def as_given(options: Mapping[str, Any]) -> Settings:
    """Where the files go, as far as the command line says, for when the settings cannot be read."""
    return Settings(**{name: options[name] for name in ("out", "junit", "resume") if options.get(name)})


@contextmanager
def afresh(options: Mapping[str, Any]) -> Iterator[Settings]:
    """Around all that a run does before it records anything. Gives its settings."""
    settings = as_given(options)
    try:
        settings = resolve(options, Path.cwd())
        discard(settings)
        yield settings
    except BaseException:
        discard(settings, failed=True)
        raise
