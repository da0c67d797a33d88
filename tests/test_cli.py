import json
import shlex
import signal
import subprocess
import sys

import pytest

from kvconform import cli
from kvconform.rules import RULES

RING = "format: 1\nsuite: ring\nsetup: {modules: 3, prefetch_step: 2}\nactions: [forward]\n"
SEARCH_RING = ("--suite", "ring", "--no-cases", "--examples", 30)


def test_the_reference_passes_and_the_report_has_its_fields(kvconform):
    run = kvconform("run", "--examples", 40)
    report = run.report
    assert (run.status, report["format"], report["verdict"], report["findings"]) == (
        0,
        1,
        "pass",
        [],
    )
    assert report["stats"]["examples"] == 40
    assert min(report["stats"][key] for key in ("steps", "loads", "stores", "search_cpu_s")) > 0
    assert "pass" in {case["verdict"] for case in report["cases"]}


def test_a_finding_is_replayed_promoted_and_then_runs_as_a_case(kvconform):
    found = kvconform("run", "reference:wrapping-ring", *SEARCH_RING)
    [finding] = found.report["findings"]
    assert found.status == 1
    assert "FAIL slot-ownership (corruption)" in found.stdout
    assert (finding["origin"], finding["actions"], finding["warning"]) == ("search", 1, False)
    assert finding["where"] == "kvconform_reference/prefetch_ring.py:refill"

    replayed = kvconform(*shlex.split(finding["replay"])[1:])
    assert (replayed.status, replayed.report["findings"][0]["message"]) == (1, finding["message"])
    case = found.out / finding["case"]
    assert kvconform("replay", case, "--subject", "reference").status == 0

    assert kvconform("promote", case).status == 0
    rerun = kvconform("run", "reference:wrapping-ring", "--suite", "ring", "--examples", 0)
    assert {
        "file": f"kvconform_cases/{case.name}",
        "verdict": "fail",
        "reason": "it breaks slot-ownership",
        "baselined": False,
        "fails_on_base": [],
    } in rerun.report["cases"]
    assert {finding["origin"] for finding in rerun.report["findings"]} == {"case"}


@pytest.mark.slow
def test_a_seed_gives_the_same_findings(kvconform):
    def cases():
        run = kvconform(
            "run",
            "reference:no-flush",
            "--suite",
            "lifecycle",
            "--no-cases",
            "--examples",
            30,
            "--seed",
            1,
        )
        return [f["case"] for f in run.report["findings"]], run.report["stats"]["steps"]

    assert cases() == cases()


@pytest.mark.parametrize(
    ("actions", "reason"),
    [
        ("[{abort: {request: A}}]", "`abort A` was skipped"),
        ("[{hold: {role: load}}, step]", "hold load held nothing back"),
    ],
)
def test_a_replay_that_did_not_happen_as_written_is_inconclusive(
    kvconform, tmp_path, actions, reason
):
    (tmp_path / "case.yaml").write_text(f"format: 1\nsuite: lifecycle\nactions: {actions}")
    run = kvconform("replay", "case.yaml")
    assert (run.status, run.report["verdict"]) == (3, "inconclusive")
    assert reason in run.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --seconds soon", "--seconds: Input should be a valid number"),
        ("run --seconds 1 --examples 1", "either seconds or examples"),
        ("run --suite rings", "did you mean 'ring'"),
        ("run --device tpu", "there is no device 'tpu'"),
        ("run --shard 3/2", "expected I/N"),
        ("run -n many", "expected auto, or a number"),
        ("merge absent", "absent: No such file"),
        ("run --kv-transfer-config {", "not valid JSON"),
        ("run --kv-transfer-config @absent.json", "absent.json: No such file"),
        ("run vllm:prefetch --vllm nowhere", "neither a version nor a folder"),
        ("run --cases absent", "no such folder"),
        ("run refrence", "did you mean 'reference'"),
        ("run absent.module:factory", "No module named 'absent'"),
        ("run misbehaving:blocks --suite queue", "has no queue suite"),
        ("replay absent.yaml", "absent.yaml: No such file"),
    ],
)
def test_wrong_usage_exits_2(kvconform, arguments, message):
    run = kvconform(*arguments.split())
    assert run.status == 2
    assert message in run.stderr


def test_a_module_that_only_the_case_names_is_not_imported(kvconform, tmp_path):
    (tmp_path / "case.yaml").write_text(RING + "subject: misbehaving:leaves_a_mark\n")
    assert kvconform("replay", "case.yaml").status == 2
    assert not (tmp_path / "imported").exists()
    assert kvconform("replay", "case.yaml", "--subject", "misbehaving:leaves_a_mark").status == 0
    assert (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("subject", "rule", "where", "shown"),
    [
        ("blocks", "eventually-completes", "_block_natively", "in _block_natively"),
        ("deadlocks", "eventually-completes", "layer", "thread engine waits in Event.wait"),
        ("segfaults", "no-crash-on-legal-input", "<lambda>", "Segmentation fault"),
        ("exits", "no-crash-on-legal-input", None, "exit status 7"),
        ("shouts", "no-crash-on-legal-input", "_shout", r"\x1b[2Jgone"),
    ],
)
def test_a_hang_or_a_death_becomes_a_case(kvconform, subject, rule, where, shown):
    run = kvconform("run", f"misbehaving:{subject}", *SEARCH_RING, "--watchdog", 5)
    [finding] = run.report["findings"]
    assert (run.status, finding["rule"]) == (1, rule)
    assert where is None or finding["where"] == f"misbehaving.py:{where}"
    assert "forward" in (run.out / finding["case"]).read_text()
    assert shown in run.stdout
    assert "\x1b" not in run.stdout


def test_an_unmodelled_call_is_inconclusive_even_if_the_subject_catches_it(kvconform):
    run = kvconform("run", "misbehaving:captures_a_graph", *SEARCH_RING)
    assert (run.status, run.report["findings"]) == (3, [])
    assert "does not model torch.cuda.CUDAGraph (at misbehaving.py:" in run.stdout


def test_an_error_in_kvconform_itself_is_no_finding(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("HYPOTHESIS_STORAGE_DIRECTORY", str(tmp_path))
    monkeypatch.setattr("kvconform.cli.commands.run", lambda *arguments: 1 / 0)
    assert cli.main(["run"]) == 3
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_ctrl_c_keeps_the_findings_so_far(user_folder):
    command = [sys.executable, "-m", "kvconform", "run", "reference:wrapping-ring"]
    with subprocess.Popen(
        [*command, "--suite", "ring", "--no-cases", "--seconds", "600"],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stdout if line.startswith("found "))
        process.send_signal(signal.SIGINT)
        assert "interrupted" in process.stdout.read()
    report = json.loads((user_folder / "kvconform-out" / "report.json").read_text())
    assert process.returncode == 1
    assert (user_folder / "kvconform-out" / report["findings"][0]["case"]).exists()


def test_the_demo_catches_five_bugs(kvconform):
    run = kvconform("demo")
    assert (run.status, run.stdout.count("\nFAIL ")) == (0, 5)


def test_rules_lists_each_rule(kvconform):
    names = [line.split()[0] for line in kvconform("rules").stdout.splitlines() if line[0] != " "]
    assert names == list(RULES)


def test_rules_explains_one_with_its_hooks_and_suggests_a_name(kvconform):
    explained = kvconform("rules", "keeps-engine-awake").stdout
    assert "Hooks: `has_pending_push_work`" in explained and "Right:" in explained
    misspelt = kvconform("rules", "keeps-engine-awak")
    assert (misspelt.status, "did you mean 'keeps-engine-awake'" in misspelt.stderr) == (2, True)


def test_only_a_new_output_folder_is_hidden_from_git(kvconform, user_folder):
    subprocess.run(["git", "init", "--quiet"], check=True)
    (user_folder / "mine").mkdir()
    for out in ("new", "mine"):
        kvconform("run", "--suite=ring", "--seconds=0", "--out", out)
    status = subprocess.run(
        ["git", "status", "--short"], capture_output=True, text=True, check=True
    )
    assert status.stdout == "?? mine/\n"


def test_fetch_needs_a_release(kvconform):
    finished = kvconform("fetch")
    assert (finished.status, "--vllm" in finished.stderr) == (2, True)


@pytest.mark.vllm
def test_after_fetch_a_run_needs_no_index(kvconform, monkeypatch, user_folder):
    assert kvconform("fetch", "--vllm", "0.36.0").status == 0
    monkeypatch.setenv("UV_OFFLINE", "1")
    (user_folder / "kvconform.toml").write_text('leave_out = ["reload", "fail_forward"]')
    assert kvconform("run", "vllm:prefetch", "--vllm", "0.36.0", "--examples", "1").status == 0
