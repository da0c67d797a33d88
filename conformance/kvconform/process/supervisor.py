"""Owns one child process with its services, and is its watchdog."""

import contextlib
import itertools
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import BinaryIO

from kvconform.cases.format import Case
from kvconform.cases.signature import Signature
from kvconform.config.environment import SET_BY_USER, Environment
from kvconform.core import source
from kvconform.core.errors import clipped
from kvconform.core.redaction import conceal, redact_file
from kvconform.process import orphans
from kvconform.process.journal import last_case
from kvconform.process.services import Placeholders, RunningService, tail
from kvconform.report.folder import LOG_HEADING
from kvconform.results.messages import Done, Found, Job, Message, SubjectInfo, decoded
from kvconform.rules.checker import Violation
from kvconform.rules.engine_health import NoCrashOnLegalInput
from kvconform.rules.progress import EventuallyCompletes

# Importing vLLM for the first time, without bytecode, takes most of a minute on a small machine.
_IMPORT_SECONDS = 300
_POLL_SECONDS = 0.25
_FRAME = re.compile(r'File "(.+)", line (\d+) in (\S+)')
ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",  # the child is killed, and what it printed must be in the log by then
    "OMP_NUM_THREADS": "1",
    # Or glibc would keep each engine's large buffers in a heap that only grows.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 20),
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


@dataclass(frozen=True)
class Launch:
    """All that cannot change once a child has started."""

    device: str
    import_paths: tuple[Path, ...]
    environment: Environment
    home: Path
    """Where services run."""
    logs: Path
    role: str = "subject"
    """It names the log, and keeps a base apart from a subject that is launched alike."""
    checkout: Path | None = None
    """The connector's source, to be found before any installed copy."""
    twins: tuple[tuple[str, str], ...] = ()
    renamed: tuple[tuple[str, str], ...] = ()
    is_interactive: bool = False
    """Whether it has the terminal in place of a log, and all the time that it wants."""

    @property
    def key(self) -> str:
        code = self.import_paths, self.checkout, self.twins, self.renamed
        return repr((self.device, code, self.environment, self.home, self.role))


def _new_log(launch: Launch) -> BinaryIO:
    """Opens a log under the first free name, because workers share the folder."""
    launch.logs.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            log = (launch.logs / f"{launch.role}-{number}.log").open("xb", buffering=0)
            log.write(f"{LOG_HEADING}\n".encode())
            return log
    raise AssertionError


class Child:
    def __init__(self, launch: Launch) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="kvconform-", ignore_cleanup_errors=True)
        self._folder = folder = Path(self._scratch.name)
        self._journal = folder / "journal"
        self._journal.touch()
        self._import_roots: Sequence[str] = ()
        self._orphans = orphans.Orphans(folder)
        self._placeholders = Placeholders(folder / "tmp")
        self._services: list[RunningService] = []
        self._launch = launch
        self._environment = self._prepare(launch)
        self._pipe, its_end = Pipe()
        # With this process's path, since pytest puts a test's folder there.
        fallbacks = (Path.cwd(), launch.home, launch.home / "src", *sys.path)
        arguments = map(str, (launch.device, folder, its_end.fileno(), *fallbacks))
        with _new_log(launch) as output:
            self._log = Path(output.name)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvconform.process.child", *arguments],
                env=self._environment,
                pass_fds=[its_end.fileno()],
                stdin=None if launch.is_interactive else subprocess.DEVNULL,
                stdout=None if launch.is_interactive else output,
                stderr=None if launch.is_interactive else output,
                start_new_session=True,  # Ctrl-C is for the parent, which writes the report
            )
        its_end.close()

    def _prepare(self, launch: Launch) -> dict[str, str]:
        """Write the settings' files, and return the environment of child and services alike."""
        folder, fill = self._folder, self._placeholders.fill
        (folder / "tmp").mkdir()
        for name, text in launch.environment.files.items():
            path = folder / "tmp" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(fill(text)), encoding="utf-8")
        environment = os.environ | ENVIRONMENT
        environment |= {key: str(fill(text)) for key, text in launch.environment.env.items()}
        own = (launch.checkout, launch.checkout / "src") if launch.checkout else ()
        paths = [*map(str, (*launch.import_paths, *own)), environment.get("PYTHONPATH", "")]
        return environment | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            # Connectors delete a stale socket there, which could be that of a real server.
            "VLLM_RPC_BASE_PATH": str(folder),
            "TMPDIR": str(folder),
            SET_BY_USER: ",".join(launch.environment.env),
            orphans.MARKER: str(folder),
        }

    def _start_services(self) -> None:
        launch = self._launch
        for number, service in list(enumerate(launch.environment.service))[len(self._services) :]:
            log = launch.logs / f"{service.label}-{self._process.pid}-{number}.log"
            self._services.append(
                RunningService(service, self._placeholders, self._environment, launch.home, log)
            )
            self._services[-1].wait_until_ready()

    def tell(self, text: str) -> None:
        with contextlib.suppress(ConnectionError):
            self._pipe.send_bytes(text.encode())

    def ask(self, job: Job, watchdog_seconds: float) -> Iterator[Message]:
        conceal(job.subject.kv_transfer_config, self._environment)
        self._start_services()
        self._journal.write_bytes(b"")
        # A folder that no service shares is left for the child to make afresh for each example.
        config = self._placeholders.fill(job.subject.kv_transfer_config, not self._services)
        ports = (*self._placeholders.ports, *(int(s.port) for s in self._services if s.port))
        subject = job.subject.model_copy(update={"kv_transfer_config": config, "own_ports": ports})
        self.tell(job.model_copy(update={"subject": subject}).model_dump_json())
        watchdog_seconds = math.inf if self._launch.is_interactive else watchdog_seconds
        patience = max(_IMPORT_SECONDS, watchdog_seconds)
        while True:
            message = decoded(self._receive(patience))
            self._check_services()  # what a connector does without its server is no finding
            if isinstance(message, SubjectInfo):
                patience, self._import_roots = watchdog_seconds, message.import_roots
            yield message
            if isinstance(message, Done):
                return

    def _check_services(self) -> None:
        for service in self._services:
            if problem := service.problem():
                raise ChildLost(problem, None)

    def _receive(self, patience: float) -> bytes:
        progress, progress_at = None, time.monotonic()
        while not self._pipe.poll(_POLL_SECONDS):
            self._check_services()
            if self._process.poll() is not None:  # a process that it started keeps the pipe open
                raise self._died()
            if (status := self._journal.stat().st_mtime_ns) != progress:
                progress, progress_at = status, time.monotonic()
            elif time.monotonic() - progress_at > patience:
                raise self._hung(patience)
        try:
            return self._pipe.recv_bytes()
        except (EOFError, OSError):
            raise self._died() from None

    def _died(self) -> ChildLost:
        status = self._process.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        output = [line for line in tail(self._log) if line != LOG_HEADING]
        return self._lost(NoCrashOnLegalInput, f"the process died: {cause}", str(cause), output)

    def _hung(self, seconds: float) -> ChildLost:
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(2 * _POLL_SECONDS)  # for the dump of its threads' stacks
        message = f"the watchdog stopped a call that had not returned after {seconds:g} s"
        return self._lost(EventuallyCompletes, message, "watchdog", [])

    def _lost(
        self,
        rule: type[NoCrashOnLegalInput | EventuallyCompletes],
        message: str,
        detail: str,
        output: list[str],
    ) -> ChildLost:
        dump = self._folder / "stacks"
        stacks = dump.read_text(errors="replace").strip() if dump.exists() else ""
        evidence = clipped("\n".join([*self._telling_threads(stacks), *output]).strip(), 20_000)
        case = last_case(self._journal)
        if case is None:
            return ChildLost(f"{message}\n{evidence}", None)
        site = next(filter(None, map(self._innermost_site, self._telling_threads(stacks))), None)
        where = site.where if site else "(unknown)"
        violation = Violation(rule.name, rule.consequence, where, message, evidence, detail=detail)
        signature = Signature.of(violation.place, Case.model_validate(case))
        return ChildLost(message, Found(violation=violation, case=case, signature=signature))

    def _telling_threads(self, stacks: str) -> list[str]:
        """The stacks of a dump. First the thread that faulted, or else those that run the subject
        and do not just wait for their turn in the simulator's scheduler."""
        threads = [part for part in stacks.split("\n\n") if _FRAME.search(part)]
        return sorted(
            threads,
            key=lambda stack: (
                self._innermost_site(stack) is None,
                "in _hand_over" in stack,
                not stack.startswith("Current thread"),
            ),
        )

    def _innermost_site(self, stack: str) -> source.Site | None:
        sites = (
            source.site_in_file(filename, function, int(line), self._import_roots)
            for filename, line, function in _FRAME.findall(stack)
        )
        return next(filter(None, sites), None)

    def close(self) -> None:
        if sys.is_finalizing():  # too late to do it here; the child clears up once this has gone
            return
        services = [service.process for service in self._services]
        try:
            self._orphans.remove(self._process.pid, [process.pid for process in services])
        finally:
            for process in (self._process, *services):
                process.wait()
            self._pipe.close()
            self._scratch.cleanup()
            for log in (self._log, *(service.log for service in self._services)):
                with contextlib.suppress(FileNotFoundError):  # the output folder may be gone
                    redact_file(log)


class Supervisor:
    """Keeps one child for each launch, and replaces one that is lost."""

    def __init__(self) -> None:
        self._children: dict[str, Child] = {}

    def ask(self, launch: Launch, job: Job, watchdog_seconds: float) -> Iterator[Message]:
        if launch.key not in self._children:
            self._children[launch.key] = Child(launch)
        try:
            yield from self._children[launch.key].ask(job, watchdog_seconds)
        except BaseException:  # a child that was left mid-job cannot serve another
            if child := self._children.pop(launch.key, None):  # unless Ctrl-C has closed them all
                child.close()
            raise

    def tell(self, launch: Launch, text: str) -> None:
        """Answer a question that the child has asked in the midst of a job."""
        self._children[launch.key].tell(text)

    def close(self) -> None:
        while self._children:
            self._children.popitem()[1].close()
