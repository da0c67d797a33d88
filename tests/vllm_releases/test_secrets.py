"""A secret in the connector's config reaches the connector, and nothing that a run writes."""

import json
import shlex

import pytest
import tomlkit

from kvconform.core.redaction import without_secrets

pytestmark = pytest.mark.vllm

EXTRA = {"folder": "{tmp}", "password": "hunter2", "url": "redis://me:s3cr3t-pw@kv1:6379"}
CONFIG = {
    "kv_connector": "QuotesItsConfig",
    "kv_connector_module_path": "everyday_connectors",
    "kv_connector_extra_config": EXTRA,
}
CASE = "{format: 1, suite: stores, actions: [submit: {request: A, tokens: 17}]}"


def test_only_secrets_are_removed():
    assert without_secrets({"api_keys": ["k"]}) == {"api_keys": ["REMOVED"]}
    config = {"stores": [{"api_key": "k", "key_prefix": "p", "max_token": 3}], "url": EXTRA["url"]}
    assert without_secrets(config) == {
        "stores": [{"api_key": "REMOVED", "key_prefix": "p", "max_token": 3}],
        "url": "redis://me:REMOVED@kv1:6379",
    }


def test_no_output_has_a_secret_and_a_replay_takes_it_from_the_settings(kvconform, user_folder):
    (user_folder / "case.yaml").write_text(CASE)
    flags = ["--vllm", "0.36.0", "--kv-transfer-config", json.dumps(CONFIG)]
    first = kvconform("replay", "case.yaml", *flags)
    [crash] = [finding for finding in first.report["findings"] if not finding["warning"]]
    assert "redis://me:REMOVED@kv1" in crash["message"]
    written = [path.read_text() for path in first.out.rglob("*") if path.is_file()]
    for text in (first.stdout, *written):
        assert "hunter2" not in text and "s3cr3t" not in text

    again = shlex.split(crash["replay"])[1:]
    refused = kvconform(*again)
    assert refused.status == 2 and "is REMOVED" in refused.stderr
    (user_folder / "kvconform.toml").write_text(tomlkit.dumps({"kv_transfer_config": CONFIG}))
    assert kvconform(*again).status == 1
