"""Adds the hardware tests to any pytest run whose `-m` asks for them."""

import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parent / "tests"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "hardware: runs on the device given by --kvconform-device")
    if not re.search(r"(?<!not )\bhardware\b", config.option.markexpr):
        return
    given = [
        (config.invocation_params.dir / arg.partition("::")[0]).resolve() for arg in config.args
    ]
    if not any(path.is_relative_to(TESTS) for path in given):  # the user has not picked among them
        config.args.append(str(TESTS))
    if config.getoption("kvconform_device") and not hasattr(config, "workerinput"):
        from kvconform_hardware.evidence import Evidence

        config.pluginmanager.register(Evidence(config), "kvconform-evidence")
