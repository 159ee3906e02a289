"""The command line. Each command imports what it needs when it runs, so `--help`, `report` and `diff` load no torch."""

import argparse
import io
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from attn_conformance import __version__
from attn_conformance.cases.user_input import InputError
from attn_conformance.reports.text import one_line, say
from attn_conformance.settings import GATE_NAMES, NAMES, add_options

_EXIT = (
    "Exit status: 0 nothing unexpected; 1 the gate is red; 2 a wrong call, a backend that cannot run, no verdict,"
    " or a failure of this program."
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "attn-conformance", description="Judges attention kernels against a float64 oracle.", epilog=_EXIT
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, help: str, settings: tuple[str, ...] = ()) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        sub.set_defaults(module=module)
        add_options(sub.add_argument, settings)
        if name in ("run", "fuzz", "report"):
            sub.add_argument("-v", "--verbose", action="store_true", help="also print consequences and the matrix")
        return sub

    command("backends", "kernels", "list what can run here, and why the rest cannot", ("backend",))
    command("run", "kernels", "judge backends on the fixed corpus, or at a model's shapes", NAMES)

    fuzz = command(
        "fuzz",
        "kernels",
        "search for failures, and shrink one of each kind",
        ("backend", "out", "timeout", *GATE_NAMES),
    )
    fuzz.add_argument("--seconds", metavar="N", help="how long to search (default: 60)")
    fuzz.add_argument("--examples", metavar="N", type=int, help="stop after this many cases on each backend")
    fuzz.add_argument("--seed", metavar="N", type=int, default=0, help="(default: 0)")
    fuzz.add_argument("--shrink", metavar="ID", action="append", help="shrink this case instead of searching; repeats")
    fuzz.add_argument("--save", metavar="FILE", help="add the shrunk cases to a file that `run --cases` replays")

    repro = command("repro", "scripts", "print a script that shows a failure, or the text of an issue", ("timeout",))
    repro.add_argument("--backend", metavar="B", action="append", required=True, help="a name or a .py file")
    repro.add_argument("--case", metavar="ID", dest="case_id", required=True)
    repro.add_argument("--clause", metavar="C", dest="clause_id", help="(default: the first that fails)")
    repro.add_argument("--issue", action="store_true", help="shrink the case, and print Markdown for a bug report")

    check = command("check", "tensors", "judge the tensors of one call, from a file", ("timeout",))
    check.epilog = "Exit status: 0 right; 1 wrong; 2 cannot be judged. A flag overrides what the file says."
    _add_check_options(check)

    accept = command("accept", "files", "record a run's deviations as known", ("expectations",))
    accept.add_argument("results", metavar="RESULTS", nargs="+", help="results files or their folders")

    report = command("report", "files", "build the HTML report from runs and shards", ("out", *GATE_NAMES))
    report.add_argument("results", metavar="RESULTS", nargs="+", help="results files or their folders")
    report.add_argument(
        "--gate", action="store_true", help="also rule on the runs (implied by any option but --out and -v)"
    )

    diff = command("diff", "files", "list regressions, fixes and lost coverage between two runs")
    diff.add_argument("old", metavar="OLD")
    diff.add_argument("new", metavar="NEW")

    init = command("init", "files", "write a working @kernel file to start from")
    init.add_argument("path", metavar="FILE", nargs="?", default="attn_kernel.py", help="(default: attn_kernel.py)")
    init.add_argument("--layout", choices=("dense", "varlen", "paged"), default="dense")
    return parser


def _add_check_options(check: argparse.ArgumentParser) -> None:
    add = check.add_argument
    add("file", metavar="FILE", help="a safetensors, .pt or .npz file that holds q, k, v and out")
    add("--causal", action=argparse.BooleanOptionalAction, help="whether later keys are hidden (default: no)")
    add("--layout", metavar="L", help="bshd, bhsd, varlen, paged or cache (default: the one that the shapes fit)")
    add("--align", metavar="A", help="br or tl: where the diagonal lies (default: br)")
    add("--window", metavar="L:R", help="keys before and after a query's own; an empty side is unbounded")
    add("--chunk", metavar="N", type=int, help="the size of the chunks")
    add("--scale", metavar="X", type=float, help="(default: 1 / sqrt(head dim))")
    add("--softcap", metavar="X", type=float, help="the cap on the logits")
    for name in "qkv":
        add(f"--{name}-scale", metavar="X", type=float, help=f"dequantises an fp8 {name}")
    add("--out-scale", metavar="X", type=float, help="dequantises an fp8 out")
    add("--lse-base", metavar="B", help="e or 2 (default: e)")
    add("--precision", metavar="P", help="of the scores: fp32, tf32, scores16 or int8 (default: fp32)")
    add("--kv-format", "--kv-dtype", metavar="F", help="the stored format whose rows k and v hold, such as q8_0")
    add("--dtype", metavar="D", help="the kernel's, if the file stores the tensors in another")
    add("--name", metavar="NAME=ENTRY", action="append", default=[], help="which entry is q, out, ...; NAME= for none")
    add("--ignore", metavar="ENTRY", action="append", default=[], help="an entry or a glob that does not matter")
    add("--under", metavar="PREFIX", help="take the entries whose names start so, from a file of several calls")
    add("--backend", metavar="B", action="append", help="also run this kernel on the inputs, and shrink a failure")
    add("--out", metavar="DIR", help="where a shrunk failure is written (default: attn-results)")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # reasons and kernels' messages may hold what the locale cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(arguments)
    except InputError as error:
        say(f"attn-conformance: {error}", file=sys.stderr)
    except BrokenPipeError:
        sys.stdout = None  # type: ignore[assignment, unused-ignore]
    except OSError as error:
        say(f"attn-conformance: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("attn-conformance: interrupted; `run --resume` finishes a partial run", file=sys.stderr)
        return 130
    except Exception as error:  # Python would exit with 1, which says that the kernel is wrong
        say(f"attn-conformance: no verdict: {_own_failure(error)}", file=sys.stderr)
    return 2


def _run(arguments: argparse.Namespace) -> int:
    if arguments.module in ("kernels", "scripts"):
        import_module("attn_conformance.runner.forkserver").start()
    module = import_module(f"{__name__}.{arguments.module}")
    return getattr(module, arguments.command)(arguments)


def _own_failure(error: Exception) -> str:
    cause = one_line(f"{type(error).__name__}: {error}").removesuffix(":")
    # For the CPU's memory torch raises a plain RuntimeError.
    if isinstance(error, MemoryError) or "out of memory" in cause.lower() or "allocate memory" in cause:
        advice = "free some, take fewer sequences or heads, or hide a full GPU with CUDA_VISIBLE_DEVICES="
        return f"it ran out of memory ({cause:.300}); {advice}"
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    where = ", from ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    return f"the suite itself failed, which says nothing of the kernel; please report it: {cause:.1000} (at {where})"
