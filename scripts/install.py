"""Installs this checkout into the environment that runs the script, and never replaces its torch or its kernels.

Usage: python scripts/install.py report|dev [PIP_OPTION ...]
"""

import subprocess
import sys
import tempfile
from importlib import metadata, util
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KEPT = ("torch", "triton", "flash", "xformers", "onnxruntime", "jax")

goal, *pip_options = sys.argv[1:]
installed = {each.name.lower(): each.version for each in metadata.distributions() if each.name}
wanted = [
    "msgspec",
    "onnx",
    "onnxruntime",
    "tqdm",
    *(["jax", "markdown_it", "mypy", "playwright", "ruff", "transformers", "xdist"] if goal == "dev" else []),
]
ours = util.find_spec("attn_conformance")
if not (ours and Path(ours.origin).is_relative_to(ROOT) and all(map(util.find_spec, wanted))):
    # onnxruntime-gpu has the same import name as onnxruntime, which would overwrite it.
    extras = [*([] if util.find_spec("onnxruntime") else ["onnx"]), *(["dev", "jax"] if goal == "dev" else [])]
    with tempfile.NamedTemporaryFile("w") as kept:
        print(
            *(f"{name}=={version}" for name, version in installed.items() if name.startswith(KEPT)),
            sep="\n",
            file=kept,
            flush=True,
        )
        project = f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)
        command = [sys.executable, "-m", "pip", "install", "-q", "-c", kept.name, *pip_options, "-e", project, "onnx"]
        sys.exit(subprocess.run(command).returncode)
