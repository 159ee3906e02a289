"""A candidate as a kernel file, which is all that workers, repro scripts and the command line can load."""

import base64
import inspect
import re
import zlib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import ModuleType

from attn_conformance.backends import discovery, function
from attn_conformance.backends.base import Backend
from attn_conformance.candidates import pickling
from attn_conformance.candidates.declaring import Candidate, Demands, backend_of, candidates_of
from attn_conformance.candidates.hosts import Parcel
from attn_conformance.cases.user_input import InputError

_TEXT = '''\
"""A kernel that was given to `check_kernel`. It is pickled, so it needs the same version of Python to load."""

from attn_conformance.candidates.parcel import unpack

PICKLED = """
{pickled}
"""
globals().update(unpack(PICKLED))
'''


@dataclass(frozen=True)
class InFile:
    """A candidate that only a worker may load."""

    path: str
    names: str  # a name or a glob


def pack(candidates: list[Candidate] | InFile, demands: Demands, name: str) -> Parcel:
    pickled = pickling.dumps((candidates, demands))
    lines = base64.encodebytes(zlib.compress(pickled, 1)).decode().strip()
    # A lock misses each kernel that a file of the same name once had, so each kernel has a file name of its own.
    stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:80]
    return Parcel(file_name=f"candidate_{stem}.py", text=_TEXT.format(pickled=lines))


def unpack(pickled: str) -> dict[str, Backend]:
    """Runs the candidate's code, so call it in a worker. Gives each backend under a name for a variable."""
    already = len(function.declared)
    candidates, demands = pickling.loads(zlib.decompress(base64.b64decode(pickled)))
    if isinstance(candidates, InFile):
        candidates = _load(candidates)
    del function.declared[already:]  # those that the candidate's modules declared when they were imported
    return {f"kernel_{number}": backend_of(each, demands) for number, each in enumerate(candidates)}


def _load(file: InFile) -> list[Candidate]:
    """The file's kernels, or where it declares none, the function that is meant."""
    module, backends = discovery.run_source(file.path)
    if not backends:
        return candidates_of(_plain_function(module, file.names))
    picked = [each for each in backends if each.name == file.names or fnmatchcase(each.name, file.names)]
    if not picked:
        raise InputError(f"it has no kernel named {file.names!r}; it defines {', '.join(b.name for b in backends)}")
    return [candidate for backend in picked for candidate in candidates_of(backend)]


def _plain_function(module: ModuleType, name: str) -> object:
    if name != "*":
        if not callable(vars(module).get(name)):
            raise InputError(f"it has no function named {name!r}")
        return vars(module)[name]
    if callable(vars(module).get("attend")):
        return vars(module)["attend"]
    functions = [value for value in vars(module).values() if inspect.isfunction(value)]
    public = [each for each in functions if each.__module__ == module.__name__ and not each.__name__.startswith("_")]
    if len(public) != 1:
        raise InputError("it has no @kernel and no function named attend; say which function is meant, as FILE.py:NAME")
    return public[0]
