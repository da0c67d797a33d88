"""Owns one child process and is its watchdog."""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvconform import source
from kvconform.process.journal import last_case
from kvconform.process.messages import Found, Job, Message
from kvconform.rules.checker import Violation
from kvconform.rules.engine_health import EventuallyCompletes, NoCrashOnLegalInput

# Importing vLLM for the first time, without bytecode, takes most of a minute on a small machine.
_IMPORT_SECONDS = 300
_POLL_SECONDS = 0.25
_OUTPUT_LINES = 15
_FRAME = re.compile(r'File "(.+)", line (\d+) in (\S+)')
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    # vLLM and LMCache otherwise probe public addresses and report usage.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "HF_HUB_OFFLINE": "1",
}


class ChildLost(Exception):
    """The child died or hung. `found` is the case that it was running, if any."""

    def __init__(self, description: str, found: Found | None) -> None:
        super().__init__(description)
        self.found = found


class Child:
    def __init__(self, device: str, import_paths: Sequence[Path]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="kvconform-")
        self._folder = folder = Path(self._scratch.name)
        self._journal = folder / "journal"
        self._journal.touch()
        self._import_roots: Sequence[str] = ()
        self._unread = b""
        paths = [*map(str, import_paths), os.environ.get("PYTHONPATH", "")]
        environment = os.environ | _ENVIRONMENT
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        environment["HYPOTHESIS_STORAGE_DIRECTORY"] = str(folder / "hypothesis")
        # Connectors delete a stale socket there, which could be that of a server on this machine.
        environment["VLLM_RPC_BASE_PATH"] = str(folder)
        child_jobs, self._jobs = os.pipe()
        self._messages, child_messages = os.pipe()
        arguments = [device, str(folder), str(child_jobs), str(child_messages)]
        with (folder / "output").open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvconform.process.child", *arguments],
                env=environment,
                pass_fds=(child_jobs, child_messages),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for the parent, which writes the report
            )
        os.close(child_jobs)
        os.close(child_messages)

    def ask(self, job: Job, watchdog_seconds: float) -> Iterator[Message]:
        self._journal.write_bytes(b"")
        with contextlib.suppress(BrokenPipeError), open(self._jobs, "wb", closefd=False) as jobs:
            jobs.write(job.model_dump_json().encode() + b"\n")
        patience = max(_IMPORT_SECONDS, watchdog_seconds)
        while True:
            message = Message.model_validate_json(self._read_line(patience))
            if message.subject:
                patience, self._import_roots = watchdog_seconds, message.subject.import_roots
            yield message
            if message.done:
                return

    def _read_line(self, patience: float) -> bytes:
        progress, progress_at = None, time.monotonic()
        while b"\n" not in self._unread:
            if select.select([self._messages], [], [], _POLL_SECONDS)[0]:
                if not (data := os.read(self._messages, 1 << 16)):
                    raise self._died()
                self._unread += data
            elif self._process.poll() is not None:  # a process that it started keeps the pipe open
                raise self._died()
            elif (status := self._journal.stat().st_mtime_ns) != progress:
                progress, progress_at = status, time.monotonic()
            elif time.monotonic() - progress_at > patience:
                raise self._hung(patience)
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def _died(self) -> ChildLost:
        status = self._process.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        output = (self._folder / "output").read_text(errors="replace").splitlines()
        return self._lost(
            NoCrashOnLegalInput, f"the process died: {cause}", output[-_OUTPUT_LINES:]
        )

    def _hung(self, seconds: float) -> ChildLost:
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(2 * _POLL_SECONDS)  # for the dump of its threads' stacks
        message = f"the watchdog stopped a call that had not returned after {seconds:g} s"
        return self._lost(EventuallyCompletes, message, [])

    def _lost(
        self, rule: type[NoCrashOnLegalInput | EventuallyCompletes], message: str, output: list[str]
    ) -> ChildLost:
        dump = self._folder / "stacks"
        stacks = dump.read_text(errors="replace").strip() if dump.exists() else ""
        evidence = "\n".join([stacks, *output]).strip()
        case = last_case(self._journal)
        if case is None:
            return ChildLost(f"{message}\n{evidence}", None)
        site = self._running_site(stacks)
        where = site.where if site else "(unknown)"
        violation = Violation(rule.name, rule.consequence, where, message, evidence)
        return ChildLost(message, Found(violation=violation, case=case))

    def _running_site(self, stacks: str) -> source.Site | None:
        # Threads that wait for their turn in the simulator's scheduler are not the ones stuck.
        threads = sorted(stacks.split("\n\n"), key=lambda stack: "in _hand_over" in stack)
        for filename, line, function in _FRAME.findall("\n".join(threads)):
            if site := source.site_in_file(filename, function, int(line), self._import_roots):
                return site
        return None

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        # Named after the engine's id, and left behind if the child was stopped mid-example.
        for shared in Path("/dev/shm").glob(f"*kvconform-{self._process.pid}-*"):
            shared.unlink(missing_ok=True)
        os.close(self._jobs)
        os.close(self._messages)
        self._scratch.cleanup()


class Supervisor:
    """Keeps one child for each release and device, and replaces one that is lost."""

    def __init__(self) -> None:
        self._children: dict[tuple[str, tuple[Path, ...]], Child] = {}

    def ask(
        self, device: str, import_paths: tuple[Path, ...], job: Job, watchdog_seconds: float
    ) -> Iterator[Message]:
        key = device, import_paths
        if key not in self._children:
            self._children[key] = Child(device, import_paths)
        try:
            yield from self._children[key].ask(job, watchdog_seconds)
        except BaseException:  # a child that was left mid-job cannot serve another
            self._children.pop(key).close()
            raise

    def close(self) -> None:
        while self._children:
            self._children.popitem()[1].close()
