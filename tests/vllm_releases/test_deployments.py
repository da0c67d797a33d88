"""A `vllm serve` line is read by vLLM, and the run has what the line has and nothing else."""

import json

import pytest

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.core.errors import UsageError
from kvconform.core.features import features_of
from kvconform.report.text import describe_finding
from kvconform.runner.corpus_file import CorpusFile
from kvconform.runner.doctor import examine

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("0.35.0")]

MODELS = {
    "llama": {"model_type": "llama", "num_key_value_heads": 2, "num_hidden_layers": 2},
    "hybrid": {"model_type": "qwen3_next", "num_hidden_layers": 4},
    "windows": {"model_type": "gemma4_text", "num_hidden_layers": 6},
}
MODELS["fp8"] = MODELS["llama"] | {
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "FP8",
        "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
    }
}
EXTRA = "kv_connector_extra_config"
OFFLOADS = "--kv-offloading-size 64"
NIXL = "--kv-transfer-config.kv_connector NixlConnector --kv-transfer-config.kv_role"
RACE = [p for p in files.BUNDLED.rglob("*.yaml") if "under-a-store" in p.stem]


@pytest.fixture
def deployed(session, tmp_path):
    for name, config in MODELS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))

    def with_lines(*lines, before="", **settings):
        serve = [f"{before} vllm serve {tmp_path}/{line}" for line in lines]
        return session(**{"vllm": "0.35.0", "worker": "auto", "serve": serve} | settings)

    return with_lines


def advisory(run, paths=RACE):
    run.run_all({path: files.load(path) for path in paths})
    return run.report


def test_a_known_race_is_named_with_a_workaround_that_removes_it(deployed):
    line = f"hybrid -tp 2 {OFFLOADS}"
    finding = next(f for f in advisory(deployed(line, seconds=0)).findings if f.fails)
    assert (finding.rule, finding.cause.fixed_in) == ("source-kept-until-read", "0.36")
    assert f"workaround: add {finding.cause.workaround}" in describe_finding(finding)
    assert "--tensor-parallel-size 2 --async-scheduling" in finding.serve_line
    report = advisory(deployed(f"{line} {finding.cause.workaround}", seconds=0))
    assert report.verdict == "pass"
    assert sum(case.verdict == "pass" for case in report.cases) == len(RACE)


def test_a_found_case_fails_without_the_line_too(deployed, session, tmp_path):
    report = advisory(deployed(f"hybrid -tp 2 {OFFLOADS}", seconds=0))
    case = files.load(path := tmp_path / report.findings[0].case)
    run = session(subject=case.subject, vllm="0.35.0", worker="auto")
    assert (case.setup["ranks"], run.run_case(path, case, optional=False).verdict) == (2, "fail")


def test_no_case_and_no_example_has_what_the_line_has_off(deployed, tmp_path):
    flags = "--scheduling-policy priority --long-prefill-token-threshold 512 --enforce-eager"
    run = deployed(f"llama {OFFLOADS} {flags}", examples=6, search="walker", corpus=tmp_path)
    names = ("promotions-evict-each-other", "external-reset-twice", "zeroed-under-a-store")
    report = advisory(run, [next(files.BUNDLED.rglob(f"{name}.yaml")) for name in names])
    assert [case.reason.partition(",")[0] for case in report.cases] == [
        "it needs disk_tier",
        "it needs external reset",
        "it needs state or indexer_bytes",
    ]
    kept = [entry.case["setup"] for entry in CorpusFile(run.settings).read("lifecycle")]
    varied = {features_of(setup) | {"retention"} for setup in kept}  # an option's default
    has = {
        "priority",
        "chunk_limit",
        "async_scheduling",
        "on_load_failure",
        "kv_heads",
        "retention",
    }
    assert varied == {frozenset(has)} == {frozenset(run.subject.always_on)}


def test_the_doctor_says_what_is_kept_shrunk_and_not_modelled(deployed, tmp_path):
    (tmp_path / "flags.yaml").write_text("tensor-parallel-size: 4\ndata-parallel-size: 2\n")
    line = f"fp8 --config {tmp_path}/flags.yaml --kv_offloading_size=1 --watermark 0.1"
    run, said = deployed(line, before="VLLM_USE_SIMPLE_KV_OFFLOAD=1"), []
    assert examine(run, said.append) == 3
    shape = run.subject.space.model.shape
    assert (shape["ranks"], shape["head_replicas"], shape["cache_dtype"]) == (4, 2, "fp8_e4m3")
    for start, text in {
        "kept": "vllm:SimpleCPUOffloadConnector, tensor parallelism of 4",
        "shrunk": "each tier",
        "note": "--data-parallel-size",
        "PROBLEM": "--watermark",
    }.items():
        assert any(line.startswith(start) and text in line for line in said), start


def test_two_lines_are_a_pair_whose_engines_may_differ(deployed):
    run = deployed(
        f"llama -tp 2 {NIXL} kv_consumer --no-enable-prefix-caching",
        f"llama {NIXL} kv_producer --enforce-eager",
    )
    keys = run.settings.deployment.keys
    assert keys["single_prefiller"]
    assert keys["prefill_engine"] == {"full_graphs": False, "no_prefix_caching": False}
    assert examine(run, print) == 0


def test_a_pair_whose_caches_differ_cannot_pass(deployed):
    run = deployed(f"llama {NIXL} kv_producer", f"llama -tp 2 {NIXL} kv_consumer --block-size 128")
    assert "caches differ" in run.subject.unmodelled[0]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("llama", "nothing to test"),
        (f"llama {OFFLOADS} --kv-offloading-sise 2", "unrecognized arguments"),
        (f"llama {OFFLOADS} -tp 3", "divisible"),
        (f"absent {OFFLOADS}", "cannot get the config"),
    ],
)
def test_a_line_that_cannot_be_tested_is_wrong_usage(deployed, line, said):
    with pytest.raises(UsageError, match=said):
        deployed(line)


def test_a_connector_that_may_need_a_process_for_each_rank_gets_no_finding(deployed):
    config = {"kv_connector": "OneForEachProcess", "kv_connector_module_path": "layout_connectors"}
    config |= {"kv_role": "kv_both", EXTRA: {"cpu_bytes_to_use": 1 << 20}}
    run = deployed(f"llama -tp 2 --kv-transfer-config '{json.dumps(config)}'", examples=20)
    run.search("stores")
    assert (run.report.verdict, run.report.findings) == ("inconclusive", [])
    assert "share one process" in run.report.inconclusive[0]


@pytest.mark.parametrize("more", [{}, {"enable_kv_events": False}], ids=["plain", "with options"])
def test_a_disk_tier_runs_and_leaves_the_servers_folder_alone(deployed, tmp_path, more):
    tier = {"type": "fs", "root_dir": str(tmp_path / "kv")} | more
    extra = {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [tier]}
    config = json.dumps({EXTRA: extra})
    run = deployed(f"llama {OFFLOADS} --kv-transfer-config '{config}'")
    assert examine(run, print) == 0
    assert ("disk_tier" in run.subject.always_on, (tmp_path / "kv").exists()) == (not more, False)


def test_remote_code_is_never_run(deployed, tmp_path):
    code = {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "llama" / "config.json").write_text(json.dumps(code))
    (tmp_path / "llama" / "code.py").write_text(f"open('{tmp_path}/ran', 'w')")
    with pytest.raises(UsageError, match="remote code"):
        deployed(f"llama {OFFLOADS} --trust-remote-code")
    assert not (tmp_path / "ran").exists()


def test_a_line_that_offloads_weights_pins_the_ring(deployed):
    run = deployed("llama --offload-group-size 3 --offload-prefetch-step 2", examples=3)
    run.search("ring")
    assert (run.subject.space.pinned["group_size"], run.report.verdict) == (3, "pass")


def test_a_line_with_cpu_offload_gb_tests_the_uva_offloader(deployed):
    run = deployed("llama --cpu-offload-gb 4", examples=6)
    run.search("ring")
    assert (run.subject.name, run.report.verdict) == ("vllm:uva", "pass")


@pytest.mark.slow
def test_groups_keep_their_own_heads_and_block_sizes(deployed):
    run = deployed(f"windows {OFFLOADS}")
    sizes = {group.kind: group.block_size for group in run.subject.space.model.groups}
    assert sizes["window"] == 2 * sizes["full"]
    assert examine(run, print) == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"device": "sim-npu", "kv_transfer_config": {"kv_connector": "OffloadingConnector"}},
        {
            "kv_transfer_config": {
                "kv_connector": "SimpleCPUOffloadConnector",
                EXTRA: {
                    "kv_offload_backend": "disk",
                    "disk_path": "{tmp}/kv",
                },
            }
        },
    ],
    ids=["on Ascend", "with the default disk"],
)
@pytest.mark.slow
def test_a_config_as_people_write_it_stores_and_loads(session, settings):
    run = session(vllm="0.35.0", **settings)
    assert examine(run, print) == 0
    assert ("vllm_ascend" in run.subject.loaded[0]) == ("device" in settings)


WINDOW = {"block_size": 4, "window": 8}
SMALL_STATES = [{"block_size": 8}, {"block_size": 4, "state": True}]
LAYOUTS = {
    "fp8": {"cache_dtype": "fp8"},
    "replicated heads": {"ranks": 2, "head_replicas": 2},
    "packed": {"head_size": 24, "block_major": True, "groups": [{}, WINDOW | {"head_size": 8}]},
    "padded": {"head_size": 24, "groups": [{}, WINDOW | {"head_size": 16}]},
    "values of another size": {"groups": [{"head_size": 12, "value_head_size": 8}]},
    "small states": {"groups": SMALL_STATES},
    "sharded": {"groups": SMALL_STATES, "ranks": 2, "mla": True, "context_parallel": True},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_kv_of_each_layout_is_checked(session, tmp_path, name):
    actions = [{"submit": {"request": "A", "tokens": 25, "max_tokens": 3}}]
    case = Case(format=1, suite="lifecycle", setup=LAYOUTS[name], actions=actions)
    right = session(subject="vllm:OffloadingConnector", vllm="0.35.0", worker="auto")
    assert right.run_case(tmp_path, case, optional=False).verdict == "pass"
    assert right.report.stats.loads
    config = {"kv_connector": "LosesALayer", "kv_connector_module_path": "layout_connectors"}
    config[EXTRA] = {"cpu_bytes_to_use": 1 << 20}
    model = {"ranks": LAYOUTS[name].get("ranks", 1)}
    wrong = session(kv_transfer_config=config, vllm="0.35.0", worker="auto", model=model)
    wrong.run_case(tmp_path, case, optional=False)
    assert "corruption" in [finding.consequence for finding in wrong.report.findings]
