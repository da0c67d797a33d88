"""The child process: installs a device, then serves jobs until its parent goes away."""

import _thread
import faulthandler
import functools
import json
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from kvconform import plugins
from kvconform.actions import SUITES
from kvconform.cases.format import Case
from kvconform.errors import UsageError
from kvconform.interpreter import Interpreter
from kvconform.process.journal import JournalWriter
from kvconform.process.messages import Found, Job, Message, SubjectInfo, Tally
from kvconform.protocols import Device, Subject
from kvconform.search.campaign import Campaign, count

# Run once before a suite's first job. Imports and caches that fill on first use would otherwise
# count as search time, and make a replay differ from the search that found the case.
_WARM_UP = {
    "engine": [{"submit": {"request": "warm-up", "tokens": 9}}],
    "queue": [{"store": {"job": "warm-up"}}],
    "ring": ["forward"],
}


class Server:
    def __init__(
        self, device: Device, journal: JournalWriter, send: Callable[[Message], None]
    ) -> None:
        self._device, self._journal, self._send = device, journal, send
        self._warm: set[tuple[str, str]] = set()
        self._load = functools.cache(
            lambda name, config: plugins.load_subject(name, json.loads(config))
        )

    def serve(self, job: Job) -> None:
        subject = self._load(job.subject, json.dumps(job.kv_transfer_config))
        self._send(Message(subject=_describe(subject, self._device)))
        interpreter = Interpreter(subject, self._device, self._journal)
        if job.search:
            self._warm_up(interpreter, job.search.suite)
            self._send(Message(tally=Campaign(interpreter, job.search, self._send).run()))
        elif job.replay:
            self._replay(interpreter, Case.model_validate(job.replay))
        elif job.call:
            function, argument = job.call
            self._send(Message(returned=pkgutil.resolve_name(function)(interpreter, argument)))

    def _warm_up(self, interpreter: Interpreter, suite: str) -> None:
        drives = SUITES[suite].drives
        if (interpreter.subject.name, drives) not in self._warm:
            self._warm.add((interpreter.subject.name, drives))
            data = {"format": 1, "suite": suite, "actions": _WARM_UP[drives]}
            interpreter.run(Case.model_validate(data))

    def _replay(self, interpreter: Interpreter, case: Case) -> None:
        self._warm_up(interpreter, case.suite)
        outcome = interpreter.run(case)
        for violation in outcome.violations:
            self._send(Message(found=Found(violation=violation, case=case.to_data())))
        tally = Tally(unapplied=outcome.unapplied)
        count(tally, outcome)
        self._send(Message(tally=tally))


def _describe(subject: Subject, device: Device) -> SubjectInfo:
    return SubjectInfo(
        name=subject.name,
        vllm_version=subject.vllm_version,
        suites=[name for name, suite in SUITES.items() if getattr(subject, suite.drives)],
        capabilities=sorted(subject.capabilities),
        claims=sorted(subject.claims),
        import_roots=sys.path,
        device=device.describe(),
        detects_races=device.detects_races,
    )


def _exit_with(parent: int) -> None:
    """A child that hangs would never notice that its pipe has closed."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def main(device_name: str, folder: str, jobs_fd: str, messages_fd: str) -> None:
    _thread.start_new_thread(_exit_with, (os.getppid(),))
    sys.path.append(str(Path.cwd()))  # last, so that a folder called vllm cannot hide the release
    with (
        Path(folder, "stacks").open("w") as stacks,
        os.fdopen(int(jobs_fd), encoding="utf-8") as jobs,
        os.fdopen(int(messages_fd), "w", encoding="utf-8") as messages,
    ):
        faulthandler.enable(stacks)
        faulthandler.register(signal.SIGUSR1, stacks)

        def send(message: Message) -> None:
            print(message.model_dump_json(exclude_defaults=True), file=messages, flush=True)

        journal, server = JournalWriter(Path(folder, "journal")), None
        for line in jobs:
            try:
                if server is None:
                    server = Server(
                        plugins.installed("devices")[device_name].load()(), journal, send
                    )
                server.serve(Job.model_validate_json(line))
                send(Message(done=True))
            except UsageError as error:
                send(Message(usage_error=str(error), done=True))
            except Exception:
                send(Message(harness_error=traceback.format_exc(), done=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # without waiting for threads that a subject has left behind
