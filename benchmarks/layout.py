"""Finds a module by its present name, also in a commit that is measured with `--beside`."""

import importlib

_AT_FIRST = {
    "cases.actions": "actions",
    "config.settings": "settings",
    "core.source": "source",
    "harness.interpreter": "interpreter",
    "runner.budget": "budget",
    "runner.session": "session",
    "search.fuzzer": "search.walker",
}


def module(name):
    try:
        return importlib.import_module(f"kvconform.{name}")
    except ModuleNotFoundError:
        return importlib.import_module(f"kvconform.{_AT_FIRST[name]}")
