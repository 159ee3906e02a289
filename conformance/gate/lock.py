"""The lock: the exact outcome of each backend, case and clause when the expectations were accepted."""

import base64
import hashlib
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from attn_conformance.cases import Case, corpus
from attn_conformance.cases.files import read_text
from attn_conformance.cases.user_input import InputError, one_of
from attn_conformance.gate.expectations import load_toml
from attn_conformance.reports.clauses import SPOT_CHECKS, Clause
from attn_conformance.reports.records import BROKEN, DECLINED, BackendInfo, Outcome, Verdict

FORMAT = 1
# By clause: the outcome, with "/diagnosis" after a failure.
Outcomes = dict[str, str]


@lru_cache(maxsize=2**14)
def case_key(case: str) -> str:
    return base64.b32encode(hashlib.sha256(case.encode()).digest()[:5]).decode().lower()


@cache
def corpus_ids() -> dict[str, str]:
    return {case_key(case.id): case.id for case in corpus.select("deep")}


def signature(verdict: Verdict) -> str:
    return f"{verdict.outcome}/{verdict.diagnosis}" if verdict.diagnosis else str(verdict.outcome)


@dataclass
class Locked:
    """One backend on one architecture."""

    name: str
    arch: str
    library: str
    revision: int
    cases: dict[str, Outcomes] = field(default_factory=dict)  # by `case_key`
    ids: dict[str, str] = field(default_factory=dict)  # of the cases outside the corpus, which no key could find again
    allowances: set[str] = field(default_factory=set)

    def outcomes(self, case: str) -> Outcomes:
        return self.cases.get(case_key(case), {})

    def judged(self) -> set[tuple[str, str]]:
        """The key and clause of each check that was not declined."""
        return {(key, c) for key, outcomes in self.cases.items() for c, o in outcomes.items() if o not in DECLINED}

    def twin(self, verdict: Verdict) -> Verdict | None:
        """The same failure on another case, for a spot check whose record on this case cannot speak against it."""
        # It may not have been made on this case, and two calls can agree by luck.
        if (
            self.outcomes(verdict.case).get(verdict.clause) not in (None, *DECLINED)
            and verdict.clause != Clause.DETERMINISTIC
        ):
            return None
        return self._spot_failures.get((verdict.clause, signature(verdict)))

    @cached_property
    def _spot_failures(self) -> dict[tuple[str, str], Verdict]:
        return {(v.clause, signature(v)): v for v in self.failures() if v.clause in SPOT_CHECKS}

    def is_gone_from(self, backends: Sequence[BackendInfo]) -> bool:
        """Whether the kernel file that defined this backend is among these, and no longer defines it."""
        from_file = self.library.endswith(".py") and any(backend.library == self.library for backend in backends)
        return from_file and all(self.name not in (backend.name, *backend.unpicked) for backend in backends)

    def failures(self) -> Iterator[Verdict]:
        for key, outcomes in self.cases.items():
            for clause, spelt in outcomes.items():
                outcome, _, diagnosis = spelt.partition("/")
                if outcome in BROKEN and (case := self.ids.get(key) or corpus_ids().get(key)):
                    yield Verdict(self.name, case, Clause(clause), Outcome(outcome), diagnosis or None)


def path_for(expectations: Path) -> Path:
    return expectations.with_suffix(".lock")


def find(lock: list[Locked], backend: BackendInfo) -> Locked | None:
    """An architecture that was never accepted is held to one that was."""
    named = [locked for locked in lock if locked.name == backend.name]
    return next((locked for locked in named if locked.arch == backend.arch), named[0] if named else None)


def read(path: Path) -> list[Locked]:
    data = load_toml(path, read_text(path), FORMAT, "lock")
    try:
        return [from_table(table) for table in data["backend"]]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"no {error.args[0]}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: the lock is damaged ({cause}); restore it, or delete it and run `accept`") from None


def from_table(table: dict[str, Any]) -> Locked:
    locked = Locked(table["name"].strip(), table["arch"].strip(), table["library"].strip(), int(table["revision"]))
    if not (locked.name and locked.arch):
        raise InputError("a backend has no name or arch")
    locked.allowances = {each.strip() for each in table.get("allowances", ())}
    for spelt, words in table["outcomes"].items():
        ids = {case_key(case.id): case.id for case in (Case.parse(word) for word in words.split() if "=" in word)}
        keys = [word for word in words.split() if "=" not in word]
        locked.cases |= dict.fromkeys([*keys, *ids], _parse_outcomes(spelt))
        locked.ids |= ids
    if len(locked.cases) != table["cases"]:
        raise InputError(f"{locked.name} lists {len(locked.cases)} cases, not {table['cases']}")
    return locked


def _parse_outcomes(text: str) -> Outcomes:
    outcomes: Outcomes = {}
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


def table(locked: Locked) -> dict[str, Any]:
    keys = defaultdict(list)
    for key, outcomes in locked.cases.items():
        keys[_spell_outcomes(outcomes)].append(locked.ids.get(key, key))
    return {
        **{name: getattr(locked, name) for name in ("name", "arch", "library", "revision")},
        **({"allowances": sorted(locked.allowances)} if locked.allowances else {}),
        "cases": len(locked.cases),
        "outcomes": {spelt: " ".join(sorted(keys[spelt])) for spelt in sorted(keys)},
    }


def text(lock: list[Locked]) -> str:
    lines = ["# Written by `attn-conformance accept`. Commit it; do not edit it.", f"format = {FORMAT}"]
    for fields in map(table, sorted(lock, key=lambda locked: (locked.name, locked.arch))):
        outcomes = fields.pop("outcomes")
        lines += ["", "[[backend]]", *(f"{name} = {json.dumps(v, ensure_ascii=False)}" for name, v in fields.items())]
        lines += ["", "[backend.outcomes]"]
        for spelt, keys in outcomes.items():
            lines += [
                f'"{spelt}" = """',
                *textwrap.wrap(keys, 117, break_long_words=False, break_on_hyphens=False),
                '"""',
            ]
    return "\n".join(lines) + "\n"
