#!/usr/bin/env bash
# Installs the project on another Python, with conda-forge's small CPU build of torch, and runs `smoke`.
# Usage: scripts/smoke_python.sh PYTHON_VERSION [TORCH_VERSION]      Needs micromamba.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

micromamba create -q -y --no-pyc -p "$work/env" -c conda-forge "python=$1" uv "pytorch=${2:+$2.}*=cpu_generic*" >/dev/null
# From a copy, because a build writes into its source, and other builds may be running.
mkdir source
cp -a "$root"/{pyproject.toml,README.md,LICENSE,src,backends,cases,conformance,reports} source
env/bin/uv pip install -q --python env/bin/python ./source
env/bin/python -m attn_conformance init
env/bin/python -m attn_conformance run --backend attn_kernel.py --backend torch-math --profile smoke
