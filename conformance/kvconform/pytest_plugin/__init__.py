"""The pytest entry point. It only adds options: a run without `--kvconform` loads nothing more."""

from typing import Any

import pytest

from kvconform.core.flags import FLAGS, SUBJECT_HELP, given_to_pytest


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


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Withdraws the last verdict, before pytest can refuse a misspelt flag or a broken conftest."""
    given = early_config.known_args_namespace
    if given.kvconform is not None and not (given.collectonly or given.help):
        from kvconform.config.settings import output_folder
        from kvconform.report import folder

        folder.take_back(output_folder(early_config.invocation_params.dir, given.kvconform_out))


def flags_of(config: pytest.Config) -> dict[str, Any]:
    keys = [flag.replace("-", "_") for flag in FLAGS]
    flags = {key: config.getoption(f"kvconform_{key}") for key in keys}
    return flags | {"subject": config.getoption("kvconform") or None}


def pytest_configure(config: pytest.Config) -> None:
    given_to_pytest.update(flags_of(config))
    config.add_cleanup(given_to_pytest.clear)
    if config.getoption("kvconform") is not None:
        from kvconform.pytest_plugin.items import KVConformPlugin

        config.pluginmanager.register(KVConformPlugin(config), "kvconform-items")
