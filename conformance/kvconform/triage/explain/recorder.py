"""Replays a failing case and draws up its timeline, as far as the failure."""

import dataclasses
import itertools
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvconform import trace
from kvconform.cases.actions import Action, Step
from kvconform.cases.format import Case
from kvconform.harness.example import Example
from kvconform.harness.interpreter import Interpreter
from kvconform.model import Model
from kvconform.protocols import Engine
from kvconform.results.report import Line
from kvconform.results.timeline import SCHEDULER, Kind, Mark, Timeline
from kvconform.rules.checker import Violation
from kvconform.triage.explain.deciding_lines import DecidingLines
from kvconform.triage.explain.fault_handlers import busiest_function
from kvconform.triage.explain.shortage import shortage

_MAX_MARKS = 3000
_LAYER_KERNEL = re.compile(r" of layer \d+$")
_FORWARD_PASS = "forward pass"


def _ranges(blocks: Iterable[int]) -> str:
    """For example `1-3, 7`."""
    ordered = enumerate(sorted({*blocks} - {trace.NULL_BLOCK}))
    runs = [[b for _, b in run] for _, run in itertools.groupby(ordered, lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _in_words(event: trace.Event) -> str | None:
    match event:
        case trace.LookedUp(hit_tokens=None):
            return f"lookup {event.request}: deferred"
        case trace.LookedUp():
            return f"lookup {event.request}: {event.local_tokens} local, {event.hit_tokens} hit"
        case trace.Granted():
            return f"grant {event.request} a load of {event.external_tokens} tokens"
        case trace.Forwarded():
            return f"run {event.request}, tokens {event.start}-{event.end - 1}"
        case trace.Preempted():
            return f"preempt {event.request}"
        case trace.Finished():
            return f"finish {event.request}" + ", blocks held" * event.held
        case trace.Reported():
            kinds = {"received": event.received, "sent": event.sent, "failed": event.failed}
            parts = [f"{', '.join(sorted(names))} {kind}" for kind, names in kinds.items() if names]
            parts += [f"blocks {_ranges(event.invalid_blocks)} invalid"] * bool(
                event.invalid_blocks
            )
            return f"report: {'; '.join(parts)}" if parts else None
        case trace.CopyFailed():
            return "the injected load failure strikes"
        case trace.AuditBegan():
            return "all has drained; the audit begins"
    return None


class _Ownership:
    """Which blocks each request has a use for. The worker's tables also list those that a window
    or a state has left behind, which the scheduler has freed."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.blocks: dict[str, set[int]] = {}
        self._loading: set[str] = set()
        self._finished: set[str] = set()

    def follow(self, event: trace.Event) -> None:
        match event:
            case trace.Granted():
                self.blocks[event.request] = set().union(*event.block_tables)
                if event.is_async:
                    self._loading.add(event.request)
            case trace.Forwarded():
                self.blocks[event.request] = blocks = set[int]()
                for layer in self._model.layers:
                    first = layer.first_token_read(event.start) // layer.block_size
                    table = event.block_tables[layer.group]
                    blocks.update(table if layer.is_circular else table[first:])
            case trace.Preempted():
                self.blocks.pop(event.request, None)
            case trace.Finished():
                self._finished.add(event.request)
                if not event.held and event.request not in self._loading:
                    self.blocks.pop(event.request, None)
            case trace.Reported():
                self._loading.difference_update(event.received)
                for request in self._finished.intersection([*event.received, *event.sent]):
                    self.blocks.pop(request, None)


@dataclass(eq=False)
class _Entry:
    time: float
    mark: Mark
    awaits: "_Entry | None" = None


class Recording(NamedTuple):
    timeline: Timeline
    lines: list[Line]
    engines_order: str | None
    """See `Found`."""
    shortage: str
    """For a stall, what the scheduler has left and what its requests need."""


class _Recorder:
    def __init__(self, example: Example, violation: Violation, engines: Sequence[Engine]) -> None:
        self._example, self._violation, self._engines = example, violation, engines
        self._trace = example.bench.trace
        self._entries: list[_Entry] = []
        self._operations: dict[trace.Operation, _Entry] = {}
        self._records: dict[int, _Entry] = {}
        self._ownership = _Ownership(example.bench.model)
        self._owned: dict[int, dict[str, set[int]]] = {}
        self._step_ends: list[int] = []
        self._block: int | None = None
        self._has_failed, self._is_a_new_step = False, True
        self._launches: dict[trace.Operation, _Entry] = {}
        self._changes_of_hands: list[tuple[int, trace.ChangedHands]] = []
        self._deciding_lines = DecidingLines(example.bench)
        self._ranks: defaultdict[str, set[int]] = defaultdict(set)
        self._lines: list[Line] = []
        self._accesses: list[trace.Operation] = []
        self._shortage = ""
        self._trace.listen_to_all(self._hear)

    def add(
        self, lane: str, kind: Kind, text: str, site: object = None, time: float | None = None
    ) -> _Entry:
        mark = Mark(lane=lane, step=0, kind=kind, text=text, site=str(site or ""))
        entry = _Entry(self._trace.now if time is None else time, mark)
        if not self._has_failed:
            self._entries.append(entry)
        return entry

    def apply(self, action: Action) -> None:
        if not isinstance(action, Step):
            self.add(SCHEDULER, "action", str(action), time=self._trace.tick())
        if not action.injected_faults:
            return self._example.apply(action)
        steps = len(self._step_ends)
        with busiest_function() as handler:
            self._example.apply(action)
        if len(self._step_ends) == steps:  # or the function may only have been busy with a step
            self._deciding_lines.note_fault(str(action), handler)
        return None

    def _blocks_in(self, spans: Sequence[trace.Span]) -> set[int]:
        return {block for span in spans for _, block in self._example.bench.model.pages_in(span)}

    def _launch(self, operation: trace.Operation) -> _Entry:
        if operation not in self._launches:
            lane, text = f"thread {operation.thread}", f"launch {operation.label}"
            site = operation.site or operation.runner_site
            entry = self.add(lane, "note", text, site, operation.launched_at)
            self._launches[operation] = entry
        return self._launches[operation]

    def _operation(self, operation: trace.Operation, blocks: Iterable[int] = ()) -> _Entry:
        if operation not in self._operations:
            thread, label, site = f"thread {operation.thread}", operation.label, operation.site
            if site and operation.stream:
                self._launch(operation)
            ranges = _ranges(blocks) if site else ""
            text = f"{label.removeprefix('a ').removesuffix(' copy')} {ranges}" if ranges else label
            kind: Kind = "copy" if site else "compute"
            lane, site = operation.stream or thread, site or operation.runner_site
            self._operations[operation] = self.add(lane, kind, text, site)
        return self._operations[operation]

    def _hear(self, event: trace.Event) -> None:
        # Who has just been given a block shows only later in the step, when the model runs.
        if not self._has_failed or not self._is_a_new_step:
            self._ownership.follow(event)
            if isinstance(event, trace.Granted | trace.Forwarded) or self._is_a_new_step:
                self._owned[len(self._step_ends) + 1] = dict(self._ownership.blocks)
            self._is_a_new_step = isinstance(event, trace.StepEnded)
        if isinstance(event, trace.Waited):  # the wait that came too late follows the failure
            self._deciding_lines.note_wait(event)
        elif isinstance(event, trace.StepEnded):
            self._step_ends.append(self._trace.now)
        if self._has_failed:
            return
        self._deciding_lines.follow(event)
        entry = self._draw(event)
        if self._example.has_broken(self._violation.place):
            block, store = getattr(event, "block", None), self._deciding_lines.bad_store
            self._block = store.block if store else block
            for culprit in self._culprits(event, entry):
                culprit.mark.conflicts = True
            accesses = [op for op, entry in self._operations.items() if entry.mark.conflicts]
            accesses.sort(key=lambda operation: operation.launched_at)
            for operation in (operation for operation in accesses if operation.stream):
                self._launch(operation).mark.leads_to_conflict = True
            self._draw_changes_of_hands(store.operation.launched_at if store else self._trace.now)
            self._accesses, self._lines = accesses, self._deciding_lines.of(accesses, block)
            if isinstance(event, trace.Stalled) and event.requests and self._engines:
                blocks = self._ownership.blocks, self._engines[-1].used_blocks()
                self._shortage = shortage(self._example.ledger, event, *blocks)
            self.add(SCHEDULER, "failure", f"{self._violation.rule} breaks")
            self._has_failed = True

    def _draw_changes_of_hands(self, until: int) -> None:
        changes = [
            (t, c) for t, c in self._changes_of_hands if self._block in c.blocks and t < until
        ]
        for time, change in changes[-2:] if len(changes) > 1 else ():
            text = f"{'free' if change.freed else 'hand out'} block {self._block}"
            site = next(iter(change.callers), None)
            self.add(SCHEDULER, "note", text, site, time).mark.leads_to_conflict = True

    def _draw(self, event: trace.Event) -> _Entry | None:
        match event:
            case trace.Executed() | trace.Computed():
                self._operation(event.operation, self._blocks_in([*event.writes, *event.reads]))
            case trace.ChangedHands():
                self._changes_of_hands.append((self._trace.now, event))
            case trace.Recorded():
                self._record(event.stream, self._trace.now - 1, event.site)
            case trace.Waited():
                # Waiting for a whole stream is waiting for a record that the subject never sees.
                record = self._records.get(event.recorded_at) or self._record(
                    event.awaited_stream, event.recorded_at, event.site
                )
                entry = self.add(
                    event.stream or f"thread {event.thread}", "wait", "wait", event.site
                )
                entry.awaits = record
                self._ranks[entry.mark.lane].add(event.rank)
                return entry
            case trace.Submitted() if event.request.startswith("("):
                self.add(SCHEDULER, "action", f"submit {event.request}")
            case _ if text := _in_words(event):
                self.add(SCHEDULER, "note", text)
        return None

    def _record(self, stream: str, time: int, site: object) -> _Entry:
        self._records[time] = self.add(stream, "record", "record", site, time)
        return self._records[time]

    def _culprits(self, event: trace.Event, drawn: _Entry | None) -> list[_Entry]:
        match event:
            case trace.CacheRace() | trace.BufferRace():
                blocks = [event.block] if isinstance(event, trace.CacheRace) else []
                operations = [event.first.operation, event.second.operation]
                return [self._operation(operation, blocks) for operation in operations]
            case trace.WrongKV() if store := self._deciding_lines.bad_store:
                return [self._operation(op) for op in (store.writer, store.operation) if op]
            case trace.WrongKV() | trace.WrongWeights():
                writer = [self._operation(event.last_writer)] if event.last_writer else []
                return [*writer, self.add("the compute stream", "compute", "reads the wrong bytes")]
            case trace.Stored() | trace.Loaded():
                copy = self._operation(event.operation, [event.block])
                if self._violation.is_warning:  # it is about the copy's wait, not about its bytes
                    waits = [e for e in self._entries if e.mark.lane == copy.mark.lane and e.awaits]
                    return [w for wait in waits[-1:] for w in (wait, wait.awaits) if w]
                last = self._deciding_lines.writers.get(event.block)
                return [copy, self._operation(last)] if last else [copy]
        return [drawn] if drawn else []

    def _put_in_stream_order(self) -> None:
        """Sorts the marks. A stream reaches a record or a wait only after its earlier work."""
        launched_at = {entry: op.launched_at for op, entry in self._operations.items()}
        reached: dict[str, float] = {}
        for entry in sorted(self._entries, key=lambda entry: launched_at.get(entry, entry.time)):
            if entry.mark.kind in ("record", "wait"):
                earlier = reached.get(entry.mark.lane, 0), entry.awaits.time if entry.awaits else 0
                entry.time = max(entry.time, max(earlier) + 0.001)
            reached[entry.mark.lane] = entry.time
        self._entries.sort(key=lambda entry: (entry.mark.kind == "failure", entry.time))

    def _worth_showing(self) -> list[_Entry]:
        """The marks, without records that nobody waited for, and with one for each forward pass."""
        awaited = {entry.awaits for entry in self._entries}
        shown: list[_Entry] = []
        last_in_lane: dict[str, Mark] = {}
        end = max((e.time for e in self._entries if e.mark.conflicts), default=self._trace.now)
        for entry in (e for e in self._entries if e.time <= end or e.mark.kind == "failure"):
            mark = entry.mark
            mark.step = 1 + bisect_left(self._step_ends, entry.time)
            if mark.kind == "compute" and _LAYER_KERNEL.search(mark.text) and not mark.conflicts:
                mark.text = _FORWARD_PASS
            repeats = mark.text == _FORWARD_PASS and mark == last_in_lane.get(mark.lane)
            if not repeats and (mark.kind != "record" or entry in awaited):
                shown.append(entry)
                last_in_lane[mark.lane] = mark
        early = shown[:-_MAX_MARKS]
        kept = [entry for entry in early if entry.mark.conflicts or entry.mark.leads_to_conflict]
        return kept + shown[-_MAX_MARKS:]

    def _name_ranks(self, marks: Sequence[Mark]) -> None:
        ranks = self._ranks
        for operation in self._operations:
            for lane in filter(None, (operation.stream, f"thread {operation.thread}")):
                ranks[lane].add(operation.rank)
        for mark in marks if any(map(any, ranks.values())) else ():
            if own := ranks[mark.lane]:
                mark.lane += ", all ranks" if len(own) > 1 else f", rank {min(own)}"

    def _owners(self, step: int) -> str:
        owned = self._owned.get(step, {})
        if self._block is None:
            return "; ".join(f"{request}: {_ranges(blocks)}" for request, blocks in owned.items())
        return (
            ", ".join(name for name, blocks in owned.items() if self._block in blocks) or "nobody"
        )

    def _timeline(self) -> Timeline:
        self._put_in_stream_order()
        shown = self._worth_showing()
        index = {entry: number for number, entry in enumerate(shown)}
        for entry in shown:
            entry.mark.awaits = index.get(entry.awaits) if entry.awaits else None
        marks = [entry.mark for entry in shown]
        self._name_ranks(marks)
        owners = {mark.step: self._owners(mark.step) for mark in marks}
        return Timeline(marks=marks, block=self._block, owners=owners)

    def recording(self) -> Recording:
        late = self._deciding_lines.late_hook(self._accesses, self._step_ends)
        lines = [*self._lines, late[0]] if late else self._lines
        return Recording(self._timeline(), lines, late[1] if late else None, self._shortage)


def _note_callers(example: Example) -> None:
    example.bench.trace.wants_callers = True


def record(interpreter: Interpreter, case: Case, violation: Violation) -> Recording | None:
    """Replays the case with a recorder. Returns None if the failure does not come back."""
    subject, engines = interpreter.subject, list[Engine]()
    if make := subject.engine:

        def make_and_keep(*arguments: Any) -> Engine:
            engines.append(make(*arguments))
            return engines[-1]

        subject = dataclasses.replace(subject, engine=make_and_keep)
    example = dataclasses.replace(interpreter, subject=subject, watch=_note_callers).start(case)
    recorder = _Recorder(example, violation, engines)
    for action in case.actions:
        recorder.apply(action)
    example.finish()
    return recorder.recording() if example.has_broken(violation.place) else None
