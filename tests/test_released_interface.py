"""The names that programs written against a release rely on. This list only ever grows."""

import dataclasses
import pkgutil
import re
import typing
from pathlib import Path

import pytest

from kvconform import protocols, trace
from kvconform.cases.actions import SUITES
from kvconform.cli import main
from kvconform.config import plugins
from kvconform.config.model_shape import ModelShape
from kvconform.config.settings import Settings
from kvconform.results.report import Finding, Report
from kvconform.rules import RULES
from kvconform.stateful import LifecycleMachine

ROOT = Path(__file__).parents[1]
IMPORTS = """
    kvconform.protocols:Subject kvconform.protocols:CopyQueue kvconform.protocols:Engine
    kvconform.model:page_bytes kvconform.plugins:load_subject kvconform.trace:Granted
    kvconform_reference.faulty:VARIANTS kvconform.rules:Checker
    kvconform.stateful:LifecycleMachine kvconform.stateful:StoresMachine
    kvconform.stateful:QueueMachine kvconform.stateful:RingMachine"""
OF_A_REPLAY = "kv-transfer-config vllm device out strict watchdog worker serve against"
OF_A_RUN = f"{OF_A_REPLAY} suite seconds examples seed search corpus shard no-cases cases baseline"
COMMANDS = {
    "run": OF_A_RUN,
    "replay": f"{OF_A_REPLAY} subject pdb reduce",
    "promote": "cases",
    "init": "kv-transfer-config serve vllm force",
    "doctor": OF_A_REPLAY.removesuffix(" against"),
    "fetch": "kv-transfer-config vllm against",
    "baseline": f"{OF_A_RUN} link",
    "matrix": OF_A_RUN,
    "merge": "out verbose",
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
        protocols.CAPABILITIES,
        """hybrid window-only external-reset load-failure sync-load-failure host-tier state
        match-unit drafts ranks mla context-parallel prefill-decode engines thread-switches
        multimodal hybrid-mla chunked-local circular indexer quantised kernel-blocks stages
        streaming pause kill""",
    ),
    "devices": (plugins.installed("devices"), "sim sim-npu cuda npu"),
    "subjects": (plugins.installed("subjects"), "reference vllm ascend"),
    "settings": (
        Settings.model_fields,
        OF_A_RUN.replace("-", "_")
        + " subject claims reset_hook fault_hook model env files service checks capabilities lossy"
        + " leave_out twins renamed scratch_store",
    ),
    "searches": (
        typing.get_args(Settings.model_fields["search"].annotation),
        "machine walker both",
    ),
    "suites": (SUITES, "lifecycle stores queue ring"),
    "actions": (
        {action for suite in SUITES.values() for action in suite.actions},
        """submit step wait abort reset fail_load fail_store evict damage restart hold release
        store load poll flush shutdown forward kill append pause sleep resume stall disconnect""",
    ),
    "set-up keys": (
        {key for suite in SUITES.values() for key in suite.setup.model_fields},
        """groups max_model_len spare_blocks host_blocks token_budget max_running chunk_limit
        async_scheduling priority on_load_failure layers kv_heads head_size dtype mla draft_tokens
        multi_module_draft ranks context_parallel match_unit blocks_per_chunk offload_decode lazy
        sync_load eviction retention disk_tier v1_runner single_decoder device_blocks block_size
        modules prefetch_step group_size num_in_group shapes engines thread_switches indexer_bytes
        quantised kernel_block_size multimodal stages store_trigger full_graphs head_major""",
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
        computed-is-stored prompt-release loads-succeed async-copies-are-pinned matches-local-hits
        evicts-least-recent no-worse-than-the-base""",
    ),
    "names in leave_out": (
        Settings.model_json_schema()["properties"]["leave_out"]["items"]["enum"],
        """async_scheduling priority offload_decode lazy sync_load retention disk_tier v1_runner
        single_decoder full_graphs head_major thread_switches multimodal mla draft_tokens
        multi_module_draft context_parallel match_unit indexer_bytes quantised
        kernel_block_size chunk_limit eviction store_trigger on_load_failure blocks_per_chunk
        ranks kv_heads engines stages window state attention_chunk circular salt adapter image
        skips_cache stops streams abort fail_load fail_store evict damage restart kill pause
        sleep stall disconnect hybrid window-only prefill-decode hybrid-mla host-tier queue""",
    ),
    "keys under [model]": (
        ModelShape.model_fields,
        """config layers kv_heads head_size dtype mla indexer_bytes quantised kernel_block_size
        multimodal ranks stages block_size""",
    ),
    "fields of a report": (
        Report.model_fields,
        """format subject loaded vllm device device_details seed shards suites against findings
        violations suppressed exemptions logged_errors not_checked notes comparison fixed
        changed cases stats coverage reach rules""",
    ),
    "fields of a finding": (
        Finding.model_fields,
        """rule consequence warning where message evidence subject case trace scaled_case
        departures title actions setup steps origin found_after_s known replay detail latent
        needs features pressure workload lines logged_errors reduced suspect rate baselined
        preexisting new link others cause serve_line suspect_reason""",
    ),
    "methods of LifecycleMachine": (
        dir(LifecycleMachine),
        """requests start submit stream_more_input step abort reset offload hold release view call
        reset_both_tiers fail_next_load fail_next_store lose_objects restart kill_and_restart
        pause_and_resume wait stall_one_side disconnect tail_stored_once the_other_rules_hold""",
    ),
    "events": (
        dir(trace),
        """Submitted Preempted CacheReset StepEnded LookedUp Granted MetadataBuilt Finished Reported
        Stored Loaded Rested AuditBegan ShutDown""",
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
