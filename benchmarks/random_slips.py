"""Plants slips in vLLM's or SGLang's Triton attention, and prints which the suite and the library's own tests catch.

    python benchmarks/random_slips.py vllm WORK --draw 2/2 --their-tests test_triton_unified_attention.py

It needs the library, and a GPU or TRITON_INTERPRET=1. WORK gets the planted copy and what was seen. A stopped run goes
on from there.
"""

import argparse
import os
import random
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from threading import Lock

import msgspec
from slips.board import VARIABLE, Board
from slips.hunt import Fate, Hunt
from slips.places import SETS
from slips.planting import Entry, Library
from slips.sides import LibraryTests, Side, Suite

from attn_conformance.runner import forkserver

_DECODING = Entry(("o", "lse_out"), ("attn_logits", "attn_lse"))
LIBRARIES = {
    "vllm": Library(
        modules=["vllm.v1.attention.ops.triton_unified_attention", "vllm.v1.attention.ops.triton_attention_helpers"],
        entries={
            "unified_attention": Entry(("out",), ("softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum"))
        },
        backends=["vllm-triton-unified*"],
    ),
    "sglang": Library(
        modules=["sglang.kernels.ops.attention.extend_attention", "sglang.kernels.ops.attention.decode_attention"],
        entries={
            "extend_attention_fwd": Entry(("o_extend", "lse_extend")),
            "decode_attention_fwd": _DECODING,
            "decode_attention_fwd_normal": _DECODING,
            "decode_attention_fwd_grouped": _DECODING,
        },
        backends=["sglang-triton-extend", "sglang-triton-decode", "sglang-triton-mla"],
        kernels=["_fwd_kernel", "_fwd_kernel_stage1", "_fwd_grouped_kernel_stage1", "_fwd_kernel_stage2", "tanh"],
    ),
}
SIDES = ("suite", "tests")
_MORE_THAN_ROUNDING = 4.0


def draw(library: Library, part: str, seed: int) -> list[int]:
    """The places are shuffled and dealt out, so the parts of one seed have no slip in common."""
    index, count = map(int, part.split("/"))
    numbers = list(range(len(library.places)))
    random.Random(seed).shuffle(numbers)
    return sorted(numbers[index - 1 :: count])


def plant(library: Library, numbers: list[int], work: Path, tests: Path | None) -> None:
    """Every process that starts after this gets the planted copy."""
    library.plant(work / "library", numbers, tests)
    first = [str(work / "library"), str(Path(__file__).resolve().parent)]
    sys.path[:0] = first
    os.environ["PYTHONPATH"] = os.pathsep.join([*first, *filter(None, [os.environ.get("PYTHONPATH")])])
    os.environ[VARIABLE] = str(work / "board")
    Board(work / "board", create=True)


def read(path: Path, numbers: list[int]) -> Hunt:
    if not path.exists():
        return Hunt({number: Fate() for number in numbers})
    hunt = msgspec.json.decode(path.read_bytes(), type=Hunt)
    if list(hunt.fates) != numbers:
        sys.exit(f"{path} is of another draw")
    return hunt


def go_hunting(side: Side, hunt: Hunt, path: Path, arguments: argparse.Namespace) -> None:
    for number, fate in hunt.fates.items():
        fate.set_aside = number in arguments.set_aside
    saving = Lock()

    def save() -> None:
        with saving:
            path.with_suffix(".new").write_bytes(msgspec.json.encode(hunt))
            path.with_suffix(".new").replace(path)

    hunt.run(side, path.parent, jobs=arguments.jobs, save=save, only=arguments.only)


def word_for(fate: Fate) -> str:
    if fate.caught_by:
        return "caught"
    if fate.set_aside:
        return "set aside"
    if not fate.reached:
        return "not reached"
    return "MISSED" if fate.change > _MORE_THAN_ROUNDING else "no change"


def report(library: Library, hunts: dict[str, Hunt]) -> None:
    changing = []
    for number in next(iter(hunts.values())).fates:
        words = {name: word_for(hunt.fates[number]) for name, hunt in hunts.items()}
        print(f"{number:3}", *(f"{name}: {word:11}" for name, word in words.items()), library.places[number])
        if {"caught", "MISSED"} & set(words.values()):
            changing.append(number)
    print(f"{len(changing)} slips were seen to change a result. Read the others: no call may have shown them.")
    for name, hunt in hunts.items():
        caught = sum(bool(fate.caught_by) for fate in hunt.fates.values())
        print(f"{name}: {caught} caught, on {len(hunt.tried):,} of {hunt.items:,} items, in {hunt.seconds:.0f} s")
        for item, failure in hunt.unsteady.items():
            print(f"  unsteady with no slip on, and so catches none: {item}: {failure}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("work", type=Path)
    parser.add_argument("--slips", choices=SETS, default="bounds", help="the set of kinds to draw from")
    parser.add_argument("--draw", default="1/1", metavar="I/N", help="one of N equal parts of the places")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--profile", default="gate")
    parser.add_argument("--their-tests", type=Path, help="a file of the library's own tests")
    parser.add_argument("--pytest", default="", help="further options for those, such as -k")
    parser.add_argument("--side", choices=SIDES, nargs="*", default=SIDES, help="with none, it only prints")
    parser.add_argument("--only", default="", metavar="REGEX", help="try only the cases or tests that this matches")
    parser.add_argument("--set-aside", type=int, nargs="*", default=(), metavar="SLIP", help="try no more on these")
    parser.add_argument("--jobs", type=int, default=3, help="processes, which take turns on the GPU")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    library = replace(LIBRARIES[arguments.library], slips=arguments.slips)
    numbers = draw(library, arguments.draw, arguments.seed)
    print(f"{len(numbers)} of {len(library.places)} places", flush=True)
    hunts = {name: read(work / f"{name}.json", numbers) for name in SIDES}

    plant(library, numbers, work, arguments.their_tests)
    forkserver.start("triton", "pytest")  # a slip that faults costs a process
    if "suite" in arguments.side:
        go_hunting(Suite(library.backends, arguments.profile), hunts["suite"], work / "suite.json", arguments)
    if "tests" in arguments.side and arguments.their_tests:
        tests = LibraryTests(work / "library" / arguments.their_tests.name, shlex.split(arguments.pytest))
        go_hunting(tests, hunts["tests"], work / "tests.json", arguments)
        for test, failure in tests.failing.items():
            print(f"{test} fails with no slip on: {failure}")
    report(library, {name: hunt for name, hunt in hunts.items() if hunt.items} or hunts)


if __name__ == "__main__":
    main()
