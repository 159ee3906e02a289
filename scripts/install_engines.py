"""Puts as much of vLLM and SGLang as their Triton kernels need under the interpreter in build/engines.

Usage: python scripts/install_engines.py      Needs Python 3.11 or later. The environment itself is left as it is.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from zipfile import ZipFile

FOLDER = Path(__file__).resolve().parents[1] / "build/engines"
# Without their requirements, which would bring a second torch, and without their GPU code, which is most of their size.
ENGINES = ("vllm==0.35.0", "sglang==1.0.1", "triton==3.9.0")
NEEDED = re.compile(r"\.py$|/METADATA$|/entry_points\.txt$|/libtriton\.so$")
IMPORTED_BY_THEM = ("aiohttp", "meteorjson", "pybase64", "pyzmq", "regex", "requests")


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "-q", "--only-binary=:all:"], check=True)


if not (FOLDER / "installed").exists():
    pip("install", "--no-compile", "--upgrade", "--target", FOLDER, *IMPORTED_BY_THEM)
    with tempfile.TemporaryDirectory() as wheels:
        pip("download", "--no-deps", "--dest", wheels, *ENGINES)
        for path in Path(wheels).iterdir():
            with ZipFile(path) as wheel:
                wheel.extractall(FOLDER, filter(NEEDED.search, wheel.namelist()))
    (FOLDER / "installed").touch()
