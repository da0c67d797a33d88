"""Finds the lines that decided a failure. The one that launched a copy is seldom at fault."""

from collections.abc import Sequence

from kvconform import trace
from kvconform.core.source import Site
from kvconform.protocols import Bench
from kvconform.results.report import Line

_MOST_CALLERS = 6


def _line(role: str, sites: Sequence[Site | None]) -> list[Line]:
    if not (known := [site for site in sites if site]):
        return []
    functions = list(dict.fromkeys(site.function for site in known if site.function[0] != "<"))
    return [Line(role=role, site=str(known[0]), functions=functions[:_MOST_CALLERS])]


class DecidingLines:
    """Keeps, for each block, who last did what to it."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._trace = bench, bench.trace
        self._stores: list[tuple[bytes, trace.Operation]] = []
        self._origin: list[Line] = []
        self._history: list[tuple[int, set[int], list[Line]]] = []
        self._planner: Site | None = None
        self._lookups: dict[str, Site | None] = {}
        self._loading: dict[str, set[int]] = {}
        self._finished: list[Line] = []
        self._was_freed: set[int] = set()

    def _note(self, blocks: set[int], lines: list[Line]) -> None:
        self._history.append((self._trace.now, blocks, lines))

    def _store_of(self, data: bytes, role: str) -> list[Line]:
        stores = [store for page, store in self._stores if data and data in page]
        return _line(role, stores[-1].callers or [stores[-1].site]) if stores else []

    def follow(self, event: trace.Event) -> None:
        finished, self._finished = self._finished, []
        match event:
            case trace.MetadataBuilt():
                self._planner = event.site
            case trace.Executed():
                model, peek = self._bench.model, self._bench.device.peek
                for address, _ in (page for span in event.reads for page in model.pages_in(span)):
                    self._stores.append(
                        (peek(address, model.page_bytes_at(address)), event.operation)
                    )
            case trace.WrongKV(last_writer=trace.Operation(site=Site())):
                # A load mostly brings back faithfully what went wrong on the way out.
                wrong = self._store_of(event.found, "these wrong bytes stored")
                self._origin = wrong or self._store_of(event.expected, "the right bytes stored")
            case trace.LookedUp():
                self._lookups[event.request] = event.site
            case trace.Granted() if event.external_tokens:
                self._loading[event.request] = blocks = set[int]().union(*event.block_tables)
                self._note(blocks, _line("hit claimed", [self._lookups.get(event.request)]))
            case trace.Reported():
                for request in self._loading.keys() & event.received:
                    self._note(self._loading.pop(request), _line("load reported", [event.site]))
            case trace.Finished() if not event.held:
                self._finished = _line("blocks not held", [event.site])
            case trace.ChangedHands(freed=True):
                self._finished = finished  # each group's blocks go in a call of their own
                self._was_freed.update(event.blocks)
                self._note({*event.blocks}, finished + _line("block freed", event.callers))
            case trace.ChangedHands():
                again = self._was_freed.intersection(event.blocks)
                self._note(again, _line("block handed out again", event.callers))

    def of(self, operations: Sequence[trace.Operation], block: int | None) -> list[Line]:
        """For accesses to a block: their plan, what befell the block before, and their launches."""
        own = [operation for operation in operations if operation.site]
        until = max((operation.launched_at for operation in operations), default=self._trace.now)
        past = [
            line
            for time, blocks, lines in self._history
            if block in blocks and (time < until or len(operations) < 2)
            for line in lines
        ]
        latest: dict[str, Line] = {}
        for line in past:
            latest.pop(line.role, None)
            latest[line.role] = line
        launches = [
            line
            for operation in operations
            if operation.site or operation.runner_site
            for line in _line(f"{operation.kind} launched", operation.callers or [operation.site])
        ]
        return [
            *_line("copies planned", [self._planner] if own else []),
            *self._origin,
            *latest.values(),
            *launches,
        ]
