"""Expectations, locks, selectors and settings, as people save and mistype them."""

from pathlib import Path

import pytest
from gate.kit import EMPTY, PLAIN

from attn_conformance.cases import Case, corpus
from attn_conformance.cases.selector import Selector, terms
from attn_conformance.cases.user_input import InputError
from attn_conformance.gate import expectations, lock
from attn_conformance.reports import results
from attn_conformance.reports.records import BackendInfo
from attn_conformance.settings import resolve

STORED = Path(__file__).with_name("stored") / "format-1"
ENTRY = '# Ours.\n[[deviation]]\nbackend = "mine"\nclause = "lse"\nreason = "why"\n'


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\n\n")]
)
def test_stored_format_1_files_open_whole_however_they_are_saved(cli, encoding, newline):
    for path in STORED.iterdir():
        Path(path.name).write_bytes(path.read_text("utf-8").replace("\n", newline).encode(encoding))
    run = results.read("results.jsonl")
    assert not run.partial and len(run.verdicts) == (STORED / "results.jsonl").read_text().count('"type":"verdict"')
    assert {case.id for case in corpus.read_cases(Path("cases.txt"))} == {verdict.case for verdict in run.verdicts}
    (entry,) = expectations.read(Path("expectations.toml"))
    assert (entry.clauses, entry.arches, entry.known.link) == (("empty-lse",), ("cpu",), "https://example.org/1")
    (locked,) = lock.read(Path("expectations.lock"))
    assert sum(map(len, locked.cases.values())) == len(run.verdicts)
    assert all(locked.held(v.case)[v.clause][:2] == (v.outcome, v.diagnosis) for v in run.verdicts)
    status, text = cli("report", "results.jsonl", "--expectations=expectations.toml", "--strict")
    assert status == 0 and "1 known cause on 2 cases" in text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ENTRY + 'diagnossis = "nan"', "e.toml:6: unknown key 'diagnossis'; did you mean 'diagnosis'?"),
        (ENTRY + ENTRY.replace('"lse"', '"outptu"'), "e.toml:9: unknown clause 'outptu'; did you mean 'output'?"),
        (ENTRY + 'diagnosis = "lse-plusinf"', "e.toml:6: unknown diagnosis 'lse-plusinf'; did you mean 'lse-plus-inf'"),
        (ENTRY + 'cases = "windwo"', "e.toml:6: unknown selector term 'windwo'; did you mean 'window'?"),
        (ENTRY + "cases = []", "e.toml:6: cases is an empty list"),
        (ENTRY + 'versions = "2.7"', "e.toml:6: Invalid specifier"),
        (ENTRY + "arch = 90", "e.toml:6: arch takes text"),
        (ENTRY + 'link = "ftp://a"', "e.toml:6: link takes an http(s) address"),
        (ENTRY + "kind = \u201cbug\u201d", "curly quotes"),
        (ENTRY + "<<<<<<< HEAD\n", "merge conflict"),
        (ENTRY.replace('reason = "why"', ""), "e.toml:2: this entry needs a reason"),
        (ENTRY.replace("[[deviation]]", "[deviation]"), "double brackets"),
        (ENTRY.replace("deviation", "deviations"), "e.toml:2: unknown key 'deviations'; did you mean 'deviation'?"),
        ('backend = "mine"', "belongs under a [[deviation]] line"),
        ("format = 2\nnovelty = 1", "expectations format 2 is newer than format 1"),
    ],
)
def test_a_mistake_in_the_expectations_is_named(text, words):
    with pytest.raises(InputError) as error:
        expectations.parse(Path("e.toml"), text)
    assert words in str(error.value)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [("format = 1", "format = 3", "lock format 3 is newer"), ("cases = 3", "cases = 4", "lists 3 cases, not 4")],
)
def test_a_newer_or_damaged_lock_is_refused(old, new, words):
    Path("e.lock").write_text((STORED / "expectations.lock").read_text().replace(old, new))
    with pytest.raises(InputError, match=words):
        lock.read(Path("e.lock"))


@pytest.mark.parametrize(
    ("version", "arch", "applies"),
    [("2.8.3+cu12", "sm90", True), ("2.9.1", "sm90", False), ("2.8.3", "sm80", False), ("unknown", "sm90", False)],
)
def test_an_entry_can_be_limited_by_version_and_architecture(version, arch, applies):
    (entry,) = expectations.parse(Path("e.toml"), ENTRY + 'versions = ">=2.7,<2.9"\narch = ["SM_90"]')
    assert entry.applies_to(BackendInfo("Mine", "lib", version, arch=arch)) == applies


@pytest.mark.parametrize(
    ("text", "selected"),
    [
        ("", [EMPTY, PLAIN]),
        ("q>kv", [EMPTY]),
        ("!causal", [PLAIN]),
        (" DType = Float32 , Causal = BR ", [EMPTY]),
        ("h=2/2,q<kv", [PLAIN]),
        ("dtype=bfloat16", []),
    ],
)
def test_selectors(text, selected):
    assert [case for case in (EMPTY, PLAIN) if Selector.parse(text).matches(Case.parse(case))] == selected


@pytest.mark.parametrize(
    ("term", "inside", "outside"),
    [
        ("kv%128=64", "q=1+1,kv=5+192,h=2,d=16", "q=1+1,kv=128+65,h=2,d=16"),
        ("kv%8>0", "q=1+1,kv=8+12,h=2,d=16", "q=1+1,kv=8+24,h=2,d=16"),
        ("d<dv<=64", "q=1,kv=8,h=2,d=16,dv=48", "q=1,kv=8,h=2,d=48,dv=16"),
        ("d<dv<=64", "q=1,kv=8,h=2,d=16,dv=64", "q=1,kv=8,h=2,d=64,dv=256"),
        ("logits<-88", "q=1+1,kv=5+9,h=2,d=16,logits=-89", "q=1+1,kv=5+9,h=2,d=16,logits=-88"),
        ("kv_heads*d<32", "q=1,kv=9,h=8/2,d=8", "q=1,kv=9,h=2,d=16"),
        ("group>16", "q=1,kv=9,h=34/2,d=8", "q=1,kv=9,h=32/2,d=8"),
        ("q/chunk<=8", "q=16,kv=72,h=2,d=8,causal=br,chunk=64", "q=16,kv=73,h=2,d=8,causal=br,chunk=64"),
        ("q/chunk<=8", "q=40,kv=70,h=2,d=8,causal=br,chunk=8", "q=1+9,kv=5+64,h=2,d=8,causal=br,chunk=64"),
        ("heads*d>8192", "q=1,kv=9,h=65/1,d=128", "q=1,kv=9,h=64,d=128"),
    ],
)
def test_terms_with_a_threshold(term, inside, outside):
    cases = (Case.parse(f"{rest},dtype=fp16") for rest in (inside, outside))
    assert [*map(Selector.parse(term).matches, cases)] == [True, False]


@pytest.mark.parametrize(("queries", "group", "holds"), [(146, 7, True), (16, 24, True), (96, 7, False)])
def test_a_partly_filled_tile_of_queries_counts_as_one(queries, group, holds):
    case = Case.parse(f"q={queries},kv=9,h={2 * group}/2,d=16,dtype=fp16")
    assert Selector.parse("tiles*group>=24").matches(case) == holds


def test_every_term_that_accept_could_write_reads_back_as_itself():
    every = set().union(*map(terms, corpus.select("deep")))
    assert [term for term in every if Selector.parse(term).required != {term}] == []


def test_case_ids_as_people_type_them():
    assert Case.parse(" Causal = BR, DTYPE=float32, d=16, h = 2/2, kv=3, q=5, ").id == EMPTY


def test_settings_come_from_the_nearest_pyproject_and_the_command_line_wins(tmp_path):
    table = '[tool.attn-conformance]\nbackend = ["k.py", "torch-*"]\nprofile = "deep"\nno-known = true\ntimeout = 5\n'
    Path("pyproject.toml").write_text(table, "utf-8-sig")
    settings = resolve({"timeout": "7"}, tmp_path / "tests")
    assert settings.backend == (str(tmp_path / "k.py"), "torch-*")
    assert (settings.profile, settings.no_known, settings.timeout) == ("deep", True, 7)
    assert resolve({"case": [PLAIN]}, tmp_path).profile is None


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('expectation = "e.toml"', "pyproject.toml:3: [tool.attn-conformance]: unknown setting 'expectation'; did you"),
        ('strict = "yes"', "strict takes true or false"),
        ("timeout = 0", "timeout takes a positive number"),
        ('profile = ""', "profile is given an empty value"),
        ('shard = "3/2"', "shard takes I/N"),
        ("profile = deep", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_settings_is_named(cli, line, words):
    Path("pyproject.toml").write_text(f"[project]\n[tool.attn_conformance]\n{line}\n")
    status, text = cli("run")
    assert status == 2 and words in text
