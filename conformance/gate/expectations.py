"""Known deviations: the TOML file that a person reads and reviews."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from attn_conformance import backends
from attn_conformance.cases.compat import tomllib
from attn_conformance.cases.files import read_text
from attn_conformance.cases.selector import Selector
from attn_conformance.cases.user_input import InputError, one_of, unknown
from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.diagnoses import DIAGNOSES, OVERRUNS, SPOT_DIAGNOSES
from attn_conformance.reports.records import BROKEN, BackendInfo, Kind, Known, Outcome, Verdict
from attn_conformance.reports.releases import Release

FORMAT = 1
MAX_ENTRIES = 10_000
SHIPPED = Path(backends.__file__).with_name("known")
_PASTED = {
    "^(<{7}|={7}|>{7})": "the line is a merge conflict marker",
    "[\u2018\u2019\u201c\u201d]": "the line has curly quotes",
    "\xa0": "the line has a no-break space",
}
_TOP_KEYS = ("deviation", "format", "locked")
_LISTS = ("backend", "clause", "outcome", "diagnosis", "result", "cases", "arch")
_RESULTS = ("out", "lse", "dq", "dk", "dv")
# These describe a fault, so of the entries that name one `fault`, only one has them.
_WORDS = ("title", "reason", "trigger", "cause", "sent", "senders")
_KEYS = (*_LISTS, *_WORDS, "versions", "kind", "link", "fault", "seen", "fixed", "confirm")


@dataclass(frozen=True, eq=False)
class Entry:
    """Each tuple lists alternatives; an empty one allows anything."""

    backends: tuple[str, ...]
    clauses: tuple[str, ...]
    outcomes: tuple[str, ...]
    diagnoses: tuple[str, ...]
    results: tuple[str, ...]  # the one that holds the element which a failure names
    cases: tuple[Selector, ...]
    versions: SpecifierSet | None
    arches: tuple[str, ...]
    known: Known
    path: Path
    line: int

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"

    def matches_name(self, backend: str) -> bool:
        return any(fnmatchcase(backend.lower(), glob.lower()) for glob in self.backends)

    def names(self, backend: str, arch: str) -> bool:
        return self.matches_name(backend) and (not self.arches or arch in self.arches)

    def applies_to(self, backend: BackendInfo) -> bool:
        if not self.names(backend.name, backend.arch):
            return False
        if self.known.fixed and Release.parse(self.known.fixed).is_reached_by(backend):
            return False
        try:
            return self.versions is None or self.versions.contains(Version(backend.version or ""), prereleases=True)
        except InvalidVersion:
            return False

    def selects(self, verdict: Verdict) -> bool:
        if verdict.clause not in self.clauses:
            return False
        return not self.cases or any(selector.matches(case_of(verdict.case)) for selector in self.cases)

    def covers(self, verdict: Verdict) -> bool:
        # Unless it says otherwise an entry is about wrong results, so that it cannot excuse a crash.
        by_default = BROKEN if self.clauses == (Clause.COMPLETES,) else {Outcome.FAIL}
        if verdict.outcome not in (self.outcomes or by_default):
            return False
        if self.diagnoses and verdict.diagnosis not in self.diagnoses:
            return False
        if self.results and not (verdict.element and verdict.element.where.partition("[")[0] in self.results):
            return False
        return self.selects(verdict)


def shipped() -> list[Entry]:
    return list(_parsed_once(tuple((path, read_text(path)) for path in sorted(SHIPPED.glob("*.toml")))))


@cache
def _parsed_once(files: tuple[tuple[Path, str], ...]) -> list[Entry]:
    """Libraries share kernels, and so faults, which is why the files are read together."""
    return _with_words([entry for path, text in files for entry in _entries_in(path, text)])


def _with_words(entries: Sequence[Entry], others: Callable[[], list[Entry]] = list) -> list[Entry]:
    """Gives each entry that only names its fault the words of the one that describes it, here or among `others`."""
    described: dict[str, Entry] = {}
    for entry in entries:
        name = entry.known.fault
        if name and entry.known.reason and described.setdefault(name, entry) is not entry:
            raise InputError(f"{entry.place}: the fault {name!r} is already described at {described[name].place}")
    worded = []
    for entry in entries:
        if not entry.known.reason:
            name = entry.known.fault
            source = described.get(name) or next((other for other in others() if other.known.fault == name), None)
            if source is None:
                raise InputError(f"{entry.place}: no entry of the fault {name!r} has a reason")
            words = {key: getattr(source.known, key) for key in _WORDS}
            entry = replace(entry, known=replace(entry.known, **words))
        worded.append(entry)
    return worded


def needs_lock(text: str) -> bool:
    """Whether `accept` has written to this file, so that a lock belongs beside it."""
    return tomllib.loads(text).get("locked", False)


def load_toml(path: Path, text: str, newest: int, what: str) -> dict[str, Any]:
    try:
        data = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        lines = text.split("\n")
        place = re.search(r"at line (\d+)", str(error))
        number = int(place[1]) if place else len(lines)
        causes = [words for mark, words in _PASTED.items() if re.search(mark, lines[number - 1])]
        raise InputError("; ".join([f"{path}:{number}: not valid TOML: {error}", *causes[:1]])) from None
    version = data.pop("format", 1)
    if type(version) is not int or version < 1:
        raise InputError(f"{path}: format takes a whole number from 1, not {version!r}")
    if version > newest:
        raise InputError(f"{path}: {what} format {version} is newer than format {newest}; upgrade attn-conformance")
    return data


def read(path: Path) -> list[Entry]:
    return parse(path, read_text(path))


def parse(path: Path, text: str) -> list[Entry]:
    return _with_words(_entries_in(path, text), shipped)  # the file may be a copy of a shipped one


def _entries_in(path: Path, text: str) -> list[Entry]:
    data = load_toml(path, text, FORMAT, "expectations")
    lines = text.split("\n")

    def line_of(pattern: str, start: int = 0) -> int:
        """The number of the first line after `start` that begins so. tomllib gives no positions."""
        for index in range(start, len(lines)):
            if re.match(rf"[\s\[\"']*{pattern}", lines[index]):
                return index + 1
        return start + 1

    for key in data.keys() - set(_TOP_KEYS):
        problem = f"{key} belongs under a [[deviation]] line" if key in _KEYS else unknown("key", key, _TOP_KEYS)
        raise InputError(f"{path}:{line_of(re.escape(key))}: {problem}")
    if not isinstance(data.get("locked", False), bool):
        raise InputError(f"{path}:{line_of('locked')}: locked takes true or false")
    tables = data.get("deviation", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{path}:{line_of('deviation')}: each entry starts with [[deviation]], in double brackets")
    if len(tables) > MAX_ENTRIES:
        raise InputError(f"{path}: the file is past the limit of {MAX_ENTRIES:,} entries")
    entries = []
    start = 0
    for table in tables:
        start = line_of(r"deviation\s*\]\]", start)
        try:
            entries.append(_entry(table, path, start))
        except _BadKey as error:
            line = line_of(rf"{re.escape(error.key)}[\"']?\s*=", start) if error.key in table else start
            raise InputError(f"{path}:{line}: {error}") from None
    return entries


class _BadKey(Exception):
    def __init__(self, key: str, message: object) -> None:
        super().__init__(str(message))
        self.key = key


def _entry(table: dict[str, Any], path: Path, line: int) -> Entry:
    for key in table.keys() - set(_KEYS):
        raise _BadKey(key, unknown("key", key, _KEYS))

    def values(key: str, convert: Callable[[str], Any] = str.strip, required: bool = False) -> tuple[Any, ...]:
        given = table.get(key, [])
        given = given if isinstance(given, list) else [given]
        if required and not (given and all(given)):
            raise _BadKey(key, f"this entry needs a {key}")
        if key in table and not given:
            raise _BadKey(key, f"{key} is an empty list; leave it out to allow any")
        if not all(isinstance(value, str) for value in given):
            raise _BadKey(key, f"{key} takes text in quotes, not {table[key]!r}")
        if len(given) > 1 and key not in _LISTS:
            raise _BadKey(key, f"{key} takes one value")
        try:
            return tuple(map(convert, given))
        except (InputError, InvalidSpecifier) as error:
            raise _BadKey(key, error) from None

    def words(key: str, choices: Any, required: bool = False) -> tuple[str, ...]:
        return values(key, lambda word: one_of(key, word, sorted(choices)), required)

    def text(key: str, required: bool = False) -> str:
        return next(iter(values(key, required=required)), "")

    def release(key: str) -> str:
        values(key, Release.parse)
        return text(key)

    if not isinstance(table.get("sent", False), bool):
        raise _BadKey("sent", f"sent takes true or false, not {table['sent']!r}")
    only_names_its_fault = bool(text("fault")) and table.keys().isdisjoint(_WORDS)
    link = text("link") or None
    if link and not link.startswith(("http://", "https://")):
        raise _BadKey("link", f"link takes an http(s) address, not {link!r}")
    return Entry(
        backends=values("backend", required=True),
        clauses=words("clause", Clause, required=True),
        outcomes=words("outcome", BROKEN),
        diagnoses=words("diagnosis", (*DIAGNOSES, *SPOT_DIAGNOSES, *OVERRUNS)),
        results=words("result", _RESULTS),
        cases=values("cases", Selector.parse),
        versions=next(iter(values("versions", SpecifierSet)), None),
        arches=values("arch", lambda arch: arch.strip().lower().replace("_", "")),
        known=Known(
            kind=Kind(next(iter(words("kind", Kind)), Kind.BUG)),
            reason=text("reason", required=not only_names_its_fault),
            link=link,
            sent=table.get("sent"),
            seen=release("seen"),
            fixed=release("fixed"),
            **{key: text(key) for key in ("fault", "title", "trigger", "cause", "senders", "confirm")},
        ),
        path=path,
        line=line,
    )
