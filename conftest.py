"""The conformance suite's options and marker come from the installed package's plugin."""

pytest_plugins = ["pytester"]


def pytest_ignore_collect(collection_path, config):
    # `pytest -m conformance` must work with the core dependencies alone, and the suite's own tests need more.
    if config.getoption("markexpr") == "conformance" and collection_path.is_relative_to(config.rootpath / "tests"):
        return True
    return None
