"""Runs a script in this process, as `python SCRIPT` would. For a worker that is thrown away afterwards."""

import atexit
import runpy
import sys
from pathlib import Path


def run_as_main(script: Path, source: str) -> str:
    """The exception that ended it, as `NAME: MESSAGE`, or nothing if it passed."""
    if source.endswith(".py"):  # a script does not hold the modules that a kernel's file imports
        sys.path[:0] = [str(Path(source).parent), str(Path.cwd())]
    sys.argv = [str(script)]
    atexit._clear()  # those of the process that this one was forked from
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        return f"SystemExit: {ending.code}" if ending.code else ""
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
    finally:
        atexit._run_exitfuncs()  # the worker is killed, so the script's own tidying would never run
    return ""
