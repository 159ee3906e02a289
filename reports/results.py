"""Reads and writes `results.jsonl`: a header, verdicts as they come, and a closing record."""

import gzip
import json
import lzma
import math
import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, asdict, dataclass, fields
from functools import lru_cache
from pathlib import Path
from types import UnionType
from typing import IO, Any, get_args, get_origin

from attn_conformance.cases.case import Case
from attn_conformance.cases.words import InputError, one_of, unknown
from attn_conformance.reports.records import (
    FORMAT,
    BackendInfo,
    Clause,
    Closing,
    Element,
    Header,
    Kind,
    Known,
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
_TYPES = {
    record: {field.name: field.type for field in fields(record)}
    for record in (Header, BackendInfo, Verdict, Known, Element, Picture, Closing)
}
_CLAUSES, _OUTCOMES = {str(c): c for c in Clause}, {str(o): o for o in Outcome}


@dataclass
class Run:
    header: Header
    verdicts: list[Verdict]
    closing: Closing | None
    path: Path | None = None

    @property
    def records(self) -> list[Record]:
        return [self.header, *self.verdicts, *([self.closing] if self.closing else [])]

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
        data = asdict(record)
    tagged = {"type": type(record).__name__.lower(), **data}
    return json.dumps(tagged, separators=(",", ":"), default=asdict, allow_nan=False) + "\n"


def write(path: Path, run: Run) -> None:
    """Writes a whole run, compressed if `path` ends in .gz or .xz."""
    with _open(path, "w") as file:
        file.writelines(map(encode, run.records))


def read(path: Path | str) -> Run:
    """Reads a results file or the folder that holds one. A later verdict replaces an earlier one for the same check."""
    path = locate(path)
    header, closing = None, None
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
        except (InputError, TypeError, KeyError, AttributeError, ValueError, OverflowError, RecursionError) as error:
            cause = error if isinstance(error, InputError) else f"malformed record: {error!r}"
            raise InputError(f"{path}:{number}: {cause}") from None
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
    if kind != "verdict":
        kind = one_of("record type", kind, ("header", "verdict", "closing"))
    if first != (kind == "header"):
        raise InputError("the header is missing" if first else "a second header; pass each run as a file of its own")
    if kind == "verdict":
        return _verdict(data)
    if kind == "closing":
        return _build(Closing, data)
    if type(data.get("format")) is not int:
        raise InputError(f"format takes a whole number, not {data.get('format')!r}")
    if data["format"] > FORMAT:
        raise InputError(f"results format {data.get('format')} is newer than format {FORMAT}; upgrade attn-conformance")
    lists = ("warnings", "declares", "unpicked")
    backends = (_build(BackendInfo, b | {name: tuple(b.get(name, ())) for name in lists}) for b in data["backends"])
    header = _build(Header, {**data, "backends": tuple(backends), "shard": data.get("shard") and tuple(data["shard"])})
    if header.shard is not None and not 1 <= header.shard[0] <= header.shard[1] <= MAX_SHARDS:
        raise InputError(f"shard takes [I, N] with 1 <= I <= N <= {MAX_SHARDS:,}, not {list(header.shard)}")
    return header


@lru_cache(maxsize=2**16)
def _canonical_id(text: str) -> str:
    return Case.parse(text).id


def _verdict(data: dict[str, Any]) -> Verdict:
    data["case"] = _canonical_id(data["case"])
    data["clause"] = _CLAUSES.get(data["clause"]) or Clause(one_of("clause", data["clause"], _CLAUSES))
    data["outcome"] = _OUTCOMES.get(data["outcome"]) or Outcome(one_of("outcome", data["outcome"], _OUTCOMES))
    for name in ("backend", "family", "message"):
        if isinstance(data.get(name), str):
            data[name] = sys.intern(data[name])
    if isinstance(data.get("ratio"), int):
        data["ratio"] = float(data["ratio"])
    if data.get("follows"):
        data["follows"] = Clause(one_of("clause", data["follows"], _CLAUSES))
    if known := data.get("known"):
        data["known"] = _build(Known, {**known, "kind": Kind(one_of("kind", known["kind"], map(str, Kind)))})
    if element := data.get("element"):
        data["element"] = _build(Element, element)
    if picture := data.get("picture"):
        data["picture"] = _build(Picture, {**picture, "shape": tuple(picture["shape"]), "rows": tuple(picture["rows"])})
    return _build(Verdict, data)


def _build(record: Any, data: dict[str, Any]) -> Any:
    types = _TYPES[record]
    for name, value in data.items():
        if name in types and type(value) is not types[name] and not _fits(value, types[name]):
            raise InputError(f"{name} has the wrong type: {value!r:.80}")
    try:
        return record(**data)
    except TypeError:
        names = [field.name for field in fields(record)]
        for name in data.keys() - names:
            raise unknown("field", name, names) from None
        required = (f.name for f in fields(record) if f.default is MISSING and f.default_factory is MISSING)
        raise InputError(f"missing {', '.join(name for name in required if name not in data)}") from None


def _fits(value: object, hint: Any) -> bool:
    """Whether a value has a field's type, so that a wrong one is named here and not met as a traceback later."""
    try:
        return isinstance(value, hint)
    except TypeError:  # a hint with parameters
        origin, args = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return any(_fits(value, arg) for arg in args)
    if not isinstance(value, origin):
        return False
    if isinstance(value, dict):
        return all(_fits(item, args[1]) for item in value.values())
    if origin is tuple and ... not in args:
        return len(value) == len(args) and all(map(_fits, value, args))
    return all(_fits(item, args[0]) for item in value)
