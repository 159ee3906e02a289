"""Reads and writes `results.jsonl`: a header, verdicts as they come, and a closing record."""

import gzip
import json
import lzma
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import msgspec

from attn_conformance.cases.case import Case
from attn_conformance.cases.user_input import InputError, one_of, unknown
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import (
    FORMAT,
    BackendInfo,
    Closing,
    Element,
    Header,
    Kind,
    Known,
    LayerInfo,
    ModelInfo,
    Outcome,
    Picture,
    Verdict,
)

FILE_NAME = "results.jsonl"
MAX_RECORDS = 20_000_000
MAX_LINE = 2**22
MAX_SHARDS = 100_000

Record = Header | Verdict | Closing

_DEFAULTS = {field.name: field.default for field in fields(Verdict)}
_RECORDS: dict[str, Any] = {"verdict": Verdict, "header": Header, "closing": Closing}
_PARTS = {"backends": BackendInfo, "known": Known, "element": Element, "picture": Picture}
_PARTS |= {"model": ModelInfo, "layers": LayerInfo}
_FIELDS = {shape: {field.name for field in fields(shape)} for shape in (*_RECORDS.values(), *_PARTS.values())}
_WORDS: dict[str, Iterable[str]] = {"clause": Clause, "follows": Clause, "outcome": Outcome, "kind": Kind}


@dataclass
class Run:
    header: Header
    verdicts: list[Verdict]
    closing: Closing | None
    path: Path | None = None

    @property
    def records(self) -> list[Record]:
        return [self.header, *self.verdicts, *([self.closing] if self.closing else [])]

    def by_backend(self) -> list[tuple[BackendInfo, list[Verdict]]]:
        """Each backend that could run, with its verdicts."""
        verdicts: dict[str, list[Verdict]] = {backend.name: [] for backend in self.header.backends}
        for verdict in self.verdicts:
            verdicts[verdict.backend].append(verdict)
        return [(backend, verdicts[backend.name]) for backend in self.header.backends if backend.absent is None]

    @property
    def partial(self) -> bool:
        return self.closing is None or bool(self.closing.abandoned)

    @property
    def why_partial(self) -> str:
        return "; ".join(sorted({*self.closing.abandoned.values()})) if self.closing else "it has no closing record"


def encode(record: Record) -> str:
    """One line of the file."""
    if isinstance(record, Verdict):
        values = ((name, getattr(record, name), default) for name, default in _DEFAULTS.items())
        data = {name: value for name, value, default in values if value != default or name == "diagnosis"}
        if not math.isfinite(record.ratio or 0):
            del data["ratio"]  # JSON has no inf or NaN
    else:
        # Earlier releases refuse a field that they do not know.
        data = {name: value for name, value in asdict(record).items() if value or name != "model"}
    tagged = {"type": type(record).__name__.lower(), **data}
    return json.dumps(tagged, separators=(",", ":"), default=asdict, allow_nan=False) + "\n"


def write(path: Path, run: Run) -> None:
    """Writes a whole run, compressed if `path` ends in .gz or .xz."""
    with _open(path, "w") as file:
        file.writelines(map(encode, run.records))


def read(path: Path | str) -> Run:
    """Reads a results file or the folder that holds one. A later verdict replaces an earlier one for the same check."""
    path = locate(path)
    header = None
    closing = None
    verdicts: dict[tuple[str, str, str], Verdict] = {}
    for record in stream(path):
        if isinstance(record, Verdict):
            verdicts[record.backend, record.case, record.clause] = record
            closing = None
        elif isinstance(record, Closing):
            closing = record
        else:
            header = record
    assert header is not None
    return Run(header, list(verdicts.values()), closing, path)


def locate(path: Path | str) -> Path:
    return Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)


def stream(path: Path) -> Iterator[Record]:
    """The records of a file, one at a time. The first is its header."""
    names: set[str] | None = None
    for number, line in _lines(path):
        try:
            record = decode(json.loads(line), first=names is None)
            if isinstance(record, Header):
                names = {backend.name for backend in record.backends}
            elif isinstance(record, Verdict) and record.backend not in (names or ()):
                raise unknown("backend", record.backend, names or ())
        except json.JSONDecodeError as error:
            if names is not None and not line.endswith("\n"):
                return  # the writer was killed in mid-line
            raise InputError(f"{path}:{number}: not a results record: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{number}: {error}") from None
        yield record
    if names is None:
        raise InputError(f"{path}: the file is empty")


def _open(path: Path, mode: str) -> IO[str]:
    encoding = "utf-8"
    if path.suffix in (".gz", ".xz"):
        opener: Any = gzip.open if path.suffix == ".gz" else lzma.open
        return opener(path, f"{mode}t", encoding="utf-8-sig" if mode == "r" else encoding)
    if mode == "r":
        with path.open("rb") as file:
            encoding = "utf-16" if file.read(2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return path.open(mode, encoding=encoding)


def _lines(path: Path) -> Iterable[tuple[int, str]]:
    try:
        with _open(path, "r") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise InputError(f"{path}:{number}: the line is past the limit of {MAX_LINE:,} characters")
                if number > MAX_RECORDS:
                    raise InputError(f"{path}: the file is past the limit of {MAX_RECORDS:,} lines")
                if not line.isspace():
                    yield number, line
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path}: cannot read results: {getattr(error, 'strerror', None) or error}") from None


def decode(data: Any, first: bool) -> Record:
    if not isinstance(data, dict) or "type" not in data:
        raise InputError("not a results record: expected an object with a `type`")
    kind = data.pop("type")
    shape: Any = Verdict if kind == "verdict" else _RECORDS[one_of("record type", kind, _RECORDS)]
    if first != (shape is Header):
        raise InputError("the header is missing" if first else "a second header; pass each run as a file of its own")
    if first and type(data.get("format")) is not int:
        raise InputError(f"format takes a whole number, not {data.get('format')!r}")
    if first and data["format"] > FORMAT:
        raise InputError(f"results format {data['format']} is newer than format {FORMAT}; upgrade attn-conformance")
    _tidy(data, shape)
    try:
        record: Record = msgspec.convert(data, shape)
    except msgspec.ValidationError as error:
        cause = re.sub(r"(Expected .*) - at `\$\.(.*?\w)(\[[\d.]+\])*`", r"\2 has the wrong type: \1", str(error))
        raise InputError(cause) from None
    if isinstance(record, Header) and record.shard and not 1 <= record.shard[0] <= record.shard[1] <= MAX_SHARDS:
        raise InputError(f"shard takes [I, N] with 1 <= I <= N <= {MAX_SHARDS:,}, not {list(record.shard)}")
    return record


def _tidy(data: dict[str, Any], shape: type) -> None:
    """What msgspec leaves to us: it passes over unknown fields, and suggests no spelling."""
    for name, value in data.items():
        if name not in _FIELDS[shape]:
            raise unknown("field", name, sorted(_FIELDS[shape]))
        if name in _PARTS:
            for part in value if isinstance(value, list) else [value]:
                if isinstance(part, dict):
                    _tidy(part, _PARTS[name])
        elif isinstance(value, str) and shape is not Picture:
            data[name] = _word(name, value)


@lru_cache(maxsize=2**16)
def _word(name: str, text: str) -> str:
    """Cached, so that the many verdicts that say the same share one string."""
    return Case.parse(text).id if name == "case" else one_of(name, text, _WORDS[name]) if name in _WORDS else text
