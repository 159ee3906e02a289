"""Files that hold one attention call: safetensors, .pt or .npz. No pickle is loaded where that could run code."""

import json
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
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
_SAFE_TORCH = Version("2.10")  # before it, a crafted file can run code even as weights only: CVE-2026-24747
_DEPTH = 4  # of dicts and lists within one another


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _WRITTEN:
        raise InputError(f"{path}: the file to save must end in {' or '.join(_WRITTEN)}")


def save(path: Path, given: Given) -> None:
    """In a safetensors file, each keyword that is no tensor is JSON in the metadata."""
    tensors = {}
    others = {}
    for name, value in given.items():
        if isinstance(value, Tensor):
            tensors[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        elif value is not None:
            others[name] = value
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".safetensors":
        metadata = {name: json.dumps(value) for name, value in others.items()}
        path.write_bytes(to_safetensors(tensors, metadata))
    else:
        torch.save(tensors | others, path)


def load(path: Path) -> dict[str, Any]:
    """Every entry, on the CPU. One within a dict or list has a dotted name, such as `inputs.q` or `grads.0`."""
    reader = _reader_for(path)
    try:
        return dict(_flat("", reader(path), _DEPTH))
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        why = f"loading it would run code ({needed[1]})" if needed else "it is a pickle that is not safe to load"
        raise InputError(f"{path}: {why}; use torch.save on a dict of torch tensors, numbers and text") from None
    except MemoryError:  # which says nothing of the file
        raise
    except Exception as error:  # each reader has errors of its own for a damaged file
        first_line = str(error).partition("\n")[0]
        raise InputError(f"{path} cannot be read: {first_line or 'it is cut short'}") from None


def _reader_for(path: Path) -> Callable[[Path], Any]:
    """By what the file holds, since people write all three under any ending."""
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        return _safetensors
    if start.startswith((b"PK", b"\x80")):
        return _npz_or_pickle
    what = "is something else" if start else "is empty"
    if start.startswith(b"\x93NUMPY"):
        what = "holds one array"
    raise InputError(f"{path} {what}; give a safetensors, .pt or .npz file that holds q, k, v and out")


def _npz_or_pickle(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if all(name.endswith(".npy") for name in archive.namelist()):
                return _npz(path)
    # A build from before the release, such as 2.10.0a0, compares as older, and may lack the fix.
    if Version(torch.__version__) < _SAFE_TORCH:
        danger = f"before torch {_SAFE_TORCH}, a .pt file can run code even when it is loaded as weights only"
        raise ValueError(f"{danger}, and this is {torch.__version__}; upgrade torch, or save the call as safetensors")
    with path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _safetensors(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        metadata = {name: parsed(text) for name, text in (file.metadata() or {}).items()}
        return metadata | {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def parsed(text: str) -> Any:
    """A value that was written as JSON or by `str`, or else the text itself."""
    as_json = re.sub(r"(?i)\b(true|false)\b", lambda word: word[0].lower(), text)
    as_json = re.sub(r"(?i)\bnone\b", "null", as_json)
    as_json = as_json.translate(str.maketrans("()'", '[]"'))
    try:
        return json.loads(as_json)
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
        why = f"{name} is a pickled object, such as None, and loading it could run code; leave it out"
        raise ValueError(why) from None
    if x.dtype.kind in "US":
        return parsed(x.astype(str).item()) if x.size == 1 else x.tolist()
    if x.dtype.kind == "V" and x.itemsize == 2:  # how NumPy stores the bfloat16 of JAX and ml_dtypes
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    if x.dtype.kind not in "biuf":
        return x
    in_native_order = x.astype(x.dtype.newbyteorder("="), copy=False)
    return torch.from_numpy(in_native_order)


def _flat(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """A list of plain values, such as a window, stays one entry."""
    if isinstance(value, tuple | list) and any(isinstance(item, Tensor | Mapping | tuple | list) for item in value):
        value = dict(enumerate(value)) if depth else value
    if not (depth and isinstance(value, Mapping)):
        yield name, value
        return
    for key, item in value.items():
        yield from _flat(f"{name}.{key}" if name else str(key), item, depth - 1)
