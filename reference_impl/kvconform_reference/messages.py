"""What the scheduler's side and the worker's side tell each other. They share nothing else."""

from dataclasses import dataclass, field

from kvconform_reference.request import BlockTables


@dataclass
class Transfer:
    job: int
    request: str
    is_store: bool
    blocks: list[int]
    slots: list[int]


@dataclass
class Plan:
    """The planner's orders for one step."""

    flush: bool = False
    loads: list[Transfer] = field(default_factory=list)
    stores: list[Transfer] = field(default_factory=list)
    held: list[str] = field(default_factory=list)
    """Finished requests that keep their blocks until the worker reports them sent."""


@dataclass
class Step:
    work: dict[str, range] = field(default_factory=dict)
    """The tokens to compute for each scheduled request."""
    block_tables: dict[str, BlockTables] = field(default_factory=dict)
    """A snapshot, of the scheduled requests only."""
    sampling: list[str] = field(default_factory=list)
    new_blocks: set[int] = field(default_factory=set)
    plan: Plan = field(default_factory=Plan)


@dataclass
class Report:
    jobs: dict[int, bool] = field(default_factory=dict)
    """Each job that has ended, and whether it succeeded."""
    received: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    sent: list[str] = field(default_factory=list)
