"""The names that programs written against a release rely on. This list only ever grows."""

import dataclasses
import pkgutil
import re
import typing
from pathlib import Path

import pytest

from kvconform import protocols
from kvconform.cases.actions import SUITES
from kvconform.cli import main
from kvconform.config import plugins
from kvconform.config.settings import Settings
from kvconform.rules import RULES

ROOT = Path(__file__).parents[1]
IMPORTS = """
    kvconform.protocols:Subject kvconform.protocols:CopyQueue kvconform.protocols:Engine
    kvconform.model:page_bytes kvconform.plugins:load_subject kvconform.trace:Granted
    kvconform_reference.faulty:VARIANTS kvconform.rules:Checker
    kvconform.stateful:LifecycleMachine kvconform.stateful:StoresMachine
    kvconform.stateful:QueueMachine kvconform.stateful:RingMachine"""
OF_A_REPLAY = "kv-transfer-config vllm device out strict watchdog"
OF_A_RUN = f"{OF_A_REPLAY} suite seconds examples seed search corpus shard no-cases cases baseline"
COMMANDS = {
    "run": OF_A_RUN,
    "replay": f"{OF_A_REPLAY} subject",
    "promote": "cases",
    "init": "kv-transfer-config vllm force",
    "doctor": OF_A_REPLAY,
    "baseline": f"{OF_A_RUN} link",
    "matrix": OF_A_RUN,
    "merge": "out",
    "schema": "",
    "demo": "out",
    "rules": "",
}
FILES = """
    ci/hardware ci/templates tests/subjects/rehearsal.py conformance/kvconform/cases/found_in_vllm
    adapters/kvconform_adapters/reference.py adapters/kvconform_adapters/vllm/compat.py
    adapters/kvconform_adapters/vllm/reference_connector.py"""
NAMES = {
    "fields of Subject": (
        [field.name for field in dataclasses.fields(protocols.Subject)],
        "name engine queue ring capabilities options claims keeps_state",
    ),
    "fields of Bench": ([f.name for f in dataclasses.fields(protocols.Bench)], "device model"),
    "capabilities": (
        typing.get_args(protocols.Capability),
        """hybrid window-only external-reset load-failure sync-load-failure host-tier state
        match-unit drafts ranks mla context-parallel prefill-decode""",
    ),
    "devices": (plugins.installed("devices"), "sim sim-npu cuda npu"),
    "subjects": (plugins.installed("subjects"), "reference vllm ascend"),
    "settings": (
        Settings.model_fields,
        OF_A_RUN.replace("-", "_")
        + " subject claims reset_hook fault_hook model env files service",
    ),
    "searches": (
        typing.get_args(Settings.model_fields["search"].annotation),
        "machine walker both",
    ),
    "suites": (SUITES, "lifecycle stores queue ring"),
    "actions": (
        {action for suite in SUITES.values() for action in suite.actions},
        """submit step wait abort reset fail_load fail_store evict damage restart hold release
        store load poll flush shutdown forward""",
    ),
    "set-up keys": (
        {key for suite in SUITES.values() for key in suite.setup.model_fields},
        """groups max_model_len spare_blocks host_blocks token_budget max_running chunk_limit
        async_scheduling priority on_load_failure layers kv_heads head_size dtype mla draft_tokens
        multi_module_draft ranks context_parallel match_unit blocks_per_chunk offload_decode lazy
        sync_load eviction retention disk_tier v1_runner single_decoder device_blocks block_size
        modules prefetch_step group_size num_in_group shapes""",
    ),
    "rules": (
        RULES,
        """device-portable lookup-shape roles-share-nothing one-release-per-request
        send-only-if-held recv-exactly-once failure-in-time refuses-late-submissions
        load-what-was-granted sync-load-before-use recv-after-data load-after-prior-access
        store-after-write source-kept-until-read publish-after-store slot-ownership
        honours-cache-opt-out keys-isolate-tenants store-only-valid-kv loaded-kv-correct
        no-crash-on-legal-input eventually-completes keeps-engine-awake lookup-repeatable
        no-leak-at-rest distinct-event-per-store no-over-synchronisation flush-drains-queue
        drains-at-shutdown stores-are-reachable tail-stored-once stores-are-reusable
        computed-is-stored prompt-release""",
    ),
}


def test_imports_and_files():
    assert all(map(pkgutil.resolve_name, IMPORTS.split()))
    assert [name for name in FILES.split() if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("kind", NAMES)
def test_names(kind):
    present, released = NAMES[kind]
    assert set(released.split()) <= set(present)


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_and_their_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    flags = re.findall(r"--([\w-]+)", capsys.readouterr().out)
    assert set(COMMANDS[command].split()) <= set(flags)


def test_pytests_flags(pytestconfig):
    for flag in OF_A_RUN.split():
        assert hasattr(pytestconfig.option, f"kvconform_{flag}".replace("-", "_"))
