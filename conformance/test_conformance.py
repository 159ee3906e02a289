"""`pytest -m conformance`: every selected backend against the contract, one test for each case."""

import pytest

from attn_conformance.cases import Case
from attn_conformance.plugin import suite

pytestmark = pytest.mark.conformance


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    tests = suite(metafunc.config).tests
    metafunc.parametrize("case", list(tests.values()), ids=list(tests))


def test_contract(case: Case | None, request: pytest.FixtureRequest) -> None:
    suite(request.config).test(request.node, case)
