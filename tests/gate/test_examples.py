"""The examples, the action, and the commands in the docs."""

import os
import re
import shlex
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest
from gate.kit import ROOT

from attn_conformance.cases import corpus
from attn_conformance.gate import expectations, lock
from attn_conformance.settings import from_pyproject

ACTION = (ROOT / "action.yml").read_text()


def test_the_cpu_example_is_green_then_red_with_a_regression_then_green(cli):
    shutil.copytree(ROOT / "examples/cpu", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    kernel, run = Path("blockwise.py"), ("run", "--profile=smoke")
    source = kernel.read_text()
    status, text = cli(*run, "--strict", "--out=base")
    assert status == 0 and re.search(r"GREEN: .* known", text)

    windows, empty_rows = (*run, "--family=windows"), (*run, "--family=empty-rows")  # enough to show each change
    kernel.write_text(source.replace("ahead < -left", "ahead <= -left"))
    status, text = cli(*windows)
    assert status == 1 and "[window-off-by-one]" in text
    status, text = cli("diff", "base", "attn-results")
    assert status == 1 and "window-off-by-one" in text

    kernel.write_text(source)
    assert cli(*windows).status == 0

    kernel.write_text(source.replace("(peak + total.log())", "(peak + total.log()).where(peak > FLOOR, -torch.inf)"))
    status, text = cli(*empty_rows, "--strict")
    assert status == 1 and "Fixed since they were accepted" in text and "Not expected" not in text


def test_the_paged_example_is_green_until_it_reads_what_another_request_left(cli):
    shutil.copytree(ROOT / "examples/paged", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    kernel, run = Path("paged_decode.py"), ("run", "--profile=smoke")
    status, text = cli(*run, "--strict")
    assert status == 0 and re.search(r"GREEN: .* known", text)
    kernel.write_text(kernel.read_text().replace("v = v.where(owned[..., None, None], 0)", ""))
    status, text = cli(*run, "--clause=isolation")
    assert status == 1 and "[unowned-storage]" in text


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*/expectations.toml")), ids=lambda path: path.parent.name)
def test_each_example_has_expectations_and_a_whole_lock_of_its_own_revision(path):
    (locked,) = lock.read(lock.path_for(path))
    assert locked.revision <= corpus.REVISION and len(locked.judged()) > 1000
    assert any(entry.names(locked.name, locked.arch) for entry in expectations.read(path))


@pytest.mark.parametrize("example", ["cpu", "paged", "triton"])
def test_an_example_is_accepted_for_pull_requests_and_for_nights(example):
    (locked,) = lock.read(ROOT / "examples" / example / "expectations.lock")
    assert locked.aims.keys() == {"gate", "standard"}


def test_the_examples_and_the_starters_advise_the_profile_gate(cli):
    assert {from_pyproject(path.parent)["profile"] for path in ROOT.glob("examples/*/pyproject.toml")} == {"gate"}
    assert "profile: gate" in (ROOT / "examples/workflow.yml").read_text()
    assert "--profile gate" in cli("init").text


@pytest.mark.parametrize("page", ["ci-gate.md", "your-kernel.md"])
def test_the_commands_in_the_docs_work(cli, their_pytest, monkeypatch, page):
    select = corpus.select

    def few(profile="standard", only=()):
        cases = select("smoke")
        return select(profile, only) if profile == "deep" else {case: cases[case] for case in list(cases)[::12]}

    monkeypatch.setattr(corpus, "select", few)
    commands = 0
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text()):
        if name := re.match(r"# (\S+\.(py|toml))\n", block):
            Path(name[1]).write_text(block)
        elif "[[deviation]]" in block:
            assert expectations.parse(Path(page), block)
        elif "[[backend]]" in block:
            Path("shown.lock").write_text(block)
            assert lock.read(Path("shown.lock"))
        for line in block.splitlines() if language == "sh" else []:
            program, *arguments = shlex.split(line, comments=True)
            status, text = {"attn-conformance": cli, "pytest": their_pytest}[program](*arguments)
            assert status == int(line.partition("# exits ")[2] or 0), f"{line}\n{text}"
            commands += 1
    assert commands > 5


def run_the_action(**inputs):
    """Its last step, with a stand-in for Python that prints its arguments and exits 1."""
    Path("python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\nexit 1\n')
    Path("python").chmod(0o755)
    defaults = dict(re.findall(r'(?m)^  ([\w-]+):\n.*\n    default: "?(.*?)"?$', ACTION)) | {"python": "./python"}
    variables = {
        name: (defaults | inputs)[key] for name, key in re.findall(r"(ATTN_\w+): \${{ inputs\.(\S+) }}", ACTION)
    }
    environment = os.environ | variables | {"GITHUB_STEP_SUMMARY": "summary.md", "GITHUB_OUTPUT": "output"}
    script = textwrap.dedent(ACTION.rpartition("run: |\n")[2])
    return subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=environment, capture_output=True, text=True)


def test_the_action_passes_its_inputs_as_they_are_and_keeps_the_status():
    done = run_the_action(backend="my $kernel.py\n*\n", strict="true", arguments="--timeout=5")
    assert done.stdout.splitlines() == [
        *("-m", "attn_conformance", "run", "--out=attn-results", "--junit=attn-results/junit.xml"),
        *("--summary=summary.md", "--backend=my $kernel.py", "--backend=*", "--timeout=5", "--strict"),
    ]
    assert done.returncode == 1 and Path("output").read_text() == "status=1\n"
    assert run_the_action(strict="yes").returncode == 2
    assert not any("${{" in script for script in re.findall(r"run: \|\n((?: {8}.*\n)+)", ACTION))


def test_the_action_takes_a_model():
    done = run_the_action(model="my models/config.json", tp="2", batch="256", context="128k")
    assert done.stdout.splitlines()[-4:] == ["--model=my models/config.json", "--tp=2", "--batch=256", "--context=128k"]


def test_the_workflow_uses_no_release_that_runs_on_node_20():
    first_on_node_24 = {"checkout": 5, "setup-python": 6, "upload-artifact": 6}
    used = re.findall(r"actions/([\w-]+)@v(\d+)", (ROOT / "examples/workflow.yml").read_text() + ACTION)
    assert used and all(int(release) >= first_on_node_24[name] for name, release in used)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_actionlint_passes_the_workflow_and_the_action():
    workflows = Path(".github/workflows")
    workflows.mkdir(parents=True)
    Path(".git").mkdir()
    Path("action.yml").write_text(ACTION)
    example = (ROOT / "examples/workflow.yml").read_text()
    (workflows / "example.yml").write_text(example)
    # As a local action, its metadata and the example's inputs are checked.
    (workflows / "local.yml").write_text(example.replace("OWNER/attn-conformance@COMMIT", "./"))
    # actionlint does not read an action's steps, so they are also given to it as a job's.
    names = re.findall(r"(?m)^  ([\w-]+):\n.*\n    default:", ACTION)
    inputs = "".join(f"      {name}:\n        type: string\n" for name in names)
    job = f"jobs:\n  gate:\n    runs-on: ubuntu-latest\n    steps:\n{ACTION.partition('  steps:' + chr(10))[2]}"
    (workflows / "steps.yml").write_text(f"on:\n  workflow_call:\n    inputs:\n{inputs}{job}")
    done = subprocess.run(["actionlint"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert (done.returncode, done.stdout) == (0, "")
