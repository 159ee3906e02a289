"""Two runs of a user's kernel are told apart by all the code that they ran."""

from attn_conformance.runner import code_digest
from attn_conformance.runner.pool import Pool


def test_an_edit_to_a_module_that_the_file_imports_is_another_version(write_kernel, tmp_path):
    def version():
        with Pool([kernel], 60) as pool:
            return pool.infos[0].version

    kernel = write_kernel("import lazily\nreturn right(q, k, v)")
    (tmp_path / "tiles").mkdir()
    with (tmp_path / "mine.py").open("a") as file:
        file.write("import tiles.inner\n")
    edits = [tmp_path / "tiles" / "inner.py", tmp_path / "lazily.py", tmp_path / "unrelated.py"]
    for path in edits:
        path.write_text("SIZE = 1")
    versions = [version()]
    for path in edits:
        path.write_text("SIZE = 22")
        versions.append(version())
    assert len(set(versions)) == 3 and versions[2] == versions[3]


def test_the_digest_follows_imports_that_have_not_run_and_compiled_sources(tmp_path, monkeypatch):
    files = {
        "mine.py": "def attend(q, k, v):\n    from late_package.ops import (\n        core as c,\n    )",
        "late_package/__init__.py": "",
        "late_package/ops/core.py": "from ..tiles import SIZE\nfrom . import build",
        "late_package/ops/build.py": "load(sources=['csrc/attention.cu'])",
        "late_package/ops/csrc/attention.cu": '#include "softmax.cuh"',
        "late_package/ops/csrc/softmax.cuh": "",
        "late_package/tiles.py": "",
        "late_package/unrelated.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(code_digest, "_loaded_files", tuple)
    for name, text in files.items():
        before = code_digest.digest_of(tmp_path / "mine.py")
        (tmp_path / name).write_text(f"{text}\n")
        assert (code_digest.digest_of(tmp_path / "mine.py") == before) == ("unrelated" in name), name
