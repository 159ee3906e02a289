"""Writing files so that a reader never sees half of one."""

import os
import shutil
from pathlib import Path

from attn_conformance.cases.user_input import InputError


def write_atomically(texts: dict[Path, str]) -> None:
    """Writes every file beside its target first, so that a full disk leaves all the targets as they were."""
    drafts = {path: path.resolve().with_name(f".{path.name}.{os.getpid()}.tmp") for path in texts}
    try:
        for path, draft in drafts.items():
            draft.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
                file.write(texts[path])
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, draft)
        for path, draft in drafts.items():
            draft.replace(path.resolve())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()
