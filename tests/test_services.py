"""Services and all else that a run starts are gone when it ends, however it ends."""

import json
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

QUICK = ("--suite", "ring", "--no-cases", "--examples", 4)
SERVER = """
import os, signal, socketserver, sys, mmap, json
signal.signal(signal.SIGTERM, signal.SIG_IGN if "stubborn" in sys.argv else signal.SIG_DFL)
shared = open("/dev/shm/" + sys.argv[2], "w")
server = socketserver.TCPServer(("127.0.0.1", int(sys.argv[1])), socketserver.BaseRequestHandler)
config = open(os.environ["MY_CONFIG"]).read()
json.dump({"pid": os.getpid(), "port": int(sys.argv[1]), "config": config}, open("started", "w"))
print("listening")
server.serve_forever()
"""


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(") ")[2][0] != "Z"


@pytest.fixture
def service(user_folder):
    name = f"test-{uuid.uuid4()}"
    (user_folder / "server.py").write_text(SERVER)

    def write(*words):
        (user_folder / "kvconform.toml").write_text(
            f"""
            env = {{ MY_CONFIG = "{{tmp}}/config.json" }}
            files = {{ "config.json" = '{{"port": {{port}}}}' }}
            [[service]]
            name = "mine"
            command = "{{python}} server.py {{port}} {name} {" ".join(words)}"
            ready = {{ log = "listening", port = "{{port}}" }}
            """
        )

    def is_gone():
        started = json.loads((user_folder / "started").read_text())
        assert json.loads(started["config"]) == {"port": started["port"]}
        with socket.socket() as probe:
            listens = probe.connect_ex(("127.0.0.1", started["port"])) == 0
        return not (listens or is_running(started["pid"]) or Path("/dev/shm", name).exists())

    write.is_gone = is_gone
    return write


def test_a_service_is_started_logged_and_stopped_even_if_it_resists(kvconform, service):
    service("stubborn")
    run = kvconform("run", *QUICK)
    assert (run.status, service.is_gone()) == (0, True)
    assert [log.read_text() for log in (run.out / "logs").glob("mine-*.log")] == ["listening\n"]


@pytest.mark.parametrize(
    ("number", "workers"), [(signal.SIGINT, 1), (signal.SIGKILL, 1), (signal.SIGKILL, 2)]
)
def test_a_service_is_stopped_when_the_run_is(service, number, workers):
    service()
    with subprocess.Popen(
        [sys.executable, "-m", "kvconform", "run", "--seconds", "600", f"-n{workers}"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        assert not service.is_gone()
        process.send_signal(number)
        process.communicate()
    for _ in range(600):
        if service.is_gone():
            return
        time.sleep(0.05)
    pytest.fail("the service outlived the run")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('command = "absent-program {port}"', "cannot run absent-program"),
        ("command = \"sh -c 'echo broken; exit 4' {port}\"", "ended with status 4"),
        ("command = \"sh -c 'sleep 60' {port}\"\ntimeout = 0.2", "was not ready after 0.2 s"),
        ('command = "server"', "put {port} in the command"),
        ('comand = "server {port}"', "did you mean 'command'"),
    ],
)
def test_a_service_that_does_not_start_exits_2(kvconform, user_folder, settings, message):
    (user_folder / "kvconform.toml").write_text(f"[[service]]\n{settings}\n")
    run = kvconform("run", *QUICK)
    assert (run.status, message in run.stderr) == (2, True), run.stderr


def test_a_service_that_dies_makes_the_run_inconclusive(kvconform, user_folder):
    script = "echo up; until [ -e ran ]; do sleep 0.1; done"
    (user_folder / "kvconform.toml").write_text(
        f'[[service]]\ncommand = ["sh", "-c", "{script}"]\nready = {{ log = "up" }}\n'
    )
    run = kvconform("run", "misbehaving:says_it_ran", "--no-cases", "--seconds", 600)
    assert (run.status, "service sh ended with status 0" in run.stdout) == (3, True)


def test_what_a_subject_leaves_behind_as_it_dies_is_cleared_up(kvconform, user_folder):
    run = kvconform("run", "misbehaving:litters_and_segfaults", *QUICK)
    assert run.status == 1
    litter = [line.split() for line in (user_folder / "litter").read_text().splitlines()]
    assert len(litter) > 1, "the run did not go on"
    assert not [pid for pid, path in litter if is_running(pid) or Path(path).exists()]
