"""Times the report on made-up results of a chosen size, and the page in Chromium.

python benchmarks/report_size.py [--verdicts 500000] [--out DIR]
"""

import argparse
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from attn_conformance.cases.case import DTYPES, Case
from attn_conformance.reports import results
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.export import write_report
from attn_conformance.reports.records import (
    BackendInfo,
    Closing,
    Element,
    Header,
    Kind,
    Known,
    Outcome,
    Picture,
    Verdict,
)

BACKENDS = 35
FAMILIES = ("empty", "causal", "window", "gqa", "paged", "ragged", "extreme", "merge", "views", "generated")
DIAGNOSES = ("nan", "lse-plus-inf", "window-ignored", "unexplained")
# Milliseconds from a filter's event to the frame that shows its result.
TIME_FILTER = """async ([name, value]) => {
    const field = document.getElementById("filters").elements[name], start = performance.now();
    field.value = value;
    document.getElementById("filters").dispatchEvent(new Event("input"));
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}"""


def made_up_run(count: int) -> results.Run:
    """Harder than a real run: most checks are judged, and every failure has numbers of its own."""
    rng = random.Random(0)
    backends = tuple(
        BackendInfo(f"library{i // 6}-kernel{i}", f"library{i // 6}", "1.0", device="GPU", lse_base="e")
        for i in range(BACKENDS)
    )
    cases = [
        Case.parse(f"q={rng.randint(1, 512)},kv={rng.randint(0, 4096)},h=4,d=64,dtype={rng.choice(DTYPES)},seed={i}")
        for i in range(-(-count // (BACKENDS * len(Clause))))
    ]
    verdicts = [verdict for backend in backends for verdict in _verdicts(backend.name, cases, rng)][:count]
    header = Header("0", 1, "2000-01-01T00:00:00Z", backends, profile="standard", cases=len(cases))
    return results.Run(header, verdicts, Closing(header.started, len(cases)))


def _verdicts(backend: str, cases: list[Case], rng: random.Random) -> Iterator[Verdict]:
    for clause in Clause:
        failing = rng.choice((0, 0, 0.1, 0.4))
        known = rng.choice([None, *(Known(kind, "A made-up deviation.") for kind in Kind)])
        illustrated = set()
        for case in cases:
            verdict = Verdict(backend, case.id, clause, Outcome.PASS, family=FAMILIES[case.seed % len(FAMILIES)])
            if rng.random() < 0.3:
                yield replace(verdict, outcome=Outcome.UNSUPPORTED, message=f"no feature {case.seed % 8}")
            elif rng.random() >= failing:
                yield replace(verdict, ratio=rng.random())
            else:
                element = Element(f"out[0, {rng.randrange(512)}, 1, 3]", f"{rng.random():.6g}", f"{rng.random():.6g}")
                verdict = replace(
                    verdict,
                    outcome=Outcome.FAIL,
                    diagnosis=rng.choice(DIAGNOSES),
                    message=f"{rng.randrange(9999)} elements are outside the budget; the first is {element.where}",
                    explanation=f"The result is off by {rng.random():.4g} for a made-up reason.",
                    ratio=2 + 1000 * rng.random(),
                    element=element,
                    known=known,
                )
                if verdict.diagnosis not in illustrated:
                    illustrated.add(verdict.diagnosis)
                    grid = tuple("".join(rng.choices("x.", k=64)) for _ in range(32))
                    script = "\n".join(f"value_{i} = compute({rng.random()})" for i in range(100))
                    verdict = replace(verdict, picture=Picture("errors", "out", (32, 64), grid), script=script)
                yield verdict


def time_page(page_path: Path, chromium: str) -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        start = time.perf_counter()
        page.goto(page_path.resolve().as_uri())
        page.wait_for_selector("body[data-ready]")
        print(f"page load          {time.perf_counter() - start:8.2f} s")
        page.get_by_role("link", name="Matrix", exact=True).click()
        for name, value in (("dtype", "bf16"), ("dtype", ""), ("by", "family"), ("q", "kv=1")):
            print(f"filter {f'{name}={value}':<12}{page.evaluate(TIME_FILTER, [name, value]):8.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--verdicts", type=int, default=500_000)
    parser.add_argument("--out", type=Path, help="keep the results and the report here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = args.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        results.write(out / results.FILE_NAME, made_up_run(args.verdicts))
        start = time.perf_counter()
        run = results.read(out)
        read = time.perf_counter()
        write_report([run], out)
        done = time.perf_counter()
        print(f"verdicts           {len(run.verdicts):8,}")
        print(f"read and render    {done - start:8.2f} s ({read - start:.2f} + {done - read:.2f}; target 20)")
        print(f"index.html         {(out / 'index.html').stat().st_size / 1e6:8.2f} MB (target 10)")
        if chromium := shutil.which("chromium"):
            time_page(out / "index.html", chromium)
        else:
            print("page not timed: chromium is not on PATH")


if __name__ == "__main__":
    main()
