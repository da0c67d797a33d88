"""A run destroys nothing that is the user's, and leaves no old verdict standing."""

import contextlib
import socket
from pathlib import Path

import pytest

from kvconform.cases.format import Case
from kvconform.cli import main
from kvconform.config.settings import Settings
from kvconform.process.supervisor import Supervisor
from kvconform.report import folder
from kvconform.results.report import Report
from kvconform.runner.session import Session

SUBMIT = {"submit": {"request": "A", "tokens": 9}}
RESET = Case(format=1, suite="lifecycle", actions=[SUBMIT, {"reset": {"external": True}}])


@pytest.fixture
def entry(user_folder):
    (user_folder / "store").mkdir()
    (path := user_folder / "store" / "entry").write_text("the user's")
    return path


@pytest.fixture
def run(user_folder):
    """Searches, and then replays a case with an external reset. Returns the report."""

    def with_settings(factory, **settings):
        chosen = Settings(subject=f"stores_of_a_user:{factory}", examples=6, **settings)
        session = Session(chosen, supervisor)
        session.search("lifecycle")
        session.run_case(Path("reset.yaml"), RESET, optional=True)
        return session.report

    with contextlib.closing(Supervisor()) as supervisor:
        yield with_settings


def was_spared(report):
    says_so = any("scratch_store = true" in reason for reason in report.reasons("left out"))
    assert (report.verdict, report.cases[0].verdict) == ("pass", "skipped" if says_so else "pass")
    return says_so


def test_a_folder_of_the_users_is_reset_only_with_scratch_store(run, entry):
    assert (was_spared(run("in_a_folder")), entry.exists()) == (True, True)
    assert (was_spared(run("in_a_folder", scratch_store=True)), entry.exists()) == (False, False)


def test_a_store_in_memory_or_under_tmp_is_reset(run):
    assert not was_spared(run("in_memory"))
    assert not was_spared(run("in_a_temporary_folder"))


def test_a_server_that_the_run_did_not_start_is_spared(run, user_folder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        (user_folder / "port").write_text(str(server.getsockname()[1]))
        assert was_spared(run("behind_a_connection"))
        with server.accept()[0] as connection, pytest.raises(BlockingIOError):
            connection.recv(8, socket.MSG_DONTWAIT)


def test_a_place_that_the_settings_name_is_spared_though_no_write_was_seen(run, entry):
    report = run("written_by_native_code", env={"STORE": str(entry.parent)})
    assert (was_spared(report), entry.exists()) == (True, True)


def test_a_reset_that_reaches_outside_after_all_is_stopped(run, entry):
    report = run("touched_only_by_its_reset")
    assert (report.verdict, entry.exists()) == ("inconclusive", True)
    assert "scratch_store = true" in report.inconclusive[0]


def test_scratch_store_does_not_carry_over_to_another_config():
    def config(folder):
        return {"kv_connector": "Mine", "kv_connector_extra_config": {"folder": folder}}

    in_file = Settings(kv_transfer_config=config("/scratch"), scratch_store=True)
    assert in_file.overridden_by(Settings(seed=1)).scratch_store
    assert not in_file.overridden_by(Settings(kv_transfer_config=config("/data"))).scratch_store


def test_only_kvconforms_own_logs_are_deleted(kvconform, user_folder):
    (logs := user_folder / "mine" / "logs").mkdir(parents=True)
    for name in ("base-1.log", "subject-1.log"):
        (logs / name).write_text("mine")
    for _ in range(2):
        assert kvconform("run", "--out=mine", "--suite=ring", "--seconds=0").status == 0
    texts = {log.name: log.read_text() for log in logs.iterdir()}
    assert texts.pop("subject-2.log").startswith("kvconform")
    assert texts == {"base-1.log": "mine", "subject-1.log": "mine"}


@pytest.fixture
def old_verdict(user_folder):
    (user_folder / "kvconform.toml").write_text('out = "results"\n')
    folder.write(Report(subject="reference"), user_folder / "results")
    return lambda: Report.read(user_folder / "results" / "report.json").verdict


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("run --exmples 5", ""),
        ("replay", ""),
        ("run", "exmples = 5"),
        ("run", "seed = = 5"),
        ("merge part-1 part-2", ""),
    ],
)
def test_an_old_pass_does_not_outlive_a_refused_command(old_verdict, command, settings):
    with Path("kvconform.toml").open("a") as file:
        file.write(settings)
    assert old_verdict() == "pass"
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(command.split()))
    assert old_verdict() == "inconclusive"


def test_an_old_pass_does_not_outlive_a_flag_that_pytest_refuses(
    old_verdict, pytester, user_folder
):
    options = f"--kvconform-out={user_folder / 'results'}", "--kvconform-exmples=5"
    assert pytester.runpytest_subprocess("--kvconform", *options).ret == pytest.ExitCode.USAGE_ERROR
    assert old_verdict() == "inconclusive"


def test_a_matrix_takes_back_only_a_matrix(user_folder):
    (user_folder / "out").mkdir()
    path = user_folder / "out" / "matrix.json"
    for text, stays in (('{"format": 1, "subject": "x"}', False), ("[[1, 0], [0, 1]]", True)):
        path.write_text(text)
        assert (main(["matrix", "--out=out", "--vllm=none"]), path.exists()) == (2, stays)


def test_an_endless_file_a_cache_that_cannot_be_written_and_another_system_are_refused(
    user_folder, monkeypatch, capsys
):
    assert main(["replay", "/dev/zero"]) == 2
    assert "larger than the limit" in capsys.readouterr().err
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    assert main(["fetch", "--vllm", "0.36.1rc1.dev12+gabc1234"]) == 2
    assert "cannot fetch vLLM 0.36.1rc1.dev12+gabc1234" in capsys.readouterr().err
    monkeypatch.setattr("sys.platform", "darwin")
    assert main(["doctor", "vllm:OffloadingConnector"]) == 2
    assert "needs Linux" in capsys.readouterr().err
