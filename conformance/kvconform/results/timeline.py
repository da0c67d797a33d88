"""What happened in a failing case, lane by lane."""

from typing import Literal

from pydantic import BaseModel, Field

SCHEDULER = "scheduler"
Kind = Literal["action", "note", "compute", "copy", "record", "wait", "failure"]


class Mark(BaseModel):
    lane: str
    step: int
    kind: Kind
    text: str
    site: str = ""
    awaits: int | None = None
    """For a wait, the index of the record that it waits for."""
    conflicts: bool = False
    """Whether it is one of the two accesses that the finding is about."""
    leads_to_conflict: bool = False
    """Whether it launched one of them, or made their block change hands."""


class Timeline(BaseModel):
    marks: list[Mark] = Field(default_factory=list)
    """In the order in which they took effect, which for a stream is later than their launch."""
    block: int | None = None
    """The block of the KV cache that the finding is about."""
    owners: dict[int, str] = Field(default_factory=dict)
    """For each step: who had that block, or if there is none, which blocks each request had."""

    @property
    def lanes(self) -> list[str]:
        """The scheduler, the threads, and then the streams."""
        lanes = dict.fromkeys(mark.lane for mark in self.marks)
        return sorted(lanes, key=lambda lane: (lane != SCHEDULER, not lane.startswith("thread ")))
