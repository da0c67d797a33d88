"""Connectors that kvconform knows nothing of, the reference connector, and blame."""

import json
from pathlib import Path

import pytest

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.core.errors import UsageError
from kvconform.report import perfetto
from kvconform.report.diagram import Diagram
from kvconform.runner.doctor import examine
from kvconform_reference.faulty import VARIANTS

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("0.36.0")]
FOUND = files.BUNDLED / "found_in_vllm"


@pytest.fixture
def searched(session):
    def search(name, examples=30, **settings):
        config = {"kv_connector": name, "kv_connector_module_path": "toy_connectors"}
        # These connectors raise on an I/O error, and have one store for every model.
        settings = {"leave_out": ["io_error", "outage", "second_engine"]} | settings
        run = session(kv_transfer_config=config, vllm="0.36.0", examples=examples, **settings)
        run.run_all({})
        return run.report

    return search


def rules(report):
    return {(finding.rule, finding.warning) for finding in report.findings}


def test_a_connector_that_never_loads_is_inconclusive(searched):
    report = searched("NeverLoads", 10)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "never loaded anything" in report.inconclusive[0]


def test_a_correct_connector_passes_and_its_class_is_named(searched):
    report = searched("DictConnector", 60)
    assert (report.verdict, [f for f in report.findings if f.suspect != "engine"]) == ("pass", [])
    assert report.rules["sync-load-before-use"] == "held"
    assert report.loaded[0].startswith("toy_connectors.DictConnector from /")


def test_the_search_is_fitted_to_what_a_connector_takes(searched):
    report = searched("Picky", 20)
    assert (report.verdict, report.stats.loads > 0) == ("pass", True)
    notes = "\n".join(report.reasons("left out"))
    assert "block_size 16, on_load_failure fail" in notes
    assert "no hit came below 256 tokens" in notes
    assert "did not start in" not in notes


def test_threads_that_outlive_an_example_are_no_hang(searched):
    report = searched("SharesAPool", 10)
    assert (report.verdict, rules(report)) == ("pass", {("no-leak-at-rest", True)})
    assert "thread forgotten" in report.findings[0].message


def test_a_real_socket_between_two_threads_is_no_hang(searched):
    report = searched("AsksOverASocket", 4)
    assert (report.verdict, report.findings) == ("pass", [])


def test_cuda_ipc_is_pointed_to_a_gpu_at_once(session, searched):
    report = searched("SharesDeviceMemory")
    assert (report.verdict, report.stats.examples) == ("inconclusive", 0)
    assert "--device cuda" in report.inconclusive[0]


@pytest.mark.parametrize(
    "model",
    [
        {"kv_heads": 4, "head_size": 8, "layers": 3, "dtype": "bfloat16"},
        {"mla": True, "head_size": 8},
    ],
)
def test_the_model_config_agrees_with_the_cache(searched, model):
    report = searched("ReadsTheShape", 8, model=model)
    assert (report.verdict, report.findings) == ("pass", [])


def test_hooks_reset_the_store_and_make_loads_fail(searched):
    hooks = {"reset_hook": "toy_connectors:empty_the_store"}
    # In this suite no engine is restarted, over a store that would rightly be full.
    assert searched("NeedsAnEmptyStore", 6, suite="stores", **hooks).verdict == "pass"
    assert searched("HidesFailedLoads", 10, **hooks).verdict == "pass"
    hooks["fault_hook"] = "toy_connectors:fail_loads"
    report = searched("HidesFailedLoads", 100, suite="lifecycle", exitfirst=True, **hooks)
    assert rules(report) == {("loaded-kv-correct", False)}
    assert all("fail_load" in finding.needs for finding in report.findings)


@pytest.mark.parametrize(("name", "status"), [("DictConnector", 0), ("NeverLoads", 3)])
def test_the_doctor_wants_a_hit(session, name, status):
    config, said = {"kv_connector": name, "kv_connector_module_path": "toy_connectors"}, []
    assert examine(session(kv_transfer_config=config, vllm="0.36.0"), said.append) == status
    assert ("never hit" in said[-1]) == bool(status)


def test_the_reference_connector_passes(session):
    run = session(subject="vllm:reference", vllm="0.36.0", suite="stores", examples=40)
    run.run_all(files.load_folder(files.BUNDLED / "controls"))
    own = [finding for finding in run.report.findings if finding.suspect != "engine"]
    assert (run.report.verdict, own) == ("pass", [])


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        ("double-release", "abort-mid-load-released-twice"),
        ("frontier-as-horizon", "frontier-taken-for-prompt-end"),
        ("store-without-wait", "save-without-block-table"),
        ("swallowed-failure", "save-without-block-table"),
    ],
)
def test_a_faulty_variant_is_caught_under_real_vllm_and_blamed(session, variant, name):
    run = session(subject=f"vllm:reference:{variant}", vllm="0.36.0")
    path = files.BUNDLED / "founding" / f"{name}.yaml"
    run.run_case(path, files.load(path), optional=False)
    blamed = [(finding.rule, finding.suspect) for finding in run.report.findings]
    assert blamed == [(VARIANTS[variant].rule, "connector")]


@pytest.mark.xdist_group("0.30.0")
def test_a_fault_in_the_scheduler_is_blamed_on_the_engine(session):
    run = session(subject="vllm:OffloadingConnector", vllm="0.30.0")
    path = FOUND / "loaded-request-behind-one-that-cannot-fit.yaml"
    run.run_case(path, files.load(path), optional=False)
    assert [(f.rule, f.suspect) for f in run.report.findings] == [
        ("eventually-completes", "engine")
    ]


def run_inline(run, setup, actions):
    case = Case.model_validate(
        {"format": 1, "suite": "lifecycle", "setup": setup, "actions": actions}
    )
    return run.run_case(Path("inline.yaml"), case, optional=False)


def replayed(session, setup, *actions, subject="vllm:OffloadingConnector"):
    run = session(subject=subject, vllm="0.36.0")
    run_inline(run, {"max_model_len": 32, "spare_blocks": 0} | setup, actions)
    return run.report


def submit(request, tokens, **more):
    return {"submit": {"request": request, "tokens": tokens, **more}}


def test_the_engine_is_blamed_when_the_control_breaks_another_rule_first(session):
    """The victim reads a block that it never computed. The reference has stored it by then."""
    report = replayed(
        session,
        {"token_budget": 12, "chunk_limit": 6, "priority": True},
        submit("A", 26, priority=1),
        {"step": {}},
        submit("B", 12),
    )
    assert [(f.rule, f.suspect) for f in report.findings] == [("loaded-kv-correct", "engine")]


def test_a_prompt_that_finishes_at_once_need_not_be_stored_in_too_small_a_tier(session):
    report = replayed(
        session,
        {"host_blocks": 4, "chunk_limit": 5},
        submit("B", 1, prefix="A"),
        submit("C", 6, prefix="B"),
        submit("D", 17, prefix="C"),
        submit("E", 19, max_tokens=3, prefix="A"),
        submit("F", 4),
        submit("G", 29, prefix="D"),
    )
    assert report.stats.stores
    assert not report.findings


def test_the_control_loads_the_history_that_a_drafter_keeps_before_the_window(session):
    report = replayed(
        session,
        {
            "groups": [{"block_size": 4}, {"block_size": 4, "window": 5}],
            "spare_blocks": 2,
            "priority": True,
            "draft_tokens": 2,
            "multi_module_draft": True,
            "retention": True,
        },
        submit("B", 26, prefix="A"),
        submit("C", 22, prefix="A", priority=1),
        submit("D", 25, prefix="C"),
        subject="vllm:reference",
    )
    assert report.stats.loads
    assert not report.findings


def test_drafts_are_accepted_alike_though_each_run_has_tokens_of_its_own(session):
    config = {"kv_connector": "DictConnector", "kv_connector_module_path": "toy_connectors"}
    run = session(kv_transfer_config=config, vllm="0.36.0")
    actions = [submit("A", 5, max_tokens=40), submit("B", 9, max_tokens=40, prefix="A", shared=4)]
    steps = set()
    for _ in range(6):
        assert run_inline(run, {"draft_tokens": 3}, actions).verdict == "pass"
        steps.add(run.take_report().stats.steps)
    assert len(steps) == 1


@pytest.mark.slow
def test_the_matrix_names_the_first_good_release_and_survives_one_that_fails_to_load(
    kvconform, user_folder
):
    (user_folder / "broken" / "vllm").mkdir(parents=True)
    (user_folder / "broken" / "vllm" / "__init__.py").write_text(
        "raise ImportError('no such luck')"
    )
    (user_folder / "kvconform.toml").write_text('leave_out = ["reload", "fail_forward"]')
    run = kvconform("matrix", "vllm:prefetch", "--vllm", "broken,0.29..0.30", "--examples", 10)
    matrix = json.loads((run.out / "matrix.json").read_text())
    assert (run.status, list(matrix["releases"].values())) == (1, ["cannot load", "fail", "pass"])
    edges = {(row["first_bad"], row["first_good"]) for row in matrix["rows"] if row["first_bad"]}
    assert edges == {("0.29", "0.30")}
    assert "no such luck" in run.stdout


def test_a_release_on_which_nothing_ran_is_no_pass_in_the_matrix(kvconform):
    run = kvconform("matrix", "vllm:prefetch", "--vllm", "0.36.0", "--no-cases", "--seconds", 0)
    assert (run.status, "nothing was run" in run.stdout) == (3, True)


@pytest.mark.parametrize("module", ["toy_connectors", "vllm_lookalike"])
def test_a_fault_of_the_engine_never_fails_a_connector_whatever_its_package(session, module):
    config = {"kv_connector": "DictConnector", "kv_connector_module_path": module}
    run = session(kv_transfer_config=config, vllm="0.36.0")
    setup = {"max_model_len": 32, "spare_blocks": 0, "token_budget": 12, "chunk_limit": 6}
    actions = [submit("A", 26, priority=1), {"step": {}}, submit("B", 12)]
    run_inline(run, setup | {"priority": True}, actions)
    assert [(f.rule, f.suspect, f.warning) for f in run.report.findings] == [
        ("loaded-kv-correct", "engine", True)
    ]


def test_a_plug_in_within_a_connector_of_vllm_does_not_answer_for_the_engine(session):
    extra = {"spec_name": "CPUOffloadingSpec", "spec_module_path": "vllm_lookalike"}
    plugged = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    assert not session(kv_transfer_config=plugged, vllm="0.36.0").subject.answers_for_engine
    assert session(subject="vllm:OffloadingConnector", vllm="0.36.0").subject.answers_for_engine


def test_an_unknown_connector_is_answered_with_the_near_names(session):
    with pytest.raises(UsageError, match="the nearest names are OffloadingConnector"):
        session(subject="vllm:OfloadingConnector", vllm="0.36.0").subject  # noqa: B018


def test_a_fork_in_a_slot_of_the_last_rank_is_no_store_twice(session, tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "{format: 1, suite: lifecycle, setup: {mla: true, ranks: 2, context_parallel: true,"
        " chunk_limit: 5}, actions: [submit: {request: A, tokens: 16},"
        " submit: {request: B, tokens: 16, prefix: A, shared: 15}]}"
    )
    run = session(subject="vllm:OffloadingConnector", vllm="0.36.0")
    assert run.run_case(path, files.load(path), optional=False).verdict == "pass"
    assert run.report.rules["stores-are-reachable"] == "held"


def finding_of(session, name):
    run, path = (
        session(subject="vllm:OffloadingConnector", vllm="0.35.0", worker="real"),
        FOUND / name,
    )
    run.run_case(path, files.load(path), optional=False)
    [finding] = run.report.findings
    return finding


@pytest.mark.xdist_group("0.35.0")
def test_the_handler_of_a_fault_is_named_and_the_bad_store_is_marked(session, tmp_path):
    finding = finding_of(session, "external-reset-under-running-request.yaml")
    assert finding.lines[0].functions[:2] == ["_reset_cache", "reset_cache"]
    marks = perfetto.loads((tmp_path / finding.trace).read_text()).marks
    marked = [mark.text.split()[0] for mark in marks if mark.conflicts]
    assert "store" in marked and "load" not in marked


@pytest.mark.xdist_group("0.35.0")
def test_a_hook_that_the_runner_calls_too_late_points_at_the_runner_and_still_fails(session):
    finding = finding_of(session, "zeroed-under-a-store-with-a-step-in-flight.yaml")
    assert (finding.suspect, finding.fails) == ("engine", True)
    assert "model_runner.py" in finding.lines[-1].site
    assert "handle_preemptions only on line" in finding.suspect_reason


@pytest.mark.xdist_group("0.35.0")
@pytest.mark.parametrize(
    ("name", "evidence"),
    [
        ("chunk-cut-to-nothing.yaml", "a budget of 12 tokens"),
        ("stage-has-fewer-host-blocks.yaml", "in submit_store"),
    ],
)
def test_a_hang_says_what_is_left_and_a_swallowed_crash_has_its_stack(session, name, evidence):
    assert evidence in finding_of(session, name).evidence


@pytest.mark.xdist_group("0.35.0")
def test_a_long_race_keeps_the_steps_and_lines_that_decided_it(session, tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "{format: 1, suite: lifecycle, setup: {spare_blocks: 0, ranks: 2,"
        " groups: [{block_size: 8}, {block_size: 8, state: true}]}, actions: [hold: {role: store},"
        " submit: {request: A, tokens: 11, max_tokens: 110}, step: {times: 90},"
        " submit: {request: B, tokens: 27, max_tokens: 7}, step: {times: 15}]}"
    )
    run = session(subject="vllm:OffloadingConnector", vllm="0.35.0")
    run.run_case(path, files.load(path), optional=False)
    [finding] = run.report.findings
    lines = {line.role: line.functions for line in finding.lines}
    assert "handle_preemptions" in lines["a store copy launched"]
    assert "allocate_slots" in lines["block handed out again"] and "block freed" in lines
    diagram = Diagram.of(perfetto.loads((tmp_path / finding.trace).read_text()))
    leading = [box.label.split()[0] for box in diagram.boxes.values() if box.mark.leads_to_conflict]
    assert sorted(leading) == ["free", "hand", "launch", "launch"]
    assert any(lane.endswith("rank 1") for lane in diagram.columns)
    assert diagram.bands[-1].owners != "nobody"
