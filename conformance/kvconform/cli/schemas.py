"""JSON Schemas of the files that people write, for editors."""

from typing import Any

from kvconform.cases.actions import SUITES
from kvconform.cases.format import MAX_ACTIONS, Case
from kvconform.config.settings import Settings
from kvconform.verdict.baseline import Baseline

Schema = dict[str, Any]
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def _actions(suite: str) -> Schema:
    """The schema of a suite's actions. An action without required arguments may be a bare name, or
    a name with nothing after it."""
    schemas = {name: action.model_json_schema() for name, action in SUITES[suite].actions.items()}
    bare = [name for name, schema in schemas.items() if not schema.get("required")]
    for name in bare:
        schemas[name]["type"] = ["object", "null"]
    named = {
        "type": "object",
        "properties": schemas,
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 1,
    }
    return {"items": {"if": {"type": "string"}, "then": {"enum": bare}, "else": named}}


def _case() -> Schema:
    schema = Case.model_json_schema()
    schema["$defs"].pop("Action", None)
    schema["properties"]["actions"] = {"type": "array", "maxItems": MAX_ACTIONS}
    schema["properties"]["setup"] = {"type": ["object", "null"]}
    schema["allOf"] = []
    for suite, vocabulary in SUITES.items():
        setup = vocabulary.setup.model_json_schema()
        schema["$defs"] |= setup.pop("$defs", {})
        del setup["type"]
        schema["allOf"].append(
            {
                "if": {"properties": {"suite": {"const": suite}}},
                "then": {"properties": {"setup": setup, "actions": _actions(suite)}},
            }
        )
    return schema


def _settings() -> Schema:
    schema = Settings.model_json_schema()
    keys = schema["properties"]
    # These are also taken as they are typed on a command line.
    keys["shard"] = {"type": "string", "pattern": r"^\d+/\d+$"}
    keys["kv_transfer_config"] = {"type": ["object", "string"]}
    for key in ("suite", "target"):
        keys[key] = {"anyOf": [keys[key], keys[key]["items"]]}
    words = {"type": ["string", "array"], "items": {"type": ["string", "number"]}}
    schema["$defs"]["Service"]["properties"]["command"] = words
    schema["$defs"]["Readiness"]["properties"]["port"] = {"type": ["string", "integer"]}
    keys["env"]["additionalProperties"] = {"type": ["string", "number"]}
    keys |= {name.replace("_", "-"): value for name, value in keys.items()}
    return schema


def of(file: str) -> Schema:
    makers = {"case": _case, "settings": _settings, "baseline": Baseline.model_json_schema}
    return _DIALECT | makers[file]()
