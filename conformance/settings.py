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
    profile: str | None = _option("smoke, standard (the default) or deep", "PROFILE")
    case: tuple[str, ...] = _option("run this case instead of a profile; repeats", "ID", ())
    cases: tuple[str, ...] = _option("a file of case ids, run instead of or beside --profile; repeats", "FILE", ())
    model: str | None = _option("run a model's shapes instead of a profile: a name, a config.json or its folder", "M")
    tp: str | None = _option("with a model: tensor-parallel ranks (default: 1)", "N")
    batch: str | None = _option("with a model: the sequences in a full batch (default: 8)", "N")
    context: str | None = _option(
        "with a model: the most tokens in a sequence, as 4096, 128k or max (default: 2k)", "N"
    )
    dtype: tuple[str, ...] = _option("with a model: this dtype instead of its own; repeats", "DTYPE", ())
    kv_dtype: str | None = _option("with a model: its KV cache is in fp8, fp8_e5m2, or the dtype of the model", "DTYPE")
    family: tuple[str, ...] = _option("only this family of the corpus, or layer or phase of a model; repeats", "F", ())
    clause: tuple[str, ...] = _option("only this clause of the contract; repeats", "C", ())
    expectations: str | None = _option("known deviations, in place of the shipped ones", "FILE")
    no_known: bool = _option("treat known deviations as failures too")
    strict: bool = _option("fail when a known deviation has been fixed")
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
            how = {"action": "append" if option.default == () else "store", "metavar": metavar}
            add(
                f"--{prefix}{option.name.replace('_', '-')}",
                default=None,
                help=option.metadata["help"],
                **(how if metavar else {"action": "store_true"}),
            )


def resolve(given: Mapping[str, Any], folder: Path) -> Settings:
    """Options that were given win over those in the nearest pyproject.toml at or above `folder`."""
    chosen = {name: value for name in NAMES if (value := given.get(name)) is not None}
    stored = from_pyproject(folder)
    replaced = {name for option in chosen for name in _REPLACES.get(option, ())}
    if "model" in chosen and "model" not in stored:  # the corpus and a model have different families
        replaced.add("family")
    if "profile" in chosen:
        replaced.update(("model", *OF_MODEL), ["family"] if "model" in stored else [])
    stored = {name: value for name, value in stored.items() if name not in replaced}
    values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in (stored | chosen).items()}
    for name, value in values.items():
        if "" in (value if isinstance(value, tuple) else [value]):  # as from an unset variable in a script
            raise InputError(f"{name} is given an empty value")
    values["timeout"] = seconds("timeout", values.get("timeout", Settings.timeout))
    return Settings(**values)


def count(name: str, text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,17}", text.strip()):
        raise InputError(f"{name} takes a positive whole number, not {text[:80]!r}")
    return int(text)


def seconds(name: str, value: Any) -> float:
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except ValueError:
        pass
    raise InputError(f"{name} takes a positive number of seconds, not {value!r}")


def from_pyproject(folder: Path) -> dict[str, Any]:
    path = next((p for parent in (folder, *folder.parents) if (p := parent / "pyproject.toml").is_file()), None)
    text = path.read_text("utf-8-sig", errors="replace") if path else ""
    if path is None or not re.search("attn[-_]conformance", text):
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
            settings.update([_setting(key, given, path.parent)])
        except InputError as error:
            place = re.search(rf"(?ms)tool\.\W?attn.conformance.*?^\W*{re.escape(key)}\b", text)
            line = f":{text.count(chr(10), 0, place.end()) + 1}" if place else ""
            raise InputError(f"{path}{line}: [tool.{TABLE}]: {error}") from None
    return settings


def _setting(key: str, value: Any, root: Path) -> tuple[str, Any]:
    name = key.replace("-", "_")
    if name not in NAMES:
        raise unknown("setting", key, (name.replace("_", "-") for name in NAMES))
    default = getattr(Settings, name)
    if name in _COUNTS and type(value) is not bool and isinstance(value, int | float):
        value = str(value)
    values = value if isinstance(value, list) and default == () else [value]
    kinds = (bool,) if default is False else (int, float) if isinstance(default, float) else (str,)
    if not all(type(each) in kinds for each in values):
        raise InputError(
            f"{key} takes {({bool: 'true or false', int: 'a number', str: 'text'})[kinds[0]]}, not {value!r}"
        )
    if kinds == (str,):
        values = [str(root / each) if name in _PATHS else each for each in values]
    if name == "model" and os.path.exists(root / value):  # noqa: PTH110
        values = [str(root / value)]
    if name == "backend":
        values = [_from(root, each) for each in values]
    return name, values if default == () else values[0]


def _from(root: Path, backend: str) -> str:
    file, _ = split_backend(backend)
    return f"{root / file}{backend.removeprefix(file)}" if file else backend
