"""Two runs of a user's kernel are told apart by all the code that they ran."""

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
