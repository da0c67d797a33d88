"""The parent's half of a machine. The subject runs in the child, so that it may die or hang, and
so that the tests' process needs neither vLLM nor the simulator's patches."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvconform.results.messages import Command, Search, Start, Tally, View
from kvconform.results.report import Finding
from kvconform.verdict.collector import Collected, Collector


@dataclass
class Run:
    """What the examples of one machine share."""

    collector: Collector
    job: Search
    on_tally: Callable[[Tally], None] = lambda tally: None
    tally: Tally = field(default_factory=Tally)
    example: "RemoteExample | None" = None
    """The latest."""

    def start(self, start: Start) -> "RemoteExample":
        self.example = RemoteExample(self, start)
        return self.example


class RemoteExample:
    def __init__(self, run: Run, start: Start) -> None:
        self.view = View()
        """The last that the child showed."""
        self.collected = Collected(run.job.suite, on_tally=run.on_tally)
        self.is_over = False
        self._run, collector = run, run.collector
        job = run.job.model_copy(update={"start": start, "known": collector.known})
        self._messages = collector.ask(job)
        self._await_view()

    def _await_view(self) -> None:
        self.is_over = True  # also if the wait is interrupted
        if view := self._run.collector.collect(self._messages, self.collected):
            self.view, self.is_over = view, False
        else:
            self._run.tally.add(self.collected.tally)

    def send(self, command: Command) -> None:
        if not self.is_over:
            self._run.collector.tell(command.model_dump_json(exclude_defaults=True))
            self._await_view()

    @property
    def failures(self) -> list[Finding]:
        """Its own findings, and the earlier ones that it has shown again."""
        if not self.is_over:
            return []
        places, earlier = self.collected.tally.failing, self._run.collector.report.findings
        again = (finding for finding in earlier if finding.signature.place in places)
        return [finding for finding in (*self.collected.findings, *again) if finding.fails]
