"""Which code a run says that it ran."""

import subprocess

import pytest

from attn_conformance.runner.describe import _Code


@pytest.mark.parametrize(
    ("folder", "is_installed"),
    [(".venv/lib/python3.12/site-packages", True), ("build/target", True), ("build/lib", False), (".", False)],
)
def test_an_installed_copy_does_not_get_the_commit_of_the_checkout_around_it(tmp_path, folder, is_installed):
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "--no-gpg-sign", "-m", "Start"], check=True)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    module = tmp_path / folder / "library/__init__.py"
    module.parent.mkdir(parents=True)
    module.touch()
    if is_installed:
        (tmp_path / folder / "library-1.0.dist-info").mkdir()
    assert _Code.at(module, "1.0", ()).commit == (None if is_installed else head)
