"""The child process: installs a device, then serves jobs until its parent goes away."""

import contextlib
import faulthandler
import os
import shutil
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from kvconform.config import plugins
from kvconform.core.errors import UsageError, clipped
from kvconform.core.garbage import long_lived
from kvconform.process.journal import JournalWriter
from kvconform.process.orphans import Orphans, when_the_parent_dies
from kvconform.results.messages import Done, HarnessError, Job, Message, WrongUsage, encoded


def _start_server(
    device_name: str,
    journal: JournalWriter,
    send: Callable[[Message], None],
    receive: Callable[[], bytes],
) -> Callable[[Job], None]:
    with long_lived():
        # The device comes first, since it may have to set what torch reads as it is imported.
        device = plugins.installed("devices")[device_name].load()()
        from kvconform.process.server import Server
    return Server(device, journal, send, receive).serve


def _save_coverage() -> None:
    """Saves coverage.py's data now, because this process is killed before its exit handlers run."""
    if (coverage := sys.modules.get("coverage")) and (measuring := coverage.Coverage.current()):
        measuring.save()


def _clear_up(folder: Path, orphans: Orphans) -> None:
    orphans.remove(os.getpid())
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main(device_name: str, folder: str, pipe_fd: str, *fallbacks: str) -> None:
    orphans = Orphans(Path(folder))
    when_the_parent_dies(lambda: _clear_up(Path(folder), orphans))
    # Last, so that a folder called vllm cannot hide the release.
    sys.path += [path for path in dict.fromkeys(fallbacks) if path and path not in sys.path]
    with Path(folder, "stacks").open("w") as stacks, Connection(int(pipe_fd)) as pipe:
        faulthandler.enable(stacks)
        faulthandler.register(signal.SIGUSR1, stacks)

        def send(message: Message) -> None:
            pipe.send_bytes(encoded(message))

        journal, serve = JournalWriter(Path(folder, "journal"), orphans), None
        while job := pipe.recv_bytes():
            try:
                serve = serve or _start_server(device_name, journal, send, pipe.recv_bytes)
                serve(Job.model_validate_json(job))
                _save_coverage()
                send(Done())
            except UsageError as error:
                send(WrongUsage(text=clipped(str(error), 5000)))
            except Exception:
                send(HarnessError(text=clipped(traceback.format_exc(), 20_000)))


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError, EOFError):
        main(*sys.argv[1:])
    signal.pause()  # the parent has gone, and `_clear_up` runs in its place
