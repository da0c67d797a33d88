"""Mooncake's clients listen on every interface, so all this runs where there is only loopback."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kvconform_adapters.vllm import releases

pytestmark = pytest.mark.vllm
MANUAL = Path(__file__).parents[2] / "docs" / "guides" / "connector.md"
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


@pytest.fixture
def isolated(user_folder):
    if subprocess.run([*ISOLATED, "true"], check=False).returncode:
        pytest.skip("needs unshare, ip and the right to make a network namespace")

    def run(*arguments):
        command = [*ISOLATED, sys.executable, "-m", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.fixture
def mooncake_master(user_folder, monkeypatch):
    """The settings that the manual gives."""
    package = releases.packages("mooncake-transfer-engine-non-cuda==0.3.13.post1")
    releases.import_paths("0.36.0")  # while there is a network
    monkeypatch.setenv("PYTHONPATH", str(package), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(package / "bin"), prepend=os.pathsep)
    blocks = re.findall(r"```toml\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (user_folder / "kvconform.toml").write_text(next(b for b in blocks if "mooncake_master" in b))


def checked_loads(folder):
    report = json.loads((folder / "kvconform-out" / "report.json").read_text())
    assert report["rules"]["loaded-kv-correct"] == "held"
    assert list((folder / "kvconform-out" / "logs").iterdir())
    assert not any("embedded" in note for note in report["notes"])
    return report["stats"]["loads"]


@pytest.mark.slow
def test_the_embedded_store_answers_as_the_real_one(mooncake_master, isolated):
    answers = json.loads(isolated("call_in_child", "mooncake_contract:answers"))
    assert answers["embedded"] == answers["real"]


@pytest.mark.slow
def test_the_embedded_transfer_engine_answers_as_mooncakes(mooncake_master, isolated, user_folder):
    (user_folder / "kvconform.toml").write_text('subject = "vllm:prefetch"\nvllm = "0.36.0"')
    answers = json.loads(isolated("call_in_child", "mooncake_contract:transfer_answers"))
    assert answers["embedded"] == answers["real"]


def test_the_embedded_transport_answers_as_nixl(isolated, user_folder, monkeypatch):
    releases.import_paths("0.36.0")  # while there is a network
    package = releases.packages("nixl==1.5.2", "nixl-cu12==1.5.2")
    monkeypatch.setenv("PYTHONPATH", str(package), prepend=os.pathsep)
    (user_folder / "kvconform.toml").write_text(
        'subject = "vllm:prefetch"\nenv = { UCX_TLS = "tcp", UCX_NET_DEVICES = "lo" }'
    )
    answers = json.loads(isolated("call_in_child", "nixl_contract:answers"))
    assert answers["embedded"] == answers["real"]


@pytest.mark.slow
def test_mooncake_loads_through_its_master(mooncake_master, isolated, user_folder):
    isolated("kvconform", "run", "--vllm=0.36.0", "--no-cases", "--suite=stores", "--examples=4")
    assert checked_loads(user_folder) > 0


@pytest.mark.slow
def test_lmcache_loads_through_its_server(isolated, user_folder):
    releases.import_paths("0.33.0", "vllm:LMCacheMPConnector")  # while there is a network
    (user_folder / "hit.yaml").write_text(
        "{format: 1, suite: stores, actions: [submit: {request: A, tokens: 50}]}"
    )
    isolated(
        "kvconform", "replay", "hit.yaml", "--subject=vllm:LMCacheMPConnector", "--vllm=0.33.0"
    )
    assert checked_loads(user_folder) > 0
