"""The options of a run, declared once for the command line, pytest and `[tool.attn-conformance]`."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from attn_conformance.cases.compat import tomllib
from attn_conformance.cases.user_input import InputError, unknown

TABLE = "attn-conformance"


def _option(help: str, metavar: str = "", default: Any = None) -> Any:
    """An option with no metavar is a switch; one whose default is () repeats."""
    return field(default=default if metavar else False, metadata={"help": help, "metavar": metavar})


@dataclass(frozen=True)
class Settings:
    backend: tuple[str, ...] = _option(
        "a name, a glob, FILE.py or FILE.py:NAME; repeats (default: all usable)", "B", ()
    )
    profile: str | None = _option("smoke, gate, standard (the default) or deep", "PROFILE")
    case: tuple[str, ...] = _option("run this case instead of a profile; repeats", "ID", ())
    cases: tuple[str, ...] = _option("a file of case ids, run instead of or beside --profile; repeats", "FILE", ())
    model: str | None = _option("run a model's shapes instead of a profile: a name, a config.json or its folder", "M")
    tp: str | None = _option("with a model: tensor-parallel ranks (default: 1)", "N")
    batch: str | None = _option("with a model: the sequences in a full batch (default: 8)", "N")
    context: str | None = _option(
        "with a model: the most tokens in a sequence, as 4096, 128k or max (default: 2k)", "N"
    )
    dtype: tuple[str, ...] = _option("with a model: this dtype instead of its own; repeats", "DTYPE", ())
    kv_dtype: str | None = _option("with a model: its KV cache is in fp8, fp8_e5m2, or a format such as q8_0", "DTYPE")
    family: tuple[str, ...] = _option("only this family of the corpus, or layer or phase of a model; repeats", "F", ())
    clause: tuple[str, ...] = _option("only this clause of the contract; repeats", "C", ())
    expectations: str | None = _option("known deviations, in place of the shipped ones", "FILE")
    no_known: bool = _option("treat known deviations as failures too")
    strict: bool = _option("fail when a known deviation has been fixed, or a failure is pending")
    fail_fast: bool = _option("stop at the first case that is red, and start with the likeliest")
    all_scripts: bool = _option("give known deviations a repro script in a run of gate or of a model too")
    out: str = _option("the folder for results.jsonl and index.html (default: attn-results)", "DIR", "attn-results")
    junit: str | None = _option("also write JUnit XML", "FILE")
    summary: str | None = _option("append a Markdown summary, as for $GITHUB_STEP_SUMMARY", "FILE")
    shard: str | None = _option("run part I of N, counted from 1", "I/N")
    resume: bool = _option("finish the partial run in --out")
    sanitize: str | None = _option("also run under compute-sanitizer: memcheck, racecheck or initcheck", "TOOL")
    timeout: float = _option("seconds that a call may take, compiling aside (default: 60)", "SECONDS", 60.0)

    @property
    def shard_of(self) -> tuple[int, int] | None:
        if self.shard is None:
            return None
        index, _, count = (part.strip() for part in self.shard.partition("/"))
        if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count) <= 4096):
            raise InputError(f"shard takes I/N with 1 <= I <= N <= 4096, not {self.shard!r}")
        return int(index), int(count)


NAMES = tuple(option.name for option in fields(Settings))
GATE_NAMES = ("expectations", "no_known", "strict", "junit", "summary")
_PATHS = ("cases", "expectations", "out", "junit", "summary")
OF_MODEL = ("tp", "batch", "context", "dtype", "kv_dtype")
_COUNTS = ("tp", "batch", "context")
# By the type of a setting's default: the types that it takes, and those in words. The others take text.
_KINDS: dict[type, tuple[tuple[type, ...], str]] = {bool: ((bool,), "true or false"), float: ((int, float), "a number")}
# An option that chooses cases sets aside these stored settings, which would choose others.
_SELECTION = ("profile", "case", "cases", "family", "model", *OF_MODEL)
_REPLACES = {"case": _SELECTION, "cases": _SELECTION, "model": ("profile", "case", "cases")}


def split_backend(pattern: str) -> tuple[str, str]:
    """The file, if any, and the name or glob: `("mine.py", "fast-*")` for `mine.py:fast-*`."""
    if pattern.endswith(".py"):
        return pattern, "*"
    stem, found, names = pattern.partition(".py:")
    return (f"{stem}.py", names) if found else ("", pattern)


def add_options(add: Callable[..., object], names: tuple[str, ...] = NAMES, prefix: str = "") -> None:
    """Declares options through argparse's `add_argument` or pytest's `addoption`. One not given reads as None."""
    for option in fields(Settings):
        if option.name in names:
            metavar = option.metadata["metavar"]
            how = {"action": "store_true"}
            if metavar:
                how = {"action": "append" if option.default == () else "store", "metavar": metavar}
            flag = f"--{prefix}{option.name.replace('_', '-')}"
            short = ["-x"] if flag == "--fail-fast" else []
            add(*short, flag, default=None, help=option.metadata["help"], **how)


def resolve(given: Mapping[str, Any], folder: Path) -> Settings:
    """Options that were given win over those in the nearest pyproject.toml at or above `folder`."""
    chosen = {name: given[name] for name in NAMES if given.get(name) is not None}
    stored = from_pyproject(folder)
    for name in _set_aside(chosen, stored):
        stored.pop(name, None)
    values: dict[str, Any] = {}
    for name, value in (stored | chosen).items():
        repeats = isinstance(value, list | tuple)
        if "" in (value if repeats else [value]):  # as from an unset variable in a script
            raise InputError(f"{name} is given an empty value")
        values[name] = tuple(value) if repeats else value
    values["timeout"] = seconds("timeout", values.get("timeout", Settings.timeout))
    return Settings(**values)


def _set_aside(chosen: Mapping[str, Any], stored: Mapping[str, Any]) -> set[str]:
    """The stored settings that would choose other cases than the options do."""
    names = {name for option in chosen for name in _REPLACES.get(option, ())}
    if "profile" in chosen:
        names.update(("model", *OF_MODEL))
    # The corpus and a model have different families.
    turns_to_a_model = "model" in chosen and "model" not in stored
    turns_to_the_corpus = "profile" in chosen and "model" in stored
    if turns_to_a_model or turns_to_the_corpus:
        names.add("family")
    return names


def count(name: str, text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,17}", text.strip()):
        raise InputError(f"{name} takes a positive whole number, not {text[:80]!r}")
    return int(text)


def seconds(name: str, value: Any) -> float:
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} takes a positive number of seconds, not {value!r}")


def from_pyproject(folder: Path) -> dict[str, Any]:
    candidates = (parent / "pyproject.toml" for parent in (folder, *folder.parents))
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        return {}
    text = path.read_text("utf-8-sig", errors="replace")
    if not re.search("attn[-_]conformance", text):  # a broken file that has nothing of ours is not our concern
        return {}
    try:
        tools = tomllib.loads(text).get("tool", {})
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    table = tools.get(TABLE, tools.get(TABLE.replace("-", "_"), {}))
    settings: dict[str, Any] = {}
    if not isinstance(table, dict):
        raise InputError(f"{path}: the settings go under [tool.{TABLE}], in single brackets")
    for key, given in table.items():
        try:
            name, value = _setting(key, given, path.parent)
        except InputError as error:
            raise InputError(f"{path}{_line_of(key, text)}: [tool.{TABLE}]: {error}") from None
        settings[name] = value
    return settings


def _line_of(key: str, text: str) -> str:
    """As `:12`, or nothing if it cannot be found. The TOML parser keeps no positions."""
    place = re.search(rf"(?ms)tool\.\W?attn.conformance.*?^\W*{re.escape(key)}\b", text)
    if place is None:
        return ""
    line = text.count("\n", 0, place.end()) + 1
    return f":{line}"


def _setting(key: str, value: Any, root: Path) -> tuple[str, Any]:
    name = key.replace("-", "_")
    if name not in NAMES:
        raise unknown("setting", key, (name.replace("_", "-") for name in NAMES))
    default = getattr(Settings, name)
    if name in _COUNTS and type(value) is not bool and isinstance(value, int | float):
        value = str(value)
    repeats = default == ()
    values = value if repeats and isinstance(value, list) else [value]
    types, words = _KINDS.get(type(default), ((str,), "text"))
    if not all(type(each) in types for each in values):
        raise InputError(f"{key} takes {words}, not {value!r}")
    values = [_from_root(root, name, each) for each in values]
    return name, values if repeats else values[0]


def _from_root(root: Path, name: str, value: Any) -> Any:
    """A path in pyproject.toml counts from that file's folder."""
    # Unlike `Path.exists`, this does not raise on a model's name that is too long for a path.
    if name in _PATHS or (name == "model" and os.path.exists(root / value)):  # noqa: PTH110
        return str(root / value)
    if name == "backend":
        file, _ = split_backend(value)
        return f"{root / file}{value.removeprefix(file)}" if file else value
    return value
