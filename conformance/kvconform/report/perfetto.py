"""A timeline as a file that ui.perfetto.dev opens: Chrome's trace event format."""

import json
from collections.abc import Iterator
from typing import Any

from kvconform.results.timeline import Timeline

# There is no real time to show, so every mark is equally long.
_MICROSECONDS_PER_MARK = 1000
_OWNERS = "blocks"


def _events(timeline: Timeline) -> Iterator[dict[str, Any]]:
    tracks = {lane: number for number, lane in enumerate([*timeline.lanes, _OWNERS], 1)}

    def at(index: int, lane: str) -> dict[str, Any]:
        return {"pid": 1, "tid": tracks[lane], "ts": index * _MICROSECONDS_PER_MARK}

    for lane in tracks:
        name = f"block {timeline.block}" if lane == _OWNERS and timeline.block else lane
        yield {**at(0, lane), "ph": "M", "name": "thread_name", "args": {"name": name}}
    steps = [mark.step for mark in timeline.marks]
    for step, owners in timeline.owners.items():
        length = steps.count(step) * _MICROSECONDS_PER_MARK
        name = f"step {step}: {owners}"
        yield {**at(steps.index(step), _OWNERS), "ph": "X", "dur": length, "name": name}
    for index, mark in enumerate(timeline.marks):
        yield {
            **at(index, mark.lane),
            "ph": "X",
            "dur": _MICROSECONDS_PER_MARK - 1,
            "name": "CONFLICT: " * mark.conflicts + mark.text,
            "cat": mark.kind,
            "args": {"step": mark.step, "site": mark.site},
        }
        if mark.awaits is not None:
            flow = {"name": "event", "cat": "event", "id": index, "bp": "e"}
            yield {**at(mark.awaits, timeline.marks[mark.awaits].lane), "ph": "s", **flow}
            yield {**at(index, mark.lane), "ph": "f", **flow}


def dumps(timeline: Timeline) -> str:
    """Viewers read `traceEvents`, which must come first. `timeline` is for the HTML report."""
    events, own = list(_events(timeline)), timeline.model_dump(exclude_defaults=True)
    return json.dumps({"traceEvents": events, "format": 1, "timeline": own}) + "\n"


def loads(text: str) -> Timeline:
    return Timeline.model_validate(json.loads(text)["timeline"])
