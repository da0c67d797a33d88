"""What a user has to go on once a case fails."""

import json
import shlex
import subprocess
import sys

import pytest

CASE = "{format: 1, suite: lifecycle, actions: [submit: {request: A, tokens: 21}]}"


@pytest.fixture(autouse=True)
def case(user_folder):
    (user_folder / "a.yaml").write_text(CASE)


def test_output_logged_errors_and_causes_are_kept_however_large_or_odd(kvconform):
    run = kvconform("run", "planted:logs_and_fails", "--no-cases", "--examples=2")
    [finding] = run.report["findings"]
    assert "about to open the store" in (run.out / "logs" / "subject-1.log").read_text()
    assert "the store is full" in finding["logged_errors"][0]
    assert "caused by KeyError: 'handle'" in finding["evidence"]
    assert r"caf\udce9" in finding["message"] and "characters left out" in finding["message"]
    assert kvconform(*shlex.split(finding["replay"])[1:]).status == 1


def test_a_bug_that_is_logged_and_swallowed_is_a_warning_that_replays(kvconform):
    run = kvconform("run", "planted:logs_a_bug", "--no-cases", "--examples=8")
    [finding] = run.report["findings"]
    assert (run.status, finding["rule"]) == (0, "no-crash-on-legal-input")
    assert "TypeError" in finding["message"] and "len(None)" in finding["evidence"]
    assert kvconform(*shlex.split(finding["replay"])[1:], "--strict").status == 1


@pytest.mark.parametrize("subject", ["logs_a_miss", "logs_its_own_check"])
def test_an_exception_that_the_subject_may_expect_is_only_noted(kvconform, subject):
    run = kvconform("replay", "a.yaml", "--subject", f"planted:{subject}", "--strict")
    assert (run.status, run.report["findings"]) == (0, [])
    assert "going on without the store" in run.report["logged_errors"][0]


def debugged(subject, commands):
    command = [sys.executable, "-m", "kvconform", "replay", "a.yaml", "--pdb", "--watchdog=0.5"]
    typed = "\n".join([*commands, "import time; from kvconform.process.journal import real_clock"])
    typed += "\n!end = real_clock() + 2\n!while real_clock() < end: pass\nc\n"
    return subprocess.run(
        [*command, "--subject", subject], input=typed, capture_output=True, text=True, check=False
    )


def test_a_breakpoint_stops_only_under_pdb_and_the_watchdog_waits(kvconform):
    assert kvconform("replay", "a.yaml", "--subject=planted:has_a_breakpoint").status == 0
    run = debugged("planted:has_a_breakpoint", ["p locals().get('secret')"])
    assert (run.returncode, "(Pdb) 42" in run.stdout) == (0, True)


def test_pdb_stops_in_the_frame_that_raised(user_folder):
    (user_folder / "bugs").write_text("long")
    run = debugged("planted:subject", ["p self._struck"])
    assert (run.returncode, "(Pdb) ['long']" in run.stdout) == (1, True)


def test_pdb_stops_at_a_race(user_folder):
    (user_folder / "a.yaml").write_text(
        "{format: 1, suite: ring, setup: {modules: 5, prefetch_step: 2}, actions: [forward]}"
    )
    run = debugged("reference:wrapping-ring", [])
    assert run.returncode == 1
    assert run.stdout.index("nothing orders the two") < run.stdout.index("(Pdb)")


def test_replay_can_reduce(kvconform, user_folder):
    (user_folder / "bugs").write_text("long")
    (user_folder / "a.yaml").write_text(CASE.replace("21}", "50}, step, reset"))
    run = kvconform("replay", "a.yaml", "--subject=planted:subject", "--reduce")
    assert run.report["findings"][0]["steps"] == ["submit A (tokens 21)"]


def test_coverage_measures_the_subject(user_folder):
    (user_folder / "bugs").write_text("long")
    (user_folder / ".coveragerc").write_text("[run]\npatch = subprocess\nsource = planted\n")
    replay = ["run", "-m", "kvconform", "replay", "a.yaml", "--subject=planted:subject"]
    for arguments in (replay, ["combine"], ["json"]):
        subprocess.run([sys.executable, "-m", "coverage", *arguments], check=False)
    [measured] = json.loads((user_folder / "coverage.json").read_text())["files"].values()
    ran = {name: bool(f["executed_lines"]) for name, f in measured["functions"].items()}
    assert (ran["Engine._remove"], ran["Engine._forget"]) == (True, False)


def test_a_segfault_shows_the_frames_of_its_thread_first(kvconform):
    run = kvconform("run", "misbehaving:segfaults", "--no-cases", "--examples=1")
    frames = run.report["findings"][0]["evidence"].splitlines()[:4]
    assert "in string_at" in frames[1] and "misbehaving.py" in frames[3]
    assert frames[3] in run.stdout


@pytest.mark.parametrize(("subject", "status"), [("", 3), ("_on_import", 2)])
def test_a_refused_connection_is_not_waited_out(kvconform, subject, status):
    run = kvconform("doctor", f"planted:waits_for_its_server{subject}")
    assert (run.status, "was refused" in run.stdout + run.stderr) == (status, True)
    assert run.stdout.startswith("...      loading")
