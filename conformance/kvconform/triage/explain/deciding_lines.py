"""Finds the lines that decided a failure. The one that launched a copy is seldom at fault."""

from collections.abc import Sequence
from typing import NamedTuple

from kvconform import trace
from kvconform.core import source
from kvconform.core.source import Site
from kvconform.protocols import Bench
from kvconform.results.report import Line

_MOST_CALLERS = 6
_MOST_FAULTS = 2
_CLAIM = "hit claimed"
_BEFORE_OVERWRITING = "handle_preemptions"
"""The hook that vLLM promises to call before it overwrites a block that has changed hands."""


def _line(role: str, sites: Sequence[Site | None]) -> list[Line]:
    if not (known := [site for site in sites if site]):
        return []
    functions = list(dict.fromkeys(site.function for site in known if site.function[0] != "<"))
    return [Line(role=role, site=str(known[0]), functions=functions[:_MOST_CALLERS])]


class Store(NamedTuple):
    operation: trace.Operation
    block: int
    page: bytes
    writer: trace.Operation | None
    """What had last written the block."""


class _Call(NamedTuple):
    """The subject's wait for a stream, or its launch on one."""

    time: int
    stream: str | None
    callers: Sequence[Site]


def _where_they_part(early: Sequence[Site], late: Sequence[Site]) -> tuple[Site, Site] | None:
    """The two lines of the innermost function from which both chains of calls came."""
    for one, other in zip(reversed(early), reversed(late), strict=False):
        if one != other:
            return (one, other) if one.where == other.where else None
    return None


class DecidingLines:
    """Keeps, for each block, who last did what to it."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._trace = bench, bench.trace
        self.writers: dict[int, trace.Operation] = {}
        self.bad_store: Store | None = None
        """Set if a load brought back wrong bytes, and the store did not hold the right ones."""
        self._stores: list[Store] = []
        self._first_since_reset = 0
        self._origin: list[Line] = []
        self._history: list[tuple[int, set[int], list[Line]]] = []
        self._planner: Site | None = None
        self._lookups: dict[str, Site | None] = {}
        self._loading: dict[str, set[int]] = {}
        self._finished: list[Line] = []
        self._was_freed: set[int] = set()
        self._faults: list[Line] = []
        self._waits: list[_Call] = []

    def _note(self, blocks: set[int], lines: list[Line]) -> None:
        self._history.append((self._trace.now, blocks, lines))

    def note_fault(self, action: str, handler: Sequence[Site]) -> None:
        self._faults += _line(f"{action} handled", handler)

    def note_wait(self, event: trace.Waited) -> None:
        """Call it from within the wait, whose callers are then on the stack."""
        if event.site:
            self._waits.append(_Call(self._trace.now, event.awaited_stream, source.callers()))

    def _store_of(self, data: bytes, first: int = 0) -> Store | None:
        stores = reversed(self._stores[first:])
        return next((store for store in stores if data and data in store.page), None)

    def follow(self, event: trace.Event) -> None:
        finished, self._finished = self._finished, []
        model, peek = self._bench.model, self._bench.device.peek
        match event:
            case trace.MetadataBuilt():
                self._planner = event.site
            case trace.Executed() | trace.Computed():
                reads = event.reads if isinstance(event, trace.Executed) else ()
                for address, block in (page for span in reads for page in model.pages_in(span)):
                    page = peek(address, model.page_bytes_at(address))
                    self._stores.append(
                        Store(event.operation, block, page, self.writers.get(block))
                    )
                for _, block in (page for span in event.writes for page in model.pages_in(span)):
                    self.writers[block] = event.operation
            case trace.WrongKV(last_writer=trace.Operation(site=Site())):
                # A load mostly brings back faithfully what went wrong on the way out.
                wrong = self._store_of(event.found)
                right = self._store_of(event.expected, self._first_since_reset)
                self.bad_store = None if right else wrong
                if store := wrong or right:
                    role = "these wrong bytes stored" if wrong else "the right bytes stored"
                    self._origin = _line(role, store.operation.callers or [store.operation.site])
            case trace.CacheReset(external=True):
                self._first_since_reset = len(self._stores)
            case trace.LookedUp():
                self._lookups[event.request] = event.site
            case trace.Granted() if event.external_tokens:
                self._loading[event.request] = blocks = set[int]().union(*event.block_tables)
                self._note(blocks, _line(_CLAIM, [self._lookups.get(event.request)]))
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

    def late_hook(
        self, operations: Sequence[trace.Operation], step_ends: Sequence[int]
    ) -> tuple[Line, str] | None:
        """Finds out whether the model runner overwrote a block before it let the connector protect
        the block. If so, returns the runner's line and a sentence that explains it."""
        kernel = next((operation for operation in operations if operation.runner_site), None)
        copy = next((operation for operation in operations if operation.site), None)
        if not (kernel and copy):
            return None
        began = kernel.launched_at
        end = next((end for end in step_ends if end > began), self._trace.now)
        for call in (_Call(copy.launched_at, copy.stream, copy.callers), *self._waits):
            is_in_the_hook = any(site.function == _BEFORE_OVERWRITING for site in call.callers)
            is_next = began < call.time <= end and call.stream == copy.stream
            if (
                is_in_the_hook
                and is_next
                and (sites := _where_they_part(kernel.callers, call.callers))
            ):
                return _line("order decided", sites[:1])[0], (
                    f"the engine, because {sites[0].function} launches {kernel.kind} on line "
                    f"{sites[0].line}, and reaches the connector's {_BEFORE_OVERWRITING} only on "
                    f"line {sites[1].line}"
                )
        return None

    def _latest(self, block: int | None, until: int) -> list[Line]:
        """The last line of each role that concerned the block."""
        latest: dict[str, Line] = {}
        for time, blocks, lines in self._history:
            for line in lines if block in blocks and time < until else ():
                latest.pop(line.role, None)
                latest[line.role] = line
        return list(latest.values())

    def of(self, operations: Sequence[trace.Operation], block: int | None) -> list[Line]:
        """The faults so far, the accesses' plan, what happened to their block, and their launches.
        If the bytes were stored wrong, the block is the one that they were stored from."""
        is_planned = any(operation.site for operation in operations)
        plan = _line("copies planned", [self._planner] if is_planned else [])
        is_a_pair = len(operations) > 1
        until = max(op.launched_at for op in operations) if is_a_pair else self._trace.now
        past = self._latest(block, until)
        if store := self.bad_store:
            claims = [line for line in self._latest(block, self._trace.now) if line.role == _CLAIM]
            past = self._latest(store.block, store.operation.launched_at)
            past = [line for line in past if line.role != _CLAIM]
            return [*self._faults[-_MOST_FAULTS:], *plan, *past, *self._origin, *claims]
        launches = [
            line
            for operation in operations
            if operation.site or operation.runner_site
            for line in _line(f"{operation.kind} launched", operation.callers or [operation.site])
        ]
        return [*self._faults[-_MOST_FAULTS:], *plan, *self._origin, *past, *launches]
