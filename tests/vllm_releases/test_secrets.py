"""A secret in the connector's config reaches the connector, and nothing that a run writes."""

import json
import re
import shlex

import pytest
import tomlkit

from kvconform.core.redaction import without_secrets

pytestmark = pytest.mark.vllm

EXTRA = {
    "folder": "{tmp}",
    "password": "hunter2",
    "ssh_key_data": "zq7",
    "url": "redis://me:s3cr3t-pw@kv1:6379",
}
CONFIG = {
    "kv_connector": "QuotesItsConfig",
    "kv_connector_module_path": "everyday_connectors",
    "kv_connector_extra_config": EXTRA,
}
CASE = "{format: 1, suite: stores, actions: [submit: {request: A, tokens: 17}]}"


@pytest.mark.parametrize(
    ("key", "value", "saved"),
    [
        ("api_keys", ["k"], ["REMOVED"]),
        ("ssh_key_data", "k", "REMOVED"),
        ("Authorization", "Bearer k", "REMOVED"),
        ("password", 123456, "REMOVED"),
        ("url", EXTRA["url"], "redis://me:REMOVED@kv1:6379"),
        ("url", "https://kv1/?db=2&access_token=k", "https://kv1/?db=2&access_token=REMOVED"),
        ("dsn", "Server=kv1;AccountKey=k==;Port=1", "Server=kv1;AccountKey=REMOVED;Port=1"),
        ("key_prefix", "p", "p"),
        ("max_keys", 3, 3),
        ("tokenizer", "gpt2", "gpt2"),
    ],
)
def test_only_secrets_are_removed(key, value, saved):
    assert without_secrets({"stores": [{key: value}]}) == {"stores": [{key: saved}]}


def test_no_output_has_a_secret_and_a_replay_takes_it_from_the_settings(
    kvconform, user_folder, monkeypatch
):
    monkeypatch.setenv("STORE_TOKEN", "from-the-ci")
    (user_folder / "case.yaml").write_text(CASE)
    flags = ["--vllm", "0.36.0", "--kv-transfer-config", json.dumps(CONFIG)]
    first = kvconform("replay", "case.yaml", *flags)
    [crash] = [finding for finding in first.report["findings"] if not finding["warning"]]
    assert "redis://me:REMOVED@kv1" in crash["message"]
    written = [path.read_text() for path in first.out.rglob("*") if path.is_file()]
    for text in (first.stdout, *written):
        assert not re.search("hunter2|s3cr3t|zq7|from-the-ci", text)
    assert any("my config is" in log.read_text() for log in first.out.glob("logs/*.log"))

    again = shlex.split(crash["replay"])[1:]
    refused = kvconform(*again)
    assert refused.status == 2 and "is REMOVED" in refused.stderr
    (user_folder / "kvconform.toml").write_text(tomlkit.dumps({"kv_transfer_config": CONFIG}))
    assert kvconform(*again).status == 1
