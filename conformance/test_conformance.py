"""`pytest -m conformance`: every selected backend against the contract, one test for each case."""

import pytest

from attn_conformance.cases import Case
from attn_conformance.plugin import suite

pytestmark = pytest.mark.conformance


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    run = suite(metafunc.config)
    if run.error or run.fuzz_seconds:
        metafunc.parametrize("case", [None], ids=["settings" if run.error else "fuzz"])
    else:
        metafunc.parametrize("case", run.plan.cases, ids=[case.id for case in run.plan.cases])


def test_contract(case: Case | None, request: pytest.FixtureRequest) -> None:
    run = suite(request.config)
    run.start(request.node)
    run.assert_green(run.fuzz(request.node) if case is None else run.judge(request.node, case))
