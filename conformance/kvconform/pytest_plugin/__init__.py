"""The pytest entry point. It only adds options: a run without `--kvconform` loads nothing more."""

import pytest

from kvconform.core.flags import FLAGS, SUBJECT_HELP


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kvconform")
    group.addoption(
        "--kvconform",
        nargs="?",
        const="",
        default=None,
        metavar="SUBJECT",
        help=f"add kvconform's suites and cases as tests of SUBJECT: {SUBJECT_HELP}",
    )
    for flag, details in FLAGS.items():
        group.addoption(f"--kvconform-{flag}", default=None, **details)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("kvconform") is not None:
        from kvconform.pytest_plugin.items import KVConformPlugin

        config.pluginmanager.register(KVConformPlugin(config), "kvconform-items")
