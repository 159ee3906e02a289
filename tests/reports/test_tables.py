"""The matrix as terminal text, CSV and Markdown, and the files that hold it."""

import csv
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from report_size import made_up_run

from attn_conformance.cases.user_input import InputError
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.export import markdown, write_report
from attn_conformance.reports.rows import absent_of, predecessors, rows_of
from attn_conformance.reports.terminal import backends_text
from attn_conformance.reports.text import csv_text, markdown_text, one_line, web_link

from .samples import HOSTILE, LINK, PLAIN, backend, hostile, mixed, run, upgraded, verdict

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def matrix_text(runs):
    return backends_text(runs, with_matrix=True)


def read_csv(runs, folder):
    write_report(runs, folder)
    with (folder / "matrix.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_versions_sit_side_by_side_oldest_first():
    rows = rows_of([upgraded(), mixed()])
    assert [row.key for row in rows] == ["alpha-flash@1.9@H200", "alpha-flash@1.10@H200", "beta-op@1.9@H200"]
    assert predecessors(rows) == [(rows[0], rows[1])]


def test_a_repeated_backend_keeps_both_rows_apart():
    rows = rows_of([run(), run(command="fuzz", shard=(1, 2), filters={"clause": ["mask"]})])
    assert len({row.key for row in rows}) == 2
    assert [label.word for label in rows[1].labels] == ["fuzz", "shard 1/2", "filtered", "run 2"]
    assert predecessors(rows) == []


def test_a_backend_is_absent_only_if_no_run_has_it():
    assert absent_of([mixed(), run(backends=(backend("gamma-a"),))]) == {"gamma is not installed": ["gamma-b"]}


def test_terminal_shows_known_failures_and_marks_new_ones():
    text = matrix_text([mixed()])
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[7:10] == ["alpha 1.9 on H200", "alpha-flash 2 ok 2 conv . 2 ok . 1 n/a . 1 NEW 1 conv . .", "2 bug"]
    assert "gamma is not installed: gamma-a, gamma-b" in lines
    assert text.isascii()


def test_terminal_has_a_column_for_every_clause_that_was_judged():
    text = matrix_text([run(*(verdict(PLAIN, clause) for clause in Clause))])
    assert text.count("1 ok") == len(Clause)


def test_terminal_fits_many_backends_and_long_names():
    long = run(backends=(backend("delta-" + "x" * 60),))
    assert max(map(len, matrix_text([made_up_run(4000), long]).splitlines())) <= 140


def test_terminal_gets_no_escape_sequences():
    assert matrix_text(hostile()).replace("\n", "").isprintable()


def test_every_view_labels_a_partial_run(tmp_path):
    runs = [replace(mixed(), closing=None)]
    assert "partial" in read_csv(runs, tmp_path)[0]["notes"]
    assert "(partial)" in matrix_text(runs)
    assert "(partial)" in markdown(runs)
    assert "Partial results" in (tmp_path / "index.html").read_text()


def test_csv_counts_every_verdict(tmp_path):
    lines = {(line["backend"], line["clause"]): line for line in read_csv([mixed()], tmp_path)}
    mask = lines["alpha-flash", "mask"]
    assert [mask[key] for key in ("status", "new", "bug", "pass")] == ["new", "1", "2", "1"]
    assert lines["alpha-flash", "lse"]["status"] == lines["gamma-a", ""]["status"] == "not run"
    assert sum(int(n) for line in lines.values() for n in line.values() if n.isdigit()) == len(mixed().verdicts)


def test_csv_holds_no_formula(tmp_path):
    lines = read_csv(hostile(), tmp_path)
    assert lines[0]["backend"] == f"'{one_line(HOSTILE)}"
    assert not [text for line in lines for text in line.values() if text.lstrip().startswith(tuple("=+-@"))]
    assert [csv_text(text) for text in ("\t=1", " @a", "-1", "a=1")] == ["'=1", "'@a", "'-1", "a=1"]


def test_markdown_matrix():
    row = "| alpha-flash | 1.9 | H200 | ✓ 2 | ≠ 2 of 2 | · | ✓ 2 | · | ⊘ 1 | · | · | **✖ 1 new**, ✕ 2 of 4 |"
    assert row in markdown([mixed()])


def test_markdown_gains_no_cells_or_markup():
    html = PARSER.render(markdown(hostile()))
    assert html.count("<tr>") == 3
    assert html.count(">✕ 1 of 1<") == 2
    assert "<img" not in html and "<a" not in html and "<h1" not in html


@pytest.mark.parametrize("text", [HOSTILE, "- a", "1. a", "2)", "---", "> a", "a\\|b", "~~a~~", "![a](b)", "2.8.3"])
def test_markdown_text_reads_back_as_itself(text):
    opening, inline, _ = PARSER.parse(markdown_text(text))
    assert opening.type == "paragraph_open"
    assert [(child.type, child.content) for child in inline.children] == [("text", one_line(text))]


def test_only_web_links_are_kept():
    others = ["javascript:alert(1)", "data:text/html,x", "//example.org", f" {LINK}", f"{LINK}\n", "http://", None]
    assert [web_link(link) for link in [LINK, *others]] == [LINK, *[None] * len(others)]


def test_the_same_results_give_the_same_bytes(tmp_path):
    first, second = tmp_path / "a" / "deep", tmp_path / "b"
    shuffled = mixed()
    shuffled.verdicts.reverse()
    write_report([mixed(), upgraded()], first)
    write_report([shuffled, upgraded()], second)
    files = {path.name: path.read_bytes() for path in first.iterdir()}
    assert files.keys() == {"index.html", "matrix.csv", "matrix.md"}
    assert files == {path.name: path.read_bytes() for path in second.iterdir()}


@pytest.mark.parametrize(
    "runs",
    [[], [run()], [run(verdict(PLAIN, "output", "fail", ratio=float("inf"), message="\ud800"))]],
    ids=["no runs", "no verdicts", "unencodable values"],
)
def test_odd_results_still_give_a_page(runs, tmp_path):
    write_report(runs, tmp_path, tables=False)
    assert [path.name for path in tmp_path.iterdir()] == ["index.html"]
    assert matrix_text(runs) and markdown(runs)


def test_a_failed_write_names_the_folder_and_leaves_no_draft(tmp_path):
    (tmp_path / "index.html").mkdir()
    with pytest.raises(InputError, match=r"cannot write .*index.html: Is a directory"):
        write_report([mixed()], tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["index.html"]
