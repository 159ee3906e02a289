"""The lock: the exact outcome of each backend, case and clause when the expectations were accepted."""

import base64
import hashlib
import json
import textwrap
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from attn_conformance.cases.corpus import read_text
from attn_conformance.cases.words import InputError, one_of
from attn_conformance.gate.expectations import load_toml
from attn_conformance.reports.records import BackendInfo, Clause, Outcome, Verdict

FORMAT = 1
# By clause: the outcome, with "/diagnosis" after a failure.
Outcomes = dict[str, str]


@lru_cache(maxsize=2**14)
def case_key(case: str) -> str:
    return base64.b32encode(hashlib.sha256(case.encode()).digest()[:5]).decode().lower()


def signature(verdict: Verdict) -> str:
    return f"{verdict.outcome}/{verdict.diagnosis}" if verdict.diagnosis else str(verdict.outcome)


@dataclass
class Locked:
    """One backend on one architecture."""

    name: str
    arch: str
    library: str
    revision: int
    cases: dict[str, Outcomes] = field(default_factory=dict)

    def outcome(self, verdict: Verdict) -> str | None:
        return self.cases.get(case_key(verdict.case), {}).get(verdict.clause)


def path_for(expectations: Path) -> Path:
    return expectations.with_suffix(".lock")


def find(lock: list[Locked], backend: BackendInfo) -> Locked | None:
    """An architecture that was never accepted is held to one that was."""
    named = [locked for locked in lock if locked.name == backend.name]
    return next((locked for locked in named if locked.arch == backend.arch), named[0] if named else None)


def read(path: Path) -> list[Locked]:
    data = load_toml(path, read_text(path), FORMAT, "lock")
    try:
        lock = []
        for table in data["backend"]:
            lock.append(Locked(table["name"], table["arch"], table["library"], int(table["revision"])))
            for outcomes, keys in table["outcomes"].items():
                lock[-1].cases |= dict.fromkeys(keys.split(), _parse_outcomes(outcomes))
            if len(lock[-1].cases) != table["cases"]:
                raise InputError(f"{table['name']} lists {len(lock[-1].cases)} cases, not {table['cases']}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = error if isinstance(error, InputError) else repr(error)
        raise InputError(f"{path}: the lock is damaged ({cause}); restore it, or delete it and run `accept`") from None
    return lock


def _parse_outcomes(text: str) -> Outcomes:
    outcomes = {}
    for group in text.split():
        outcome, _, clauses = group.partition(":")
        one_of("outcome", outcome.partition("/")[0], Outcome)
        outcomes |= {one_of("clause", clause, Clause): outcome for clause in clauses.split(",")}
    return outcomes


def _spell_outcomes(outcomes: Outcomes) -> str:
    clauses = defaultdict(list)
    for clause in filter(outcomes.__contains__, Clause):
        clauses[outcomes[clause]].append(clause)
    return " ".join(f"{outcome}:{','.join(clauses[outcome])}" for outcome in sorted(clauses))


def text(lock: list[Locked]) -> str:
    lines = ["# Written by `attn-conformance accept`. Commit it; do not edit it.", f"format = {FORMAT}"]
    for locked in sorted(lock, key=lambda locked: (locked.name, locked.arch)):
        fields = {**vars(locked), "cases": len(locked.cases)}
        lines += [
            "",
            "[[backend]]",
            *(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in fields.items()),
        ]
        lines += ["", "[backend.outcomes]"]
        keys = defaultdict(list)
        for key, outcomes in locked.cases.items():
            keys[_spell_outcomes(outcomes)].append(key)
        for spelt in sorted(keys):
            lines += [f'"{spelt}" = """', *textwrap.wrap(" ".join(sorted(keys[spelt])), 117), '"""']
    return "\n".join(lines) + "\n"
