"""Finding a model's config: in a file, in a folder, or among the built-in ones."""

import json
import os
import re
from difflib import get_close_matches
from importlib import resources
from pathlib import Path
from typing import Any

from attn_conformance.cases.files import read_text
from attn_conformance.cases.models.model import Model
from attn_conformance.cases.models.reader import read_config
from attn_conformance.cases.user_input import InputError


def read_model(text: str | Path, tp: int = 1) -> Model:
    """The attention on one of `tp` ranks of a model: a `config.json`, a folder that holds one, or a built-in name.

    >>> read_model("Qwen2.5-7B", tp=2).layers[0].terms
    'h=14/2,d=128,dtype=bf16,causal=br'
    """
    if tp < 1:
        raise InputError(f"tp must be at least 1, not {tp}")
    # Unlike pathlib's, these two do not raise on a name that could not be a path.
    path = os.path.expanduser(text)  # noqa: PTH111
    on_disk = os.path.exists(path)  # noqa: PTH110
    name, values = _from_disk(Path(path)) if on_disk else _built_in(str(text).strip())
    try:
        return read_config(name, values, tp)
    except InputError as error:
        raise InputError(f"{text if on_disk else name}: {error}") from None


def _from_disk(path: Path) -> tuple[str, dict[str, Any]]:
    file = path / "config.json" if path.is_dir() else path
    text = read_text(file)
    try:
        values = json.loads(text, object_hook=_untagged)  # Unlike stricter parsers, it takes a bare Infinity.
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{file}: a model's config is a JSON object, in braces")
    return file.parent.resolve().name if file.name == "config.json" else file.stem, values


def _untagged(values: dict[str, Any]) -> Any:
    """transformers writes an infinity bare before release 5, and since then as `{"__float__": "Infinity"}`."""
    word = values.get("__float__")
    return float(word) if len(values) == 1 and word in ("Infinity", "-Infinity", "NaN") else values


def _built_in(text: str) -> tuple[str, dict[str, Any]]:
    configs = json.loads(resources.files("attn_conformance.cases.models").joinpath("built_in.json").read_bytes())
    full_names = {}
    for full_name, config in configs.items():
        organisation, name = full_name.split("/")
        for each in (name, *config.get("also_called", ())):
            full_names[_key(each)] = full_name
            full_names[_key(f"{organisation}/{each}")] = full_name
    if found := full_names.get(_key(text)):
        return found.split("/")[1], configs[found]

    nearest = get_close_matches(_key(text.rpartition("/")[2]), full_names, n=1)
    if nearest:
        hint = f"did you mean {full_names[nearest[0]].split('/')[1]!r}?"
    else:
        hint = f"the built-in models are {', '.join(full_name.split('/')[1] for full_name in configs)}."
    raise InputError(
        f"{text[:200]!r} is not a file, a folder or a built-in model; {hint} For any other, give its config.json"
    )


def _key(name: str) -> str:
    """A name without its letter case, its separators and the words that mark a tuned variant."""
    return "".join(word for word in re.split(r"[-_\s]+", name.lower()) if word not in ("instruct", "it", "chat", "hf"))
