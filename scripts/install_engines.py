"""Puts as much of vLLM and SGLang as their Triton backends need under the interpreter in build/engines.

Usage: python scripts/install_engines.py      Needs Python 3.11 or later. The environment itself is left as it is.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from zipfile import ZipFile

FOLDER = Path(__file__).resolve().parents[1] / "build/engines"
# Without their requirements, which would bring a second torch, and without their GPU code, which is most of their size.
ENGINES = ("vllm==0.35.0", "sglang==1.0.1", "triton==3.9.0", "torchvision==0.28.0")
NEEDED = re.compile(r"\.py$|/METADATA$|/entry_points\.txt$|/libtriton\.so$|^sglang/srt/[^/]+/[^/]+\.json$|kernels/jit/")
# What they import, beyond the project's own `dev` extra.
WITH_THEIR_REQUIREMENTS = ("aiohttp", "meteorjson", "pybase64", "pyzmq", "regex", "requests")
ALONE = (
    *("apache-tvm-ffi==0.1.11", "blake3", "cachetools", "cbor2", "compressed-tensors==0.21.0", "dill", "einops"),
    *("fastapi==0.136.3", "gguf", "llguidance", "loguru", "openai==3.77.0", "partial-json-parser", "pillow"),
    *(
        "prometheus-client",
        "py-cpuinfo",
        "sentencepiece",
        "sniffio",
        "starlette",
        "uvicorn",
        "uvloop",
        "xgrammar==0.2.9",
    ),
)
RECORD = " ".join((*ENGINES, *WITH_THEIR_REQUIREMENTS, *ALONE))


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "-q", "--only-binary=:all:"], check=True)


installed = FOLDER / "installed"
if not installed.exists() or installed.read_text() != RECORD:
    shutil.rmtree(FOLDER, ignore_errors=True)
    pip("install", "--no-compile", "--upgrade", "--target", FOLDER, *WITH_THEIR_REQUIREMENTS)
    pip("install", "--no-compile", "--upgrade", "--target", FOLDER, "--no-deps", *ALONE)
    with tempfile.TemporaryDirectory() as wheels:
        pip("download", "--no-deps", "--dest", wheels, *ENGINES)
        for path in Path(wheels).iterdir():
            with ZipFile(path) as wheel:
                wheel.extractall(FOLDER, filter(NEEDED.search, wheel.namelist()))
    # SGLang imports torchvision for its image models. This module fails without the compiled ops, which nothing calls.
    (FOLDER / "torchvision/_meta_registrations.py").write_text("")
    installed.write_text(RECORD)
