"""A ruling as JUnit XML."""

import re
from collections import defaultdict
from collections.abc import Sequence
from xml.etree import ElementTree

from attn_conformance.gate.ruling import Ruling
from attn_conformance.gate.summary import describe
from attn_conformance.reports.records import DECLINED, Outcome
from attn_conformance.reports.results import Run


def junit(ruled: Sequence[tuple[Ruling, Run]]) -> str:
    """One suite for each run, and one test for each backend and case."""
    root = ElementTree.Element("testsuites")
    root.extend([_junit_suite(ruling, run) for ruling, run in ruled])
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _junit_suite(ruling: Ruling, run: Run) -> ElementTree.Element:
    backends = {backend.name: backend for backend in run.header.backends}
    red, tests = defaultdict(list), defaultdict(list)
    for verdict in run.verdicts:
        tests[verdict.backend, verdict.case].append(verdict)
    for verdict in ruling.red:
        red[verdict.backend, verdict.case].append(verdict)
    suite = ElementTree.Element("testsuite", name="attn-conformance")

    def add(group: str, name: str, result: str = "", message: str = "", body: str = "") -> None:
        test = ElementTree.SubElement(suite, "testcase", classname=_xml(group), name=name)
        if result:
            ElementTree.SubElement(test, result, message=_xml(message)).text = _xml(body)

    for (backend, case), verdicts in tests.items():
        if failed := red[backend, case]:
            result = "error" if any(verdict.outcome == Outcome.ERROR for verdict in failed) else "failure"
            message = ", ".join(f"{verdict.clause}: {verdict.outcome}" for verdict in failed)
            body = "\n\n".join(describe(v, backends[backend], ruling.history.get(v)) for v in failed)
            add(backend, case, result, message, body)
        elif known := next((verdict.known for verdict in verdicts if verdict.known), None):
            add(backend, case, "skipped", f"known {known.kind}: {known.reason}")
        elif all(verdict.outcome in DECLINED for verdict in verdicts):
            add(backend, case, "skipped", verdicts[0].message)
        else:
            add(backend, case)
    for number, problem in enumerate(ruling.problems + ruling.refusals, 1):
        add("gate", f"problem {number}", "error", problem)
    suite.set("tests", str(len(suite)))
    for attribute, result in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{result}"))))
    return suite


def _xml(words: str) -> str:
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "?", words)
