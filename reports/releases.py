"""The release in a known deviation's `seen` or `fixed`: a backend's own, or one of what lies underneath it."""

import re
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from attn_conformance.cases.user_input import InputError
from attn_conformance.reports.records import BackendInfo


class Release(NamedTuple):
    library: str  # empty for the backend's own
    version: Version

    @classmethod
    def parse(cls, text: str) -> "Release":
        library, _, version = text.strip().rpartition(" ")
        try:
            return cls(library.strip().lower(), Version(version))
        except InvalidVersion:
            raise InputError(f'a release is written as "2.15" or as "cuDNN 9.26", not {text!r}') from None

    def is_reached_by(self, backend: BackendInfo) -> bool:
        """False where that cannot be told, as for a kernel file, whose digest may look like a version."""
        own = backend.underneath_release if self.library else backend.built_in and backend.version
        try:
            found = Release.parse(own or "")
        except InputError:
            return False
        return found.library == self.library and found.version >= self.version


def with_library(release: str, library: str) -> str:
    """As a reader needs it: "0.7.2" becomes "flashinfer 0.7.2", and "cuDNN 9.26" stays."""
    without_major = re.sub(r" \d+$", "", library)  # "flash-attn 3" can have a fault since 2.8
    return release if " " in release else f"{without_major} {release}".strip()
