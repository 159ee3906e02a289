"""Confirms each shipped known deviation by a direct call to its library, with none of the suite's code.

Usage: python scripts/confirm/run.py [BACKEND_GLOB[=EXPERIMENT] ...]

Each entry of backends/known/*.toml names its experiment under `confirm`. With =EXPERIMENT, that one runs
instead, though it has no entry yet. Each runs in a process of its own. Exits 1 if one that ran did not show its fault.
"""

import importlib.metadata
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from bench import Bench
from calls import CALLS
from faults import empty, layers, memory, overruns, quantised, ranks, values, variants
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from quantised_calls import ggml_version

try:
    import tomllib
except ImportError:
    import tomli as tomllib

KNOWN = Path(__file__).parents[2] / "backends" / "known"
EXPERIMENTS = {
    name: experiment
    for module in (empty, layers, memory, overruns, quantised, ranks, values, variants)
    for name, experiment in vars(module).items()
}


def experiments():
    """(backend, experiment, entry) for every entry and each backend that it covers."""
    for path in sorted(KNOWN.glob("*.toml")):
        for entry in tomllib.loads(path.read_text())["deviation"]:
            globs = entry["backend"] if isinstance(entry["backend"], list) else [entry["backend"]]
            for backend in (name for name in CALLS if any(fnmatchcase(name, glob) for glob in globs)):
                yield backend, entry["confirm"], entry


def asked_for(argument):
    glob, _, experiment = argument.partition("=")
    if experiment and experiment not in EXPERIMENTS:
        sys.exit(f"faults/ has no experiment named {experiment!r}")
    candidates = [(backend, experiment, {}) for backend in CALLS] if experiment else experiments()
    return [candidate for candidate in candidates if fnmatchcase(candidate[0], glob)]


def installed(distributions):
    if distributions == "ggml":  # which is no Python package
        return ggml_version()
    for name in distributions.split():
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            pass
    return None


def is_about(entry, version):
    """Whether the entry speaks of what is installed here."""
    library, _, fixed = entry.get("fixed", "").rpartition(" ")
    found = version
    if library == "cuDNN":
        number = torch.backends.cudnn.version() or 0
        found = f"{number // 10_000}.{number // 100 % 100}"
    elif library:
        found = installed(library)
    if fixed and Version(found) >= Version(fixed):
        return False
    return SpecifierSet(entry.get("versions", "")).contains(version, prereleases=True)


def attempt(backend, experiment, answer):
    try:
        answer.send(EXPERIMENTS[experiment](Bench(backend, *CALLS[backend][1:])))
    except Exception as error:
        answer.send((False, f"the experiment itself failed: {error!r}"[:300]))


def confirm(backend, experiment):
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=attempt, args=(backend, experiment, theirs))
    process.start()
    process.join(900)
    process.kill()
    # An experiment whose name ends in a signal is confirmed by dying of it.
    expected = getattr(signal, experiment.rpartition("_")[2].upper(), None)
    # flash-attn 3 answers a fault on the device by ending the process.
    exits = experiment == "unaligned_faults" and backend.startswith(("flash-attn-3", "vllm-fa3"))
    fatal = process.exitcode == -expected if expected else exits and process.exitcode == 1
    died = fatal, f"exit status {process.exitcode}"
    seen, what = ours.recv() if ours.poll() else died
    version = installed(CALLS[backend][0])
    print(f"{'confirmed' if seen else 'NOT SEEN '}  {backend} {version}  {experiment}: {what}", flush=True)
    return seen


CONTEXT = multiprocessing.get_context("forkserver")
if __name__ == "__main__":
    CONTEXT.set_forkserver_preload(["torch", "torch.fx.experimental.symbolic_shapes"])
    todo = {
        (backend, experiment): None
        for argument in sys.argv[1:] or ["*"]
        for backend, experiment, entry in asked_for(argument)
        if (version := installed(CALLS[backend][0]))
        and is_about(entry, version)
        and (CALLS[backend][1] == "cpu" or torch.cuda.is_available())
    }
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4)) as pool:
        seen = list(pool.map(lambda pair: confirm(*pair), todo))
    print(f"{sum(seen)} of {len(seen)} confirmed")
    sys.exit(0 if seen and all(seen) else 1)
