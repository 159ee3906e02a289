"""A ruling as JUnit XML."""

import re
from collections import defaultdict
from collections.abc import Sequence
from xml.etree import ElementTree

from attn_conformance.gate.ruling import Ruling
from attn_conformance.gate.summary import blocks
from attn_conformance.reports.baseline import calls_of
from attn_conformance.reports.joining import faults_of
from attn_conformance.reports.records import DECLINED, Outcome
from attn_conformance.reports.results import Run
from attn_conformance.reports.text import log_text, one_line


def junit(ruled: Sequence[tuple[Ruling, Run]]) -> str:
    """One suite for each run, and one test for each backend and case: the red ones first, cause by cause."""
    root = ElementTree.Element("testsuites")
    root.extend([_junit_suite(ruling, run) for ruling, run in ruled])
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _junit_suite(ruling: Ruling, run: Run) -> ElementTree.Element:
    red = defaultdict(list)
    tests = calls_of(run.verdicts)
    for cause in faults_of(ruling.red):
        for part in cause.parts:
            for verdict in part.verdicts:
                red[verdict.backend, verdict.case].append(verdict)
    known_first = sorted(tests, key=lambda test: not any(verdict.known for verdict in tests[test]))
    suite = ElementTree.Element("testsuite", name="attn-conformance")

    def add(group: str, name: str, result: str = "", message: str = "", body: str = "") -> None:
        time = f"{sum(verdict.seconds for verdict in tests.get((group, name), ())):.4f}"
        test = ElementTree.SubElement(suite, "testcase", classname=_xml(one_line(group)), name=name, time=time)
        if result:
            ElementTree.SubElement(test, result, message=_xml(one_line(message))).text = _xml(body)

    for backend, case in dict.fromkeys([*red, *known_first]):
        verdicts = tests.get((backend, case), [])
        if failed := red[backend, case]:
            result = "error" if any(verdict.outcome == Outcome.ERROR for verdict in failed) else "failure"
            message = ", ".join(f"{verdict.clause}: {verdict.outcome}" for verdict in failed)
            body = blocks(failed, run.header.backends, ruling.history)
            add(backend, case, result, message, body)
        elif known := next((verdict.known for verdict in verdicts if verdict.known), None):
            add(backend, case, "skipped", f"known {known.kind}: {known.reason}")
        elif all(verdict.outcome in DECLINED for verdict in verdicts):
            add(backend, case, "skipped", verdicts[0].message)
        elif blunt := [verdict for verdict in verdicts if verdict.outcome == Outcome.UNJUDGED]:
            add(backend, case, "skipped", f"not judged on {', '.join(v.clause for v in blunt)}: {blunt[0].message}")
        else:
            add(backend, case)
    for number, problem in enumerate(ruling.problems + ruling.refusals, 1):
        add("gate", f"problem {number}", "error", problem)
    suite.set("time", f"{sum(verdict.seconds for verdict in run.verdicts):.4f}")
    suite.set("tests", str(len(suite)))
    for attribute, result in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{result}"))))
    return suite


def _xml(words: str) -> str:
    return re.sub("[\ufffe\uffff]", "?", log_text(words))
