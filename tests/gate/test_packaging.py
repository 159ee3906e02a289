"""A wheel, and an install from a git URL, each work from an empty folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from gate.kit import ROOT

from attn_conformance.reports import results

CASE = "q=6,kv=9,h=2,d=64,dtype=bf16"
FOLDERS = {"conformance": ".", "backends": "backends", "cases": "cases", "reports": "reports"}
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder): path.read_bytes() for path in paths}


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_is_whole_and_runs_the_main_job(tmp_path, route):
    source, site, empty = tmp_path / "source", tmp_path / "site", tmp_path / "empty"
    for folder in (*FOLDERS, "src"):
        ignore = shutil.ignore_patterns("__pycache__", ".*", "*.egg-info")
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    wanted = {
        Path(home, path): text for folder, home in FOLDERS.items() for path, text in files_in(source / folder).items()
    }
    if route == "wheel":
        call(*PIP, "wheel", *OFFLINE, "--wheel-dir=dist", source)
        (origin,) = Path("dist").glob("*.whl")
    else:
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org")
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Start"]):
            call(*git, *arguments)
        origin = f"git+{source.as_uri()}"
    call(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, origin)
    assert files_in(site / "attn_conformance") == wanted
    assert {"known", "page", "starters"} <= {path.parent.name for path in wanted}

    empty.mkdir()
    installed = {"cwd": empty, "env": os.environ | {"PYTHONPATH": str(site)}}
    probe = "from attn_conformance.gate.expectations import shipped; print(shipped()[0].path)"
    where = call(sys.executable, "-c", probe, **installed)
    assert where.startswith(str(site))
    program = site / "bin/attn-conformance"
    call(program, "init", **installed)
    if route == "git":  # its files are the wheel's, so they would run alike
        return
    call(program, "run", "--backend=attn_kernel.py", "--backend=torch-cpu-flash", f"--case={CASE}", **installed)
    verdicts = results.read(empty / "attn-results").verdicts
    assert {verdict.backend for verdict in verdicts if verdict.outcome == "pass"} == {"mine", "torch-cpu-flash"}
    assert "torch-cpu-flash" in (empty / "attn-results/index.html").read_text()
