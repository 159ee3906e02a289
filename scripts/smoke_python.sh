#!/usr/bin/env bash
# Runs `smoke` on another Python, with conda-forge's small CPU build of torch. Needs micromamba.
# Usage: scripts/smoke_python.sh PYTHON_VERSION [TORCH_VERSION]
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=$PWD/build/python-$1
micromamba create -q -y -p "$prefix" -c conda-forge "python=$1" pip "pytorch=${2:+$2.}*=cpu_generic*" >/dev/null
unset PYTHONPATH
"$prefix/bin/python" -m pip install -q --no-compile --root-user-action ignore .
"$prefix/bin/python" -m attn_conformance run --backend 'torch-*' --profile smoke --out "$prefix/results"
