"""`Config`: checked values from one object of a `config.json`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from attn_conformance.cases.user_input import InputError

_Size = Annotated[int, msgspec.Meta(ge=1, le=2**30)]
_Index = Annotated[int, msgspec.Meta(ge=0)]
_Number = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_SIZE = "a whole number from 1 to 2^30"


@dataclass(frozen=True)
class Config:
    """A key that the file leaves out has its default. A key that it sets to null does not, as in transformers."""

    values: Mapping[str, Any]
    path: str = ""
    """Where this object lies in the file, such as `text_config.`."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The model's own names for the usual keys, such as `n_head` for `num_attention_heads`."""

    def size(self, key: str) -> int:
        return self._read(key, _Size, _SIZE)

    def size_or_none(self, key: str) -> int | None:
        return self._read(key, _Size | None, _SIZE)

    def sides(self, key: str) -> tuple[int, int]:
        # Read apart, because msgspec 0.23 crashes on a union of a bounded int and a tuple.
        if isinstance(self.values.get(key), list):
            return self._read(key, tuple[_Size, _Size], f"{_SIZE}, or two of them")
        return self.size(key), self.size(key)

    def index(self, key: str) -> int:
        return self._read(key, _Index, "a whole number")

    def indices(self, key: str) -> list[int]:
        return self._read(key, list[_Index] | None, "a list of whole numbers") or []

    def number(self, key: str) -> float:
        """Null reads as 0, which turns an option off."""
        return self._read(key, _Number | None, "a number from 0 to 1e9") or 0.0

    def positive(self, key: str) -> float:
        return self._read(key, Annotated[float, msgspec.Meta(gt=0, le=1e9)], "a number above 0, up to 1e9")

    def flag(self, key: str) -> bool:
        return bool(self._read(key, bool | None, "true or false"))

    def word(self, key: str) -> str | None:
        return self._read(key, str | None, "a string")

    def words(self, key: str) -> list[str]:
        return self._read(key, list[str] | None, "a list of strings") or []

    def nested(self, key: str) -> "Config":
        return Config(self._read(key, dict[str, Any] | None, "an object") or {}, f"{self.path}{key}.")

    def _read(self, key: str, kind: Any, wanted: str) -> Any:
        spelled = self.spellings[key] if self.spellings.get(key) in self.values else key
        value = self.values.get(spelled, self.defaults.get(key))
        try:
            return msgspec.convert(value, kind, strict=False)
        except (msgspec.ValidationError, UnicodeError):
            raise InputError(f"{self.path}{spelled} must be {wanted}, not {json.dumps(value)[:80]}") from None
