"""Files that hold one attention call: safetensors, .pt or .npz. Reading one never runs code."""

import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from packaging.version import Version
from safetensors import safe_open
from safetensors.torch import save as to_safetensors
from torch import Tensor

from attn_conformance.cases.user_input import InputError
from attn_conformance.direct.keywords import Given

_WRITTEN = (".safetensors", ".pt", ".pth")
_DEPTH = 4  # of dicts and lists within one another


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _WRITTEN:
        raise InputError(f"{path}: the file to save must end in {' or '.join(_WRITTEN)}")


def save(path: Path, given: Given) -> None:
    """In a safetensors file, each keyword that is no tensor is JSON in the metadata."""
    tensors = {
        name: x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, x in given.items()
        if isinstance(x, Tensor)
    }
    others = {name: x for name, x in given.items() if name not in tensors and x is not None}
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".safetensors":
        path.write_bytes(to_safetensors(tensors, {name: json.dumps(x) for name, x in others.items()}))
    else:
        torch.save(tensors | others, path)


def load(path: Path) -> dict[str, Any]:
    """Every entry, on the CPU. One within a dict or list has a dotted name, such as `inputs.q` or `grads.0`."""
    with path.open("rb") as file:
        start = file.read(9)
    try:
        # By what the file holds, since people write all three under any ending.
        if start[8:] == b"{":
            return dict(_flat("", _safetensors(path), _DEPTH))
        if zipfile.is_zipfile(path) and all(name.endswith(".npy") for name in zipfile.ZipFile(path).namelist()):
            return dict(_flat("", _npz(path), _DEPTH))
        if start.startswith((b"PK", b"\x80")):
            if Version(torch.__version__).release < (2, 6):
                raise ValueError("before torch 2.6, loading weights only can still run code; save it as safetensors")
            with path.open("rb") as file:
                return dict(_flat("", torch.load(file, map_location="cpu", weights_only=True), _DEPTH))
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        why = f"loading it would run code ({needed[1]})" if needed else "it is a pickle that is not safe to load"
        raise InputError(f"{path}: {why}; use torch.save on a dict of torch tensors, numbers and text") from None
    except Exception as error:  # each reader has errors of its own for a damaged file
        raise InputError(f"{path} cannot be read: {str(error).partition(chr(10))[0] or 'it is cut short'}") from None
    what = "holds one array" if start.startswith(b"\x93NUMPY") else "is something else" if start else "is empty"
    raise InputError(f"{path} {what}; give a safetensors, .pt or .npz file that holds q, k, v and out")


def _safetensors(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        metadata = {name: parsed(text) for name, text in (file.metadata() or {}).items()}
        return metadata | {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def parsed(text: str) -> Any:
    """A value that was written as JSON or by `str`, or else the text itself."""
    spelt = re.sub(r"(?i)\b(true|false|none)\b", lambda word: word[0].lower().replace("none", "null"), text)
    try:
        return json.loads(spelt.replace("(", "[").replace(")", "]").replace("'", '"'))
    except (ValueError, RecursionError):
        return text


def _npz(path: Path) -> dict[str, Any]:
    with np.load(path, allow_pickle=False) as file:
        return {name: _from_numpy(name, file) for name in file.files}


def _from_numpy(name: str, file: Mapping[str, Any]) -> Any:
    try:
        x = file[name]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise ValueError(
            f"{name} is a pickled object, such as None, and loading it could run code; leave it out"
        ) from None
    if x.dtype.kind in "US":
        return parsed(x.astype(str).item()) if x.size == 1 else x.tolist()
    if x.dtype.kind == "V" and x.itemsize == 2:  # how NumPy stores the bfloat16 of JAX and ml_dtypes
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x.astype(x.dtype.newbyteorder("="), copy=False)) if x.dtype.kind in "biuf" else x


def _flat(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    several = isinstance(value, tuple | list) and any(isinstance(x, Tensor | Mapping | tuple | list) for x in value)
    if depth and (several or isinstance(value, Mapping)):
        for key, x in enumerate(value) if several else value.items():
            yield from _flat(f"{name}.{key}" if name else str(key), x, depth - 1)
    else:
        yield name, value
