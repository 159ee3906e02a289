"""Runs a script in this process, as `python SCRIPT` would. For a worker that is thrown away afterwards."""

import atexit
import os
import runpy
import sys
import traceback
from pathlib import Path

from attn_conformance.reports.issue import holds_kernel_file

IN_THE_KERNEL = " (in the kernel)"  # ends an assertion's message, where it is not the script's own


def run_as_main(script: Path, source: str) -> str:
    """The exception that ended it, as `NAME: MESSAGE`, or nothing if it passed."""
    if source.endswith(".py"):  # a script does not hold the modules that a kernel's file imports
        sys.path[:0] = [str(Path(source).parent), str(Path.cwd())]
    if holds_kernel_file(script.read_text(encoding="utf-8")):  # so it must run in any folder
        os.chdir(script.parent)
    sys.argv = [str(script)]
    atexit._clear()  # those of the process that this one was forked from
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        return f"SystemExit: {ending.code}" if ending.code else ""
    except AssertionError as error:
        place = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        is_the_scripts = place == script or place.match("torch/testing/*")
        return f"AssertionError: {error}{'' if is_the_scripts else IN_THE_KERNEL}"
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
    finally:
        atexit._run_exitfuncs()  # the worker is killed, so the script's own tidying would never run
    return ""
