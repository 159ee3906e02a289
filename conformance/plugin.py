"""The pytest plugin. Every project that has this package installed loads it, so it stays inert and imports little."""

import re
from collections.abc import Generator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from attn_conformance.cases.user_input import InputError
from attn_conformance.collection import IS_LAST, RECORDS, SUITE_FILE, is_ours
from attn_conformance.reports.text import log_text
from attn_conformance.settings import NAMES, add_options, from_pyproject

if TYPE_CHECKING:
    from attn_conformance.suite import Suite

_SUITE = pytest.StashKey["Suite"]()
_ONLY_LISTING = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("attn-conformance")
    add_options(group.addoption, prefix="attn-")
    group.addoption("--attn-fuzz", metavar="SECONDS", help="search with Hypothesis for this long, and shrink failures")
    group.addoption("--attn-seed", metavar="N", type=int, help="the seed of --attn-fuzz (default: 0)")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "conformance: judges attention kernels against the float64 oracle")
    config.pluginmanager.register(_Hooks(config))


def _wants_suite(config: pytest.Config) -> bool:
    """In a user's repository, the suite joins their tests when one of our options or our settings table asks."""
    if any(config.getoption(f"attn_{name}") is not None for name in (*NAMES, "fuzz")):
        return True
    # Each marker of `-m` keeps a `not` before it, so `-m "not conformance"` does not ask.
    markers = re.findall(r"(?:not[\s(]+)?\w+", config.getoption("markexpr"))
    if "conformance" not in markers:
        return False
    try:
        return bool(from_pyproject(config.invocation_params.dir))
    except InputError:
        return True  # the suite reports it


def suite(config: pytest.Config) -> "Suite":
    if _SUITE not in config.stash:
        from attn_conformance.suite import Suite

        config.stash[_SUITE] = Suite(config)
    return config.stash[_SUITE]


class SuiteModule(pytest.Module):
    def _getobj(self) -> ModuleType:
        # By name: pytest's own import would put our parent folder on sys.path, ahead of the user's packages.
        return import_module(f"{__package__}.{SUITE_FILE.stem}")


class _Hooks:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.ran = False
        self.summary = ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path: Path, parent: pytest.Collector) -> SuiteModule | None:
        return SuiteModule.from_parent(parent, path=module_path) if is_ours(module_path) else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        if _wants_suite(self.config) and not any(is_ours(item.path) for item in items):
            module = SuiteModule.from_parent(session, path=SUITE_FILE, nodeid=f"{__package__}/{SUITE_FILE.name}")
            items.extend(session.genitems(module))
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        if is_ours(item.path):
            item.stash[IS_LAST] = nextitem is None or not is_ours(nextitem.path)

    # Verdicts travel on test reports, so that under xdist one process still writes them all.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and RECORDS in item.stash:
            report.attn_records = item.stash[RECORDS]
            del item.stash[RECORDS]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "attn_records") and not hasattr(self.config, "workerinput"):
            self.ran = True
            suite(self.config).receive(vars(report).pop("attn_records"))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        status = 0
        if _SUITE in self.config.stash:
            self.summary, status = suite(self.config).finish()
        nothing_collected = exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED
        nothing_failed = nothing_collected or exitstatus == pytest.ExitCode.OK
        if not self.ran and nothing_failed and self._was_asked_for():
            suite(self.config).discard_earlier(failed=True)
            self.summary = "nothing was checked: pytest selected none of the suite's tests"
            status = 2
        if status:
            session.exitstatus = status if nothing_collected else max(exitstatus, status)

    def _was_asked_for(self) -> bool:
        """By this command line. With our options in `addopts`, people still run single tests of their own."""
        config = self.config
        if hasattr(config, "workerinput") or any(config.getoption(name, False) for name in _ONLY_LISTING):
            return False
        return any(str(argument).startswith("--attn-") for argument in config.invocation_params.args)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.summary:
            terminalreporter.section("attn-conformance")
            terminalreporter.line(log_text(self.summary))
