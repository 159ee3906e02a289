"""The lock: the outcome, diagnosis and size of error of each check when the expectations were accepted."""

import base64
import hashlib
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from attn_conformance.cases.corpus import GATE
from attn_conformance.cases.files import read_text
from attn_conformance.cases.user_input import InputError, one_of
from attn_conformance.gate.expectations import load_toml
from attn_conformance.reports.baseline import Baseline, Held
from attn_conformance.reports.case_ids import case_of, corpus_ids
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.diagnoses import READS_PAST_INDICES
from attn_conformance.reports.error_sizes import ErrorSize
from attn_conformance.reports.records import DECLINED, BackendInfo, Outcome, Reason, Verdict

FORMAT = 2
_WIDTH = 117


@lru_cache(maxsize=2**14)
def case_key(case: str) -> str:
    return base64.b32encode(hashlib.sha256(case.encode()).digest()[:5]).decode().lower()


@cache
def corpus_by_key() -> dict[str, str]:
    return {case_key(case): case for case in corpus_ids()}


@dataclass(kw_only=True)
class Locked(Baseline):
    """One backend on one architecture."""

    name: str
    arch: str
    library: str
    version: str | None = None  # only a shipped lock has it: a user's must hold as their kernel changes
    underneath: str = ""  # likewise, the release of what lies underneath
    declares: tuple[str, ...] = ()  # as in `BackendInfo`
    aims: dict[str, int] = field(default_factory=dict)  # how many each accepted profile asked
    ids: dict[str, str] = field(default_factory=dict)  # of the cases outside the corpus, which no key could find again

    def key(self, case: str) -> str:
        return case_key(case)

    def case_named(self, key: str) -> str | None:
        return self.ids.get(key) or corpus_by_key().get(key)

    def add(self, backend: BackendInfo, verdicts: Iterable[Verdict]) -> None:
        verdicts = list(verdicts)
        super().add(backend, verdicts)
        named = self.ids | {case_key(verdict.case): verdict.case for verdict in verdicts}
        self.ids = {key: case for key, case in named.items() if key not in corpus_by_key()}

    def knows_better(self, verdict: Verdict) -> bool:
        """`gate` can miss a short read past an index tensor, so only the profile that found one can clear it."""
        was = self.held(verdict.case).get(verdict.clause)
        is_blind = verdict.reason in (Reason.WHOLE_WORDS, Reason.UNGUARDED)
        return is_blind and was is not None and was.diagnosis in READS_PAST_INDICES and bool(self.aims.keys() - {GATE})

    def judged(self) -> set[tuple[str, Clause]]:
        """The key and clause of each check that was not declined."""
        return {
            (key, clause)
            for key, checks in self.cases.items()
            for clause, held in checks.items()
            if held.outcome not in DECLINED
        }

    def is_gone_from(self, backends: Sequence[BackendInfo]) -> bool:
        """Whether the kernel file that defined this backend is among these, and no longer defines it."""
        from_file = self.library.endswith(".py") and any(backend.library == self.library for backend in backends)
        return from_file and all(self.name not in (backend.name, *backend.unpicked) for backend in backends)


def path_for(expectations: Path) -> Path:
    return expectations.with_suffix(".lock")


def find(lock: list[Locked], backend: BackendInfo) -> Locked | None:
    """An architecture that was never accepted is held to one that was."""
    named = [locked for locked in lock if locked.name == backend.name]
    same_arch = [locked for locked in named if locked.arch == backend.arch]
    return next(iter(same_arch or named), None)


def read(path: Path) -> list[Locked]:
    data = load_toml(path, read_text(path), FORMAT, "lock")
    try:
        return [_from_table(table) for table in data["backend"]]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"no {error.args[0]}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: the lock is damaged ({cause}); restore it, or delete it and run `accept`") from None


def _from_table(table: dict[str, Any]) -> Locked:
    locked = Locked(
        name=table["name"].strip(),
        arch=table["arch"].strip(),
        library=table["library"].strip(),
        version=table.get("version"),
        underneath=table.get("underneath", ""),
        revision=int(table["revision"]),
        declares=tuple(each.strip() for each in table.get("declares", ())),
        aims={profile: int(count) for profile, count in table.get("aims", {}).items()},
        allowances={each.strip() for each in table.get("allowances", ())},
    )
    if not (locked.name and locked.arch):
        raise InputError("a backend has no name or arch")
    for spelt, words in table["outcomes"].items():
        checks = _parse_outcomes(spelt)
        for key in _keys(words, locked):
            locked.cases[key] = dict(checks)
    if len(locked.cases) != table["cases"]:
        raise InputError(f"{locked.name} lists {len(locked.cases)} cases, not {table['cases']}")
    for spelt, words in table.get("errors", {}).items():
        clause, size = _parse_size(spelt)
        for key in _keys(words, locked):
            if clause not in locked.cases.get(key, {}):
                raise InputError(f"{locked.name} has an error for `{clause}` on {key}, and no outcome")
            locked.cases[key][clause] = locked.cases[key][clause]._replace(size=size)
    return locked


def _keys(words: str, locked: Locked) -> Iterator[str]:
    """Each word is a key, or the id of a case outside the corpus, which is noted."""
    for word in words.split():
        if "=" in word:
            case = case_of(word).id
            locked.ids[case_key(case)] = case
            yield case_key(case)
        else:
            yield word


def _parse_outcomes(spelt: str) -> dict[Clause, Held]:
    """From such as `fail/nan:output,lse pass:completes`."""
    checks = {}
    for group in spelt.split():
        signature, _, clauses = group.partition(":")
        outcome, _, diagnosis = signature.partition("/")
        held = Held(Outcome(one_of("outcome", outcome, Outcome)), diagnosis or None)
        for clause in clauses.split(","):
            checks[Clause(one_of("clause", clause, Clause))] = held
    return checks


def _spell_outcomes(checks: dict[Clause, Held]) -> str:
    by_signature = defaultdict(list)
    for clause in Clause:
        if clause in checks:
            by_signature[checks[clause].signature].append(clause)
    return " ".join(f"{signature}:{','.join(clauses)}" for signature, clauses in sorted(by_signature.items()))


def _parse_size(spelt: str) -> tuple[Clause, ErrorSize]:
    """From such as `grad share 0.03`."""
    clause, measure, number = spelt.split()
    if not float(number) >= 0:
        raise InputError(f"{spelt!r} is not the size of an error")
    size = ErrorSize(**{one_of("measure", measure, ErrorSize._fields): float(number)})
    return Clause(one_of("clause", clause, Clause)), size


def _spell_size(clause: Clause, size: ErrorSize) -> str:
    return f"{clause} ratio {size.ratio:g}" if size.share is None else f"{clause} share {size.share:g}"


def text(lock: list[Locked], writer: str = "attn-conformance accept") -> str:
    lines = [f"# Written by `{writer}`. Commit it; do not edit it.", f"format = {FORMAT}"]
    for locked in sorted(
        lock, key=lambda each: (each.name, each.arch, each.version or "", each.underneath, each.revision)
    ):
        lines += _table_lines(locked)
    return "\n".join(lines) + "\n"


def _table_lines(locked: Locked) -> Iterator[str]:
    facts = {
        "name": locked.name,
        "arch": locked.arch,
        "library": locked.library,
        "version": locked.version,
        "underneath": locked.underneath or None,
        "revision": locked.revision,
        "allowances": sorted(locked.allowances) or None,
        "declares": locked.declares or None,
        **{f"aims.{profile}": count for profile, count in sorted(locked.aims.items())},
        "cases": len(locked.cases),
    }
    yield from ("", "[[backend]]")
    for name, value in facts.items():
        if value is not None:
            yield f"{name} = {json.dumps(value, ensure_ascii=False)}"

    outcomes = defaultdict(list)
    errors = defaultdict(list)
    for key, checks in locked.cases.items():
        word = locked.ids.get(key, key)
        outcomes[_spell_outcomes(checks)].append(word)
        for clause, held in checks.items():
            if held.size.is_known:
                errors[_spell_size(clause, held.size)].append(word)
    yield from _group_lines("outcomes", outcomes)
    if errors:
        yield from _group_lines("errors", errors)


def _group_lines(title: str, groups: dict[str, list[str]]) -> Iterator[str]:
    yield from ("", f"[backend.{title}]")
    for spelt, words in sorted(groups.items()):
        yield f'"{spelt}" = """'
        yield from textwrap.wrap(" ".join(sorted(words)), _WIDTH, break_long_words=False, break_on_hyphens=False)
        yield '"""'
