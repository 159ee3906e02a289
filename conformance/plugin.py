"""The pytest plugin. Every project that has this package installed loads it, so it stays inert and imports little."""

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from attn_conformance.cases.words import InputError
from attn_conformance.settings import NAMES, add_options, from_pyproject

if TYPE_CHECKING:
    from attn_conformance.suite import Suite

SUITE_FILE = Path(__file__).with_name("test_conformance.py")
RECORDS = pytest.StashKey[dict[str, Any]]()
_SUITE = pytest.StashKey["Suite"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("attn-conformance")
    add_options(group.addoption, prefix="attn-")
    group.addoption("--attn-fuzz", metavar="SECONDS", help="search with Hypothesis for this long, and shrink failures")
    group.addoption("--attn-seed", metavar="N", type=int, help="the seed of --attn-fuzz (default: 0)")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "conformance: judges attention kernels against the float64 oracle")
    config.pluginmanager.register(_Reports(config))
    if _wants_suite(config) and not any(_names_suite(argument, config) for argument in config.args):
        config.args.append(str(SUITE_FILE))


def _wants_suite(config: pytest.Config) -> bool:
    """In a user's repository, the suite joins their tests when one of our options or our settings table asks."""
    if any(config.getoption(f"attn_{name}") is not None for name in (*NAMES, "fuzz")):
        return True
    try:
        return config.getoption("markexpr") == "conformance" and bool(from_pyproject(config.rootpath))
    except InputError:
        return True  # the suite reports it


def _names_suite(argument: str, config: pytest.Config) -> bool:
    path = (config.invocation_params.dir / argument.partition("::")[0]).resolve()
    in_checkout = path.name == SUITE_FILE.name or (path / "conformance" / SUITE_FILE.name).exists()
    return argument.startswith(__package__ or "") or in_checkout or path == SUITE_FILE.resolve().parent


def suite(config: pytest.Config) -> "Suite":
    if _SUITE not in config.stash:
        from attn_conformance.suite import Suite

        config.stash[_SUITE] = Suite(config)
    return config.stash[_SUITE]


class _Reports:
    """Verdicts travel on test reports, so that under xdist one process still writes them all."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and RECORDS in item.stash:
            report.attn_records = item.stash[RECORDS]
            del item.stash[RECORDS]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "attn_records") and not hasattr(self.config, "workerinput"):
            suite(self.config).receive(vars(report).pop("attn_records"))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if _SUITE in self.config.stash and (status := suite(self.config).finish()):
            session.exitstatus = max(int(session.exitstatus), status)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if _SUITE in self.config.stash and (text := suite(self.config).summary):
            terminalreporter.section("attn-conformance")
            terminalreporter.line(text)
