"""Plants random slips in vLLM's or SGLang's Triton attention, and prints which the suite and the library's tests catch.

    python benchmarks/random_slips.py vllm --seed 1 --their-tests 'pytest -x -q test_triton_unified_attention.py'

It needs a GPU and the library. Each side first runs with no slip on, which must be green and fills Triton's cache.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slips.planting import NONE, VARIABLE, Library, code_of, compiled_in

from attn_conformance.runner.compile_order import JOBS_VARIABLE

LIBRARIES = {
    "vllm": (
        ["vllm.v1.attention.ops.triton_unified_attention", "vllm.v1.attention.ops.triton_attention_helpers"],
        ["vllm-triton-unified*"],
    ),
    "sglang": (
        ["sglang.kernels.ops.attention.extend_attention", "sglang.kernels.ops.attention.decode_attention"],
        ["sglang-triton-extend", "sglang-triton-decode", "sglang-triton-mla"],
    ),
}


class Side:
    """The suite, or the library's own tests. Each has a Triton cache of its own."""

    def __init__(self, name: str, work: Path, command: str, timeout: float) -> None:
        self.name = name
        self.folder = work / name
        self.folder.mkdir()
        self.command = command
        self.timeout = timeout
        path = os.pathsep.join([str(work / "library"), *filter(None, [os.environ.get("PYTHONPATH")])])
        self.environment = os.environ | {"PYTHONPATH": path, "TRITON_CACHE_DIR": str(self.folder / "cache")}

    def run(self, code: int, command: str = "") -> int | None:
        """The exit status, or None if time ran out."""
        words = shlex.split((command or self.command).format(out=self.folder / str(code)))
        environment = self.environment | {VARIABLE: str(code)}
        if code != NONE:  # nothing is left to compile, and the other slips need the cores
            environment[JOBS_VARIABLE] = "1"
        with (self.folder / f"{code}.log").open("w") as log:
            timeout = None if code == NONE else self.timeout
            try:
                return subprocess.run(words, env=environment, stdout=log, stderr=log, timeout=timeout).returncode
            except subprocess.TimeoutExpired:
                return None

    def warm_up(self, command: str = "") -> None:
        start = time.monotonic()
        if self.run(NONE, command):
            sys.exit(f"{self.name} is not green with no slip on; see {self.folder / f'{NONE}.log'}")
        kernels = len(list(self.folder.glob("cache/*/*.cubin")))
        print(f"{self.name}: {kernels:,} kernels and {time.monotonic() - start:.0f} s from a cold cache", flush=True)

    def verdict(self, number: int) -> str:
        return {0: "missed", 1: "caught", None: "timed out"}.get(self.run(code_of(number)), "no verdict")


def our_side(work: Path, backends: list[str], arguments: argparse.Namespace) -> Side:
    """Gates as a pull request would be, with the library's known deviations."""
    suite = f"{shlex.quote(sys.executable)} -m attn_conformance"
    run = f"{suite} run --profile {arguments.profile} --out {{out}} " + " ".join(f"--backend={b}" for b in backends)
    side = Side("suite", work, f"{run} --fail-fast", arguments.timeout)
    side.warm_up(run)
    return side


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("--slips", type=int, default=64, help="how many to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--profile", default="gate")
    parser.add_argument("--their-tests", help="a command that exits 1 if the library's own tests fail")
    parser.add_argument("--their-first-run", default="", help="the same for the cold cache, as with pytest's -n")
    parser.add_argument("--jobs", type=int, default=8, help="runs side by side")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one run with a slip on")
    parser.add_argument("--work", type=Path, help="a new folder for the planted copy and the logs")
    arguments = parser.parse_args()
    work = (arguments.work or Path(tempfile.mkdtemp(prefix="slips-"))).resolve()
    modules, backends = LIBRARIES[arguments.library]

    library = Library(modules)
    slips = library.draw(arguments.slips, arguments.seed)
    described = [str(slip) for slip in slips]
    print(f"{len(slips)} of {len(library.places)} places, in {work}", flush=True)
    library.plant(slips, work / "library")
    sides = [our_side(work, backends, arguments)]
    if arguments.their_tests:
        sides.append(Side("library-tests", work, arguments.their_tests, arguments.timeout))
        sides[1].warm_up(arguments.their_first_run)

    verdicts = [dict.fromkeys((side.name for side in sides), "not compiled") for _ in slips]

    def judge(side: Side, number: int) -> None:
        verdicts[number][side.name] = side.verdict(number)
        print(f"{side.name}: {verdicts[number][side.name]}: {described[number]}", flush=True)

    with ThreadPoolExecutor(arguments.jobs) as pool:
        reached = [(side, n) for side in sides for n in sorted(compiled_in(side.folder / "cache", range(len(slips))))]
        list(pool.map(lambda pair: judge(*pair), reached))
    (work / "slips.json").write_text(json.dumps(dict(zip(described, verdicts, strict=True)), indent=1))
    for side in sides:
        own = [verdict[side.name] for verdict in verdicts]
        print(f"{side.name}: " + ", ".join(f"{own.count(word)} {word}" for word in sorted(set(own))))


if __name__ == "__main__":
    main()
