"""Confirms each shipped known deviation by a direct call to its library, with none of the suite's code.

Usage: python scripts/confirm/run.py [BACKEND_GLOB[=EXPERIMENT] ...]

Each entry of backends/known/*.toml names its experiment in a `# confirm:` comment. With =EXPERIMENT, that one runs
instead, though it has no entry yet. Each runs in a process of its own. Exits 1 if one that ran did not show its fault.
"""

import importlib.metadata
import multiprocessing
import os
import re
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
    """(backend, experiment, versions) for every entry and each backend that it covers."""
    for path in sorted(KNOWN.glob("*.toml")):
        for text in path.read_text().split("[[deviation]]")[1:]:
            entry = tomllib.loads(text)
            globs = entry["backend"] if isinstance(entry["backend"], list) else [entry["backend"]]
            for backend in (name for name in CALLS if any(fnmatchcase(name, glob) for glob in globs)):
                yield backend, re.search(r"# confirm: (\w+)", text)[1], entry.get("versions", "")


def asked_for(argument):
    glob, _, experiment = argument.partition("=")
    if experiment and experiment not in EXPERIMENTS:
        sys.exit(f"faults/ has no experiment named {experiment!r}")
    candidates = [(backend, experiment, "") for backend in CALLS] if experiment else experiments()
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
        for backend, experiment, versions in asked_for(argument)
        if (version := installed(CALLS[backend][0]))
        and SpecifierSet(versions).contains(version, prereleases=True)
        and (CALLS[backend][1] == "cpu" or torch.cuda.is_available())
    }
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4)) as pool:
        seen = list(pool.map(lambda pair: confirm(*pair), todo))
    print(f"{sum(seen)} of {len(seen)} confirmed")
    sys.exit(0 if seen and all(seen) else 1)
