import re
import tomllib
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from kvconform.cases import files
from kvconform.cli import schemas

ROOT = Path(__file__).parents[1]
CASE = "format: 1\nsuite: lifecycle\nactions: [step, {reset: }, submit: {request: A, tokens: 3}]\n"


def accepts(file, data):
    Draft202012Validator.check_schema(schemas.of(file))
    return Draft202012Validator(schemas.of(file)).is_valid(data)


def test_the_case_schema_accepts_every_bundled_case_and_the_short_forms():
    validator = Draft202012Validator(schemas.of("case"))
    for text in [CASE, *(path.read_text() for path in files.BUNDLED.rglob("*.yaml"))]:
        validator.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("step", "setp"),
        ("step", "forward"),
        ("tokens", "token"),
        ("format: 1", "format: 2"),
        ("format: 1", "format: 1\nvllm: 0.30"),
        ("format: 1", "format: 1\nsetup: {groups: [{blocksize: 4}]}"),
        ("format: 1", "format: 1\nknown_failures: [{subject: x, rule: slot-owner}]"),
    ],
)
def test_the_case_schema_refuses_a_mistake(right, wrong):
    assert not accepts("case", yaml.safe_load(CASE.replace(right, wrong)))


def test_the_settings_schema_accepts_the_manuals_examples_and_refuses_a_typo():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    examples = re.findall("```toml\n(.*?)```", manual, re.DOTALL)
    examples += [path.read_text() for path in (ROOT / "adapters").rglob("*.toml")]
    examples.append('no-cases = true\nshard = "1/2"\nsuite = "ring"')
    assert all(accepts("settings", tomllib.loads(example)) for example in examples)
    assert not accepts("settings", {"second": 5})
