"""The threads that a subject has started, and whether they have anything left to do."""

import threading
from pathlib import Path

from kvconform.trace import LiveThread
from kvconform_adapters.devices.gates import Gate, closed

_RUNNING_OR_IN_IO = ("R", "D")


def _wants_a_processor(thread: threading.Thread) -> bool:
    """Only the kernel can tell an idle thread from one that a busy host keeps waiting."""
    try:
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_text(errors="replace")
    except OSError:  # it has ended
        return False
    return status.rpartition(") ")[2].startswith(_RUNNING_OR_IN_IO)


class SubjectThreads:
    def __init__(self) -> None:
        self._started: list[threading.Thread] = []
        self._spinning: set[threading.Thread] = set()
        self._awaited: dict[threading.Thread, list[Gate]] = {}

    def add(self, thread: threading.Thread) -> None:
        self._started.append(thread)

    def live(self) -> list[LiveThread]:
        return [LiveThread(t.name, t.daemon) for t in self._started if t.is_alive()]

    def note_awaited(self, gates: list[Gate]) -> None:
        """The calling thread now waits, or polls, for work behind these gates."""
        self._awaited[threading.current_thread()] = gates

    def awaited_gates(self) -> list[Gate]:
        return [gate for gates in list(self._awaited.values()) for gate in gates]

    def busy(self) -> list[threading.Thread]:
        """A thread that waits for a gate is not, although the driver has it spin."""
        return [
            thread
            for thread in list(self._started)
            if thread not in self._spinning
            and not closed(self._awaited.get(thread, ()))
            and _wants_a_processor(thread)
        ]

    def stop_waiting_for_the_busy(self) -> None:
        self._spinning.update(self.busy())
