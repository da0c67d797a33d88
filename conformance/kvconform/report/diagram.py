"""Lays a timeline out for the HTML report: a column for each lane, and time running down."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from kvconform.results.timeline import SCHEDULER, Mark, Timeline

ROW = 22
_GUTTER = 16
_STEP_COLUMN = 64
_CHARACTER = 7.3  # of a 12-pixel monospace font
_WIDEST_TEXT = 38
_STEPS_SHOWN = 14
_NEIGHBOURS, _ACTIONS_IN_FOCUS = 8, 3


class Box(NamedTuple):
    x: float
    y: float
    width: float
    label: str
    mark: Mark


class Band(NamedTuple):
    """One step, or with a `gap`, some that are left out."""

    y: float
    height: float
    step: int
    owners: str
    gap: str = ""


class Column(NamedTuple):
    x: float
    width: float
    name: str


def _clipped(text: str) -> str:
    """Cuts the middle out, because a label ends with its answer, such as `8 hit`."""
    half = _WIDEST_TEXT // 2
    return text if len(text) <= _WIDEST_TEXT else f"{text[: half - 1]}…{text[-half:]}"


def _is_routine(mark: Mark) -> bool:
    return mark.kind in ("compute", "record", "wait") or mark.text.startswith("run ")


def _is_key(mark: Mark) -> bool:
    return mark.conflicts or mark.leads_to_conflict or mark.kind == "failure"


def _in_focus(timeline: Timeline) -> set[int]:
    """The indices of the marks at fault, of those just before them, and of the last actions."""
    marks = timeline.marks
    key = [index for index, mark in enumerate(marks) if _is_key(mark)] or [len(marks) - 1]
    lanes = {SCHEDULER, *(marks[index].lane for index in key)}
    near = {index - back for index in key for back in range(1 + _NEIGHBOURS // len(key))}
    actions = [index for index, mark in enumerate(marks) if mark.kind == "action"]
    # A wait would mislead without its record, which may be far away.
    near = {i for i in near if i >= 0 and marks[i].lane in lanes and marks[i].kind != "wait"}
    return {*key, *near, *actions[-_ACTIONS_IN_FOCUS:]}


def _steps_to_show(timeline: Timeline) -> set[int]:
    """All that led to the conflict, and then the latest in which more happened than decoding."""
    marks: defaultdict[int, list[Mark]] = defaultdict(list)
    for mark in timeline.marks:
        marks[mark.step].append(mark)
    key = [step for step, group in marks.items() if any(map(_is_key, group))]
    if len(marks) <= _STEPS_SHOWN // 2:
        return set(marks)
    texts = {step: [m.text for m in group if not _is_routine(m)] for step, group in marks.items()}
    news = [step for step in reversed(marks) if texts[step] not in ([], texts.get(step - 1))]
    actions = [step for step in news if any(mark.kind == "action" for mark in marks[step])]
    chosen = dict.fromkeys([*key, *actions[: _STEPS_SHOWN // 2], *news])
    return set(list(chosen)[:_STEPS_SHOWN])


@dataclass
class Diagram:
    columns: dict[str, Column] = field(default_factory=dict)
    bands: list[Band] = field(default_factory=list)
    boxes: dict[int, Box] = field(default_factory=dict)
    width: float = _STEP_COLUMN
    height: float = 0

    @classmethod
    def of(cls, timeline: Timeline, focused: bool = False) -> "Diagram":
        diagram, steps = cls(), _steps_to_show(timeline)
        shown = {index: mark for index, mark in enumerate(timeline.marks) if mark.step in steps}
        if focused:
            shown = {index: timeline.marks[index] for index in sorted(_in_focus(timeline))}
        owners = [timeline.owners[mark.step] for mark in shown.values()]
        if any(owners):
            heading = f"block {timeline.block}'s owner" if timeline.block else "blocks in use"
            diagram._add_column("", heading, owners)
        for lane in timeline.lanes:
            if texts := [mark.text for mark in shown.values() if mark.lane == lane]:
                diagram._add_column(lane, lane, texts)
        previous = 0
        for step, marks in itertools.groupby(shown.items(), lambda item: item[1].step):
            if (skipped := step - previous - 1) > 0:
                gap = f"{skipped} more {'step' if skipped == 1 else 'steps'}"
                diagram.bands.append(Band(diagram.height, ROW, step, "", gap))
                diagram.height += ROW
            diagram._add_step(step, dict(marks), _clipped(timeline.owners[step]))
            previous = step
        return diagram

    def _add_column(self, lane: str, heading: str, texts: list[str]) -> None:
        width = max(len(_clipped(text)) for text in [heading, *texts]) * _CHARACTER + 12
        self.columns[lane] = Column(self.width, width, _clipped(heading))
        self.width += width + _GUTTER

    def _add_step(self, step: int, marks: dict[int, Mark], owners: str) -> None:
        top = self.height
        for index, mark in marks.items():
            column, previous = self.columns[mark.lane], marks.get(index - 1)
            if previous and mark.awaits == index - 1 and previous.lane != mark.lane:
                self.height -= ROW  # beside its record
            self.boxes[index] = Box(
                column.x, self.height + 2, column.width, _clipped(mark.text), mark
            )
            self.height += ROW
        self.bands.append(Band(top, self.height - top, step, owners))

    @property
    def arrows(self) -> list[str]:
        """An SVG path from each record to each wait for it."""
        paths = []
        for wait in self.boxes.values():
            if record := self.boxes.get(-1 if wait.mark.awaits is None else wait.mark.awaits):
                leftwards = wait.x < record.x
                start = record.x + record.width * (not leftwards), record.y + ROW / 2 - 2
                end = wait.x + wait.width * (wait.x <= record.x), wait.y + ROW / 2 - 2
                bend = start[0] + (-1 if leftwards else 1) * _GUTTER / 2
                paths.append(f"M{start[0]:.0f} {start[1]:.0f}H{bend:.0f}V{end[1]:.0f}H{end[0]:.0f}")
        return paths
