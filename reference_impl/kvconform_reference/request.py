from dataclasses import dataclass, field

from kvconform_reference.config import Config

BlockKey = tuple[int, tuple[int, ...]]
"""A group, and all tokens up to the block's end: KV depends on the whole prefix."""
BlockTables = list[list[int]]


@dataclass(eq=False)
class Request:
    id: str
    tokens: list[int]
    max_tokens: int
    priority: int = 0
    num_computed: int = 0
    """Includes tokens that are scheduled, or being loaded, and not there yet."""
    num_unsampled: int = 0
    """Output tokens of steps still in flight, whose values are not known yet."""
    finished: bool = False
    block_tables: BlockTables = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_prompt = len(self.tokens)

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) + self.num_unsampled

    def block_key(self, config: Config, group: int, index: int) -> BlockKey:
        return group, tuple(self.tokens[: (index + 1) * config.groups[group].block_size])
