"""The results file, and the schema that describes it."""

import json
from dataclasses import MISSING, fields, replace
from importlib.resources import files
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from attn_conformance.cases.user_input import InputError
from attn_conformance.reports import records, results

from .samples import PLAIN, mixed, run, verdict

SCHEMA = json.loads((files("attn_conformance.reports") / "results.schema.json").read_text())
VALIDATOR = Draft202012Validator(SCHEMA)
SHAPES = {
    "header": records.Header,
    "verdict": records.Verdict,
    "closing": records.Closing,
    "backend": records.BackendInfo,
    "known": records.Known,
    "element": records.Element,
    "picture": records.Picture,
}


def lines_of(sample):
    return [results.encode(record) for record in (sample.header, *sample.verdicts, sample.closing)]


@pytest.mark.parametrize("name", SHAPES)
def test_schema_has_the_fields_of_each_record(name):
    shape = SCHEMA["$defs"][name]
    declared = fields(SHAPES[name])
    assert [key for key in shape["properties"] if key != "type"] == [field.name for field in declared]
    needed = {field.name for field in declared if field.default is field.default_factory is MISSING}
    assert set(shape["required"]) - {"type", "format", "diagnosis"} == needed


def test_schema_has_the_same_words_and_version():
    Draft202012Validator.check_schema(SCHEMA)
    for words in (records.Outcome, records.Kind):
        assert SCHEMA["$defs"][words.__name__.lower()]["enum"] == list(words)
    assert SCHEMA["$defs"]["header"]["properties"]["format"]["enum"][-1] == records.FORMAT


def test_written_lines_fit_the_schema():
    lines = lines_of(mixed()) + lines_of(run(shard=(1, 2), filters={"case": [PLAIN]}, machine={"python": "3.11"}))
    assert [error.message for line in lines for error in VALIDATOR.iter_errors(json.loads(line))] == []


@pytest.mark.parametrize(
    ("line", "change", "message"),
    [
        (0, {"format": 3}, "format 3 is newer"),
        (0, {"shard": [0, 2]}, "shard takes"),
        (0, {"shard": [1]}, "shard has the wrong type"),
        (0, {"started": 5}, "started has the wrong type"),
        (0, {"filters": {"case": [1]}}, "filters has the wrong type"),
        (1, {"outcome": "pas"}, "did you mean 'pass'"),
        (1, {"ratoi": 1}, "did you mean 'ratio'"),
        (1, {"ratio": "1"}, "ratio has the wrong type"),
        (1, {"diagnosis": ["nan"]}, "diagnosis has the wrong type"),
        (1, {"message": None}, "message has the wrong type"),
        (1, {"known": {"kind": "bgu", "reason": ""}}, "did you mean 'bug'"),
        (1, {"known": {"kind": "bug", "reason": "", "lnik": ""}}, "did you mean 'link'"),
        (1, {"known": {"kind": "bug"}}, "missing required field `reason`"),
        (1, {"case": 5}, "case has the wrong type"),
        (0, {"backends": [{"name": "a", "library": "b", "private": "no"}]}, "backends.*private has the wrong type"),
        (2, {"abandoned": ["a"]}, "abandoned has the wrong type"),
    ],
)
def test_reader_and_schema_refuse_the_same_lines(line, change, message, tmp_path):
    data = [json.loads(text) for text in lines_of(run(verdict(PLAIN, "output")))]
    data[line] |= change
    assert not VALIDATOR.is_valid(data[line])
    (tmp_path / results.FILE_NAME).write_text("".join(json.dumps(item) + "\n" for item in data))
    with pytest.raises(InputError, match=f"results.jsonl:{line + 1}: .*{message}"):
        results.read(tmp_path)


@pytest.mark.parametrize("suffix", ["", ".gz", ".xz"])
def test_round_trip(suffix, tmp_path):
    path = tmp_path / f"results.jsonl{suffix}"
    results.write(path, mixed())
    assert results.read(path) == replace(mixed(), path=path)


def packed_lines(sample, path):
    results.write(path, sample, packed=True)
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_packed_run_holds_every_field_in_fewer_lines(tmp_path):
    sample = mixed()
    for number in range(1, 300):
        case = f"{PLAIN},seed={number}"
        sample.verdicts.append(verdict(case, "output", ratio=number / 100, catches=0.01, seconds=number % 2 / 8))
        sample.verdicts += [verdict(case, clause, "refused", message="no") for clause in ("lse", "grad")]
    lines = packed_lines(sample, tmp_path / "run.jsonl")
    assert len(lines) < 25 and all(map(VALIDATOR.is_valid, lines))
    again = results.read(tmp_path / "run.jsonl")
    assert sorted(map(results.encode, again.verdicts)) == sorted(map(results.encode, sample.verdicts))
    assert (again.header, again.closing) == (sample.header, sample.closing)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": [7]}, "do not lead to one listed case"),
        ({"steps": [-1]}, "do not lead to one listed case"),
        ({"clauses": ["outptu"]}, "did you mean 'output'"),
        ({"figures": {"ratio": [1, 2]}}, "1 verdicts and 2 values of ratio"),
        ({"figures": {"backend": [1]}}, "unknown figure"),
    ],
)
def test_a_damaged_batch_is_refused(change, message, tmp_path):
    path = tmp_path / "run.jsonl"
    lines = packed_lines(run(verdict(PLAIN, "output")), path)
    lines[2] |= change
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    with pytest.raises(InputError, match=f"run.jsonl:3: .*{message}"):
        results.read(path)


@pytest.mark.parametrize(
    ("outcome", "message", "reason"),
    [
        ("unsupported", "no guard was set past k, where an earlier case reads", "unguarded"),
        ("unsupported", "does not fit the device: it needs about 90 GiB", "too-large"),
        ("unsupported", "returns no LSE", "no-lse"),
        ("pass", "judged on a sample of about 256 queries of each sequence", "sampled"),
        ("fail", "compute-sanitizer's racecheck: a hazard", "racecheck"),
        ("raised", "no guard was set", None),
    ],
)
def test_only_format_1_is_given_a_reason_from_its_message(outcome, message, reason, tmp_path):
    for version, expected in ((1, reason), (2, None)):
        results.write(tmp_path / "run.jsonl", run(verdict(PLAIN, "bounds", outcome, message=message), format=version))
        assert results.read(tmp_path / "run.jsonl").verdicts[0].reason == expected


def test_bom_crlf_and_blank_lines_change_nothing(tmp_path):
    path = tmp_path / results.FILE_NAME
    path.write_bytes("\n".join(lines_of(mixed())).replace("\n", "\r\n").encode("utf-8-sig"))
    assert results.read(path) == replace(mixed(), path=path)


def test_a_file_cut_in_mid_line_is_a_partial_run(tmp_path):
    (tmp_path / results.FILE_NAME).write_text("".join(lines_of(mixed())[:4])[:-9])
    cut = results.read(tmp_path)
    assert cut.partial
    assert cut.verdicts == mixed().verdicts[:2]


@pytest.mark.parametrize("ratio", [float("inf"), float("nan")])
def test_a_ratio_that_json_cannot_hold_is_left_out(ratio):
    assert "ratio" not in json.loads(results.encode(verdict(PLAIN, "output", "fail", ratio=ratio)))


def test_the_example_in_the_docs_is_a_valid_file(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "results-format.md").read_text(encoding="utf-8")
    example = page.split("```json\n")[1].split("```")[0]
    assert all(VALIDATOR.is_valid(json.loads(line)) for line in example.splitlines())
    (tmp_path / results.FILE_NAME).write_text(example)
    assert not results.read(tmp_path).partial
