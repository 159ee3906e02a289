"""Rewrites docs/upstream.md and the README's table of findings from the shipped deviations and the published runs."""

import ast
import re
from functools import cache
from pathlib import Path

from attn_conformance.cases.selector import Selector
from attn_conformance.gate import expectations
from attn_conformance.reports import results
from attn_conformance.reports.case_ids import case_of, size_of
from attn_conformance.reports.issue import fenced
from attn_conformance.reports.known_words import confirming_command, known_facts
from attn_conformance.reports.records import Header, Kind
from attn_conformance.reports.text import markdown_text

ROOT = Path(__file__).parents[1]
# The README's findings: a fault, a public entry point that has it, its release, and the cases to take the example from.
HEADLINES = [
    ("vllm-fa3-window", "vllm-fa3-varlen", "0.35", ""),
    ("vllm-flashinfer-softcap", "vllm-backend-flashinfer", "0.35", "decode"),
    ("sglang-merge-base", "sglang-backend-flashinfer", "1.0", "d=128"),
    ("ort-sink-each-split", "ort-gqa-cuda-flash", "1.32", ""),
    ("cudnn-strided-q", "cudnn-ragged", "1.35", "views=packed+plain+plain+plain"),
    ("unused-slots-leak", "flash-attn-3-kvcache", "3.0", ""),
    ("flashinfer-open-window", "flashinfer-paged-fa2", "0.7", ""),
    ("empty-lse-plus-inf", "flash-attn-2", "2.8", ""),
    ("cudnn-reused-plan", "torch-sdpa-cudnn", "2.11", "views=plain+plain+plain+packed"),
    ("jax-lone-window", "jax-cudnn", "0.11", ""),
]
# By the file of the entry. Any other file's name is its library's.
LIBRARIES = {
    "flash": "flash-attn",
    "ort": "onnxruntime",
    "pytorch": "torch",
    "cudnn": "cudnn-frontend",
    "ring": "ring-attention-pytorch",
    "sage": "sageattention",
}
INTRODUCTION = """\
# Bugs without an upstream report

<!-- scripts/findings_pages.py writes this page from backends/known/*.toml and scripts/upstream/FAULT.py. -->

Each [known deviation](backends.md#known-deviations) of the kind `bug` links the report or the fix in its library's
tracker. This page holds the text of an issue for each one where a search of that tracker found neither. None has been
filed. Each script that is printed here exits non-zero while its fault is there. The LSE is the log-sum-exp of a
query's logits.
"""


@cache
def published_headers() -> dict[Path, Header]:
    return {path: next(results.stream(path)) for path in sorted(ROOT.glob("docs/matrix/*.jsonl.xz"))}


def readme_row(fault: str, name: str, release: str, cases: str) -> str:
    path, backend = next(
        (path, backend)
        for path, header in published_headers().items()
        for backend in header.backends
        if backend.name == name and (backend.version or "").startswith(release) and not header.model
    )
    labelled = (v for v in results.read(path).verdicts if v.backend == name and v.known and v.known.fault == fault)
    wanted = Selector.parse(cases)
    smallest = min((v for v in labelled if wanted.matches(case_of(v.case))), key=lambda v: size_of(v.case))
    known = smallest.known
    link = known.link or (known.kind == Kind.BUG and "docs/upstream.md")
    kind = f"[{known.kind}]({link})" if link else known.kind
    on = f" on {backend.underneath_release}" if backend.underneath == "cuDNN" else ""
    return f"| `{name}` {backend.version}{on} | {markdown_text(known.title)} | {kind} | `{smallest.case}` |"


def readme() -> str:
    rows = ["| Backend | Finding | Kind | Smallest case |", "|---|---|---|---|"]
    rows += [readme_row(*headline) for headline in HEADLINES]
    table = "".join(f"{row}\n" for row in rows)
    text = (ROOT / "README.md").read_text()
    return re.sub(r"(?s)(?<=<!-- findings -->\n).*?(?=<!-- /findings -->)", lambda _: table, text)


def where_seen(entry: expectations.Entry) -> list[tuple[str, str]]:
    """The entry points and builds of the published rows that the entry names."""
    published = (row for header in published_headers().values() if not header.model for row in header.backends)
    rows = [row for row in published if not row.absent and entry.applies_to(row)]
    entry_points = dict.fromkeys(row.entry_point or row.name for row in rows)
    devices = dict.fromkeys(row.device for row in rows)
    caveats = dict.fromkeys(warning.rstrip(".") for row in rows for warning in row.warnings)
    facts = [("Where", f"{'; '.join(entry_points)}, on {' and '.join(devices)}.")] if rows else []
    return facts + [("About this build", f"{caveat}.") for caveat in caveats]


def section(library: str, entry: expectations.Entry) -> str:
    known = entry.known
    blocks = [f"## {library}: {markdown_text(known.headline)}"]
    facts = [*known_facts(known, library), *where_seen(entry)]
    blocks += [f"**{name}.** {markdown_text(said)}" for name, said in facts]
    path = ROOT / "scripts" / "upstream" / f"{known.fault}.py"
    if not path.exists():
        command = confirming_command(known, entry.backends[0])
        blocks.append(f"**Script.** `{command}` makes that call, and prints `confirmed` while the fault is there.")
        return "\n\n".join(blocks)
    source = path.read_text()
    module = ast.parse(source)
    code = "\n".join(source.split("\n")[module.body[0].end_lineno :])
    return "\n\n".join([*blocks, f"**Script.** {ast.get_docstring(module)}", fenced(code.strip(), "python")])


def upstream() -> str:
    unreported: dict[tuple[str, object], expectations.Entry] = {}
    for entry in expectations.shipped():
        if entry.known.kind == Kind.BUG and not entry.known.link:
            library = LIBRARIES.get(entry.path.stem, entry.path.stem)
            unreported.setdefault((library, entry.known.identity), entry)
    gravest_first = sorted(unreported.items(), key=lambda item: not item[1].known.sent)
    return "\n".join([INTRODUCTION, *(section(library, entry) + "\n" for (library, _), entry in gravest_first)])


if __name__ == "__main__":
    (ROOT / "docs" / "upstream.md").write_text(upstream())
    (ROOT / "README.md").write_text(readme())
