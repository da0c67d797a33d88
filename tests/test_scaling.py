"""Workers, shards, and the cases that one search keeps for the next."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import execnet.script
import pytest

from kvconform.config.settings import Settings
from kvconform.core.errors import UsageError
from kvconform.runner.budget import Budget
from kvconform.runner.corpus_file import CorpusFile
from kvconform.runner.session import Session

FAULTY_RING = ("reference:wrapping-ring", "--suite=ring", "--no-cases")


def test_workers_share_the_examples_and_report_a_bug_once(kvconform):
    run = kvconform("run", *FAULTY_RING, "--examples=60", "-n", 2)
    [finding] = run.report["findings"]
    assert (run.status, run.report["stats"]["examples"]) == (1, 60)
    assert run.stdout.count("FAIL slot-ownership") == 1
    saved = {f"cases/{path.name}" for path in (run.out / "cases").glob("*.yaml")}
    assert saved == {f["case"] for f in (finding, *finding["others"])}


def test_a_subject_that_no_worker_can_load_is_wrong_usage(kvconform):
    run = kvconform("run", "absent.module:factory", "-n", 2)
    assert (run.status, "No module named 'absent'" in run.stderr) == (2, True)


def kept_by(supervisor, folder, worker=(1, 1), **changes):
    settings = Settings(out=folder, corpus=folder, search="walker", suite="stores", **changes)
    Session(settings, supervisor).search("stores", worker=worker)
    return [json.dumps(kept.case) for kept in CorpusFile(settings).read("stores")]


def test_workers_and_shards_search_different_ground(supervisor, tmp_path):
    grounds = [
        kept_by(supervisor, tmp_path / "first", (1, 2), examples=8),
        kept_by(supervisor, tmp_path / "second", (2, 2), examples=8),
        kept_by(supervisor, tmp_path / "shard", examples=4, shard="2/2"),
    ]
    assert all(grounds) and len(set().union(*grounds)) == sum(map(len, grounds))
    assert kept_by(supervisor, tmp_path / "again", (1, 2), examples=8) == grounds[0]


def test_a_search_goes_on_from_the_cases_that_the_last_one_kept(supervisor, tmp_path):
    first = kept_by(supervisor, tmp_path, examples=10)
    both = kept_by(supervisor, tmp_path, examples=10)
    assert both[: len(first)] == first
    assert len(first) < len(set(both)) == len(both)

    [path] = tmp_path.glob("*.jsonl")
    path.write_text(path.read_text().replace('"format":1', '"format":2', 1))
    with pytest.raises(UsageError, match=r"jsonl:1: format: format 2 is not known"):
        kept_by(supervisor, tmp_path, examples=1)


def test_a_timed_search_gives_every_part_an_early_turn_and_spends_what_it_was_given():
    suites = ["lifecycle", "stores", "queue"]
    budget, turns = Budget(Settings(seconds=100), suites, suites, (1, 1)), []
    for turn in budget.turns():
        budget.spend(turn.part, turn.seconds + 0.01, 1)
        turns.append(turn)
    assert len({turn.part for turn in turns[:6]}) == 6
    assert sum(turn.seconds for turn in turns[:6]) == pytest.approx(2)
    assert sum(turn.seconds for turn in turns) == pytest.approx(100, abs=0.5)


def test_shards_merge_and_a_missing_one_is_no_pass(kvconform):
    for shard in (1, 2):
        kvconform("run", *FAULTY_RING, "--examples=30", f"--shard={shard}/3", f"--out=part{shard}")
    merged = kvconform("merge", "part1", "part2")
    [finding] = merged.report["findings"]
    assert (merged.status, merged.report["stats"]["examples"]) == (1, 60)
    assert merged.report["inconclusive"] == ["there is no report from shard 3/3"]
    assert (
        finding["replay"]
        == f"kvconform replay kvconform-out/{finding['case']} --out kvconform-out/replay"
    )
    assert (merged.out / finding["case"]).exists()
    assert "conflict" in (merged.out / "report.html").read_text().partition("</style>")[2]

    report = Path("part2/report.json")
    report.write_text(report.read_text().replace('"cases/', '"../'))
    assert kvconform("merge", "part1", "part2").status == 2


@pytest.fixture
def other_machine(tmp_path_factory):
    """Starts an execnet socket server on loopback, in a folder of its own."""
    servers = []

    def start():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        script = Path(execnet.script.__file__).with_name("socketserver.py")
        folder = tmp_path_factory.mktemp("machine")
        servers.append(
            subprocess.Popen(
                [sys.executable, "-u", script, address], cwd=folder, stdout=subprocess.PIPE
            )
        )
        servers[-1].stdout.readline()
        return f"--tx=socket={address}//chdir={folder}"

    yield start
    for server in servers:
        server.kill()
        server.communicate()


def test_findings_and_their_files_come_back_through_socket_gateways(pytester, other_machine):
    options = ["--kvconform-suite=ring", "--kvconform-no-cases", "--kvconform-examples=60"]
    machines = ["--dist=load", other_machine(), other_machine()]
    result = pytester.runpytest_subprocess(
        f"--kvconform={FAULTY_RING[0]}", *options, *machines, "-v"
    )
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines_random(["?gw0?*FAILED*search*", "?gw1?*FAILED*search*"])
    out = pytester.path / "kvconform-out"
    [finding] = json.loads((out / "report.json").read_text())["findings"]
    assert (out / finding["case"]).exists() and (out / finding["trace"]).exists()
