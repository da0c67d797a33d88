"""Starts the services of the settings file, and tells when one is not well."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvconform.config import environment
from kvconform.config.environment import Service
from kvconform.core.errors import UsageError, clipped

LOOPBACK = "127.0.0.1"
_LOOK_EVERY_SECONDS = 0.05
_LOG_LINES = 15


def tail(path: Path) -> list[str]:
    with path.open(errors="replace") as log:
        return [clipped(line.rstrip()) for line in deque(log, _LOG_LINES)]


class Placeholders:
    """One worker's folder and ports."""

    def __init__(self, folder: Path) -> None:
        self._values: dict[str, object] = {"tmp": folder, "python": sys.executable}

    def _lookup(self, name: str) -> object:
        while name not in self._values:
            with socket.create_server((LOOPBACK, 0)) as probe:
                if (port := probe.getsockname()[1]) not in self._values.values():
                    self._values[name] = port
        return self._values[name]

    @property
    def ports(self) -> list[int]:
        return [value for value in self._values.values() if isinstance(value, int)]

    def fill(self, value: Any, keep_tmp: bool = False) -> Any:
        kept = {"tmp": environment.TMP} if keep_tmp else {}
        return environment.fill(value, lambda name: kept.get(name) or self._lookup(name))


class RunningService:
    def __init__(
        self,
        service: Service,
        placeholders: Placeholders,
        environment: Mapping[str, str],
        home: Path,
        log: Path,
    ) -> None:
        self._service, self.log = service, log
        self.port = placeholders.fill(service.ready_port)
        program, *arguments = map(str, placeholders.fill(service.command))
        # A package's scripts lie beside this Python, also if its environment is not activated.
        path = os.pathsep.join([environment.get("PATH", ""), str(Path(sys.executable).parent)])
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as output:
            try:
                self.process = subprocess.Popen(
                    [shutil.which(program, path=path) or program, *arguments],
                    cwd=home,
                    env={**environment, "PYTHONUNBUFFERED": "1"},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                problem = f"cannot run {program}: {error.strerror}"
                raise UsageError(f"service {service.label}: {problem}") from None

    def _is_ready(self) -> bool:
        ready = self._service.ready
        if ready.log and ready.log not in self.log.read_text(errors="replace"):
            return False
        if self.port is None:
            return True
        connection = http.client.HTTPConnection(LOOPBACK, int(self.port), timeout=1)
        with (
            contextlib.closing(connection),
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.connect()
            if ready.http:
                connection.request("GET", ready.http)
            return not ready.http or connection.getresponse().status < http.client.BAD_REQUEST
        return False

    def wait_until_ready(self) -> None:
        give_up_at = time.monotonic() + self._service.timeout
        while not self._is_ready():
            if problem := self.problem():
                raise UsageError(problem)
            if time.monotonic() > give_up_at:
                raise UsageError(self._describe(f"was not ready after {self._service.timeout:g} s"))
            time.sleep(_LOOK_EVERY_SECONDS)

    def problem(self) -> str | None:
        status = self.process.poll()
        return None if status is None else self._describe(f"ended with status {status}")

    def _describe(self, what: str) -> str:
        heading = f"service {self._service.label} {what}; its log is {self.log}"
        return "\n".join([heading, *tail(self.log)])
