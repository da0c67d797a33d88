"""Stores and loads through a copy queue whose thread and streams lag."""

from typing import TYPE_CHECKING, Any, ClassVar

from kvconform.cases.actions import Flush, Load, Poll, Shutdown, Store
from kvconform.search.generators.generator import Generator

if TYPE_CHECKING:
    from kvconform.harness.drivers.queue import QueueDriver


class QueueGenerator(Generator["QueueDriver"]):
    driver: "QueueDriver"
    suite = "queue"
    length = 24
    always: ClassVar[dict[str, float]] = {"store": 3, "poll": 3, "load": 2, "hold": 2}
    sometimes: ClassVar[dict[str, float]] = {"flush": 1, "shutdown": 0.4}

    def setup(self) -> dict[str, Any]:
        return {"device_blocks": self.pick((16, 4, 8)), "host_blocks": self.pick((16, 2, 6))}

    def _loadable(self) -> list[str]:
        resident, free = self.driver.resident, len(self.driver.free_blocks)
        return [name for name, job in resident.items() if len(job.slots) <= free]

    def possible(self, name: str) -> bool:
        driver = self.driver
        takes_jobs = driver.takes_late_jobs or not driver.is_shut_down
        match name:
            case "store":
                return takes_jobs and driver.room > 0
            case "load":
                return takes_jobs and bool(self._loadable())
            case "poll" | "flush":
                return not driver.is_shut_down
            case "shutdown":
                return bool(driver.jobs)
        return super().possible(name)

    def store(self) -> Store:
        blocks = self.rng.integer(1, min(3, self.driver.room))
        return Store(job=self.new_name(), blocks=blocks)

    def load(self) -> Load:
        return Load(job=self.new_name(), source=self.pick(self._loadable()))

    def poll(self) -> Poll:
        return Poll()

    def flush(self) -> Flush:
        return Flush()

    def shutdown(self) -> Shutdown:
        return Shutdown()
