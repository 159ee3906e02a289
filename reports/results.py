"""Reads and writes `results.jsonl`: a header, verdicts as they come, and a closing record."""

import gzip
import json
import lzma
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import msgspec

from attn_conformance.cases.case import Case
from attn_conformance.cases.user_input import InputError, one_of, unknown
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.packing import Cases, NamedCase, VerdictBatch, pack, unpack
from attn_conformance.reports.records import (
    DECLINED,
    FORMAT,
    BackendInfo,
    Closing,
    Compiled,
    Element,
    Header,
    Kind,
    Known,
    LayerInfo,
    ModelInfo,
    Outcome,
    Picture,
    Reason,
    Verdict,
)

FILE_NAME = "results.jsonl"
MAX_RECORDS = 20_000_000
MAX_LINE = 2**22
MAX_SHARDS = 100_000

Record = Header | Verdict | Closing
Line = Record | Cases | VerdictBatch

_DEFAULTS = {field.name: field.default for field in fields(Verdict)}
_RECORDS: dict[str, Any] = {
    "verdict": Verdict,
    "header": Header,
    "closing": Closing,
    "cases": Cases,
    "batch": VerdictBatch,
}
_TYPE_OF = {shape: name for name, shape in _RECORDS.items()}
_PARTS = {"backends": BackendInfo, "known": Known, "element": Element, "picture": Picture}
_PARTS |= {"model": ModelInfo, "layers": LayerInfo, "like": Verdict, "compiled": Compiled}
_FIELDS = {shape: {field.name for field in fields(shape)} for shape in (*_RECORDS.values(), *_PARTS.values())}
_WORDS: dict[str, Iterable[str]] = {"clause": Clause, "follows": Clause, "outcome": Outcome, "kind": Kind}
# How the messages of format 1 start. Today's may be reworded; these may not.
_FORMAT_1_DECLINES = {
    "returns no LSE": Reason.NO_LSE,
    "has no backward pass": Reason.NO_BACKWARD,
    "its LSE is detached": Reason.DETACHED_LSE,
    "only merges states": Reason.ONLY_MERGES,
    "does not fit the device": Reason.TOO_LARGE,
    "no guard was set": Reason.UNGUARDED,
}
_FORMAT_1_FAILURES = {
    "compute-sanitizer's memcheck": Reason.MEMCHECK,
    "compute-sanitizer's racecheck": Reason.RACECHECK,
    "compute-sanitizer's initcheck": Reason.INITCHECK,
}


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
    def stopped_early(self) -> bool:
        """At a red case, as it was asked to. That is enough for a ruling, and for nothing else."""
        return self.closing is not None and self.closing.stopped_at is not None

    @property
    def is_whole(self) -> bool:
        return not (self.partial or self.stopped_early)

    @property
    def why_not_whole(self) -> str:
        if self.closing is None:
            return "it has no closing record"
        return "; ".join(sorted({*self.closing.abandoned.values()})) or "it stopped at its first red case"


def encode(record: Line) -> str:
    """One line of the file."""
    if isinstance(record, Verdict):
        data = _fields_that_are_set(record)
    elif isinstance(record, VerdictBatch):
        data = vars(record) | {"like": _fields_that_are_set(record.like)}
    else:
        data = {name: value for name, value in asdict(record).items() if value or name != "model"}
    tagged = {"type": _TYPE_OF[type(record)], **data}
    return json.dumps(tagged, separators=(",", ":"), default=asdict, allow_nan=False) + "\n"


def _fields_that_are_set(verdict: Verdict) -> dict[str, Any]:
    data = {}
    for name, default in _DEFAULTS.items():
        value = getattr(verdict, name)
        if value != default or name == "diagnosis":
            data[name] = value
    if verdict.known:
        data["known"] = {name: value for name, value in asdict(verdict.known).items() if value not in ("", None)}
    if not math.isfinite(verdict.ratio or 0):
        del data["ratio"]  # JSON has no inf or NaN
    return data


def write(path: Path, run: Run, *, packed: bool = False) -> None:
    """Writes a whole run, compressed if `path` ends in .gz or .xz. `packed` puts like verdicts in batches."""
    lines: list[Line] = [*run.records]
    if packed:
        closing = [run.closing] if run.closing else []
        lines = [replace(run.header, format=FORMAT), *pack(run.verdicts), *closing]
    with _open(path, "w") as file:
        file.writelines(map(encode, lines))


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
    """The records of a file, one at a time and with batches unpacked. The first is its header."""
    reader = _Reader()
    for number, line in _lines(path):
        try:
            records = reader.records_of(decode(json.loads(line), first=reader.header is None))
        except json.JSONDecodeError as error:
            if reader.header is not None and not line.endswith("\n"):
                return  # the writer was killed in mid-line
            raise InputError(f"{path}:{number}: not a results record: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{number}: {error}") from None
        yield from records
    if reader.header is None:
        raise InputError(f"{path}: the file is empty")


class _Reader:
    """What the earlier lines of a file say about the later ones."""

    def __init__(self) -> None:
        self.header: Header | None = None
        self._backends: set[str] = set()
        self._cases: list[NamedCase] = []
        self._verdicts = 0

    def records_of(self, line: Line) -> Sequence[Record]:
        if isinstance(line, Header):
            self.header = line
            self._backends = {backend.name for backend in line.backends}
            return [line]
        if isinstance(line, Closing):
            return [line]
        if isinstance(line, Cases):
            if len(line.ids) != len(line.families):
                raise InputError(f"the record lists {len(line.ids):,} ids and {len(line.families):,} families")
            self._cases += zip((_word("case", case) for case in line.ids), line.families, strict=True)
            return []
        verdicts = unpack(line, self._cases) if isinstance(line, VerdictBatch) else [line]
        self._verdicts += len(verdicts)
        if self._verdicts > MAX_RECORDS:
            raise InputError(f"the file is past the limit of {MAX_RECORDS:,} verdicts")
        if verdicts and verdicts[0].backend not in self._backends:
            raise unknown("backend", verdicts[0].backend, self._backends)
        assert self.header
        return verdicts if self.header.format > 1 else [*map(_with_reason, verdicts)]


def _with_reason(verdict: Verdict) -> Verdict:
    """Format 1 has no `reason`, and says it in the message."""
    reason = _reason_in(verdict.message, verdict.outcome in DECLINED)
    return replace(verdict, reason=reason) if reason and not verdict.reason else verdict


@lru_cache(maxsize=2**12)
def _reason_in(message: str, declined: bool) -> Reason | None:
    starts = _FORMAT_1_DECLINES if declined else _FORMAT_1_FAILURES
    for start, reason in starts.items():
        if message.startswith(start):
            return reason
    return Reason.SAMPLED if "judged on a sample" in message else None


def _open(path: Path, mode: str) -> IO[str]:
    encoding = "utf-8"
    if path.suffix in (".gz", ".xz"):
        preset = None if mode == "r" else lzma.PRESET_DEFAULT | lzma.PRESET_EXTREME  # a tenth smaller
        opener: Any = gzip.open if path.suffix == ".gz" else partial(lzma.open, preset=preset)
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


def decode(data: Any, first: bool) -> Line:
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
        record: Line = msgspec.convert(data, shape)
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
