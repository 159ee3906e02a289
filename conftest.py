"""The conformance suite's options and marker come from the installed package's plugin."""

pytest_plugins = ["pytester"]
