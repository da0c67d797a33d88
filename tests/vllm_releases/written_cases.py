"""Cases that a test writes inline."""

import yaml

from kvconform.cases.format import Case


def case_of(setup, actions, suite="lifecycle"):
    data = {"setup": yaml.safe_load(setup), "actions": yaml.safe_load(actions)}
    return Case.model_validate({"format": 1, "suite": suite, **data})
