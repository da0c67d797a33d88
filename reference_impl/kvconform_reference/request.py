from dataclasses import dataclass, field

from kvconform_reference.config import Config

Tenant = tuple[str | None, ...]
"""A cache salt and a LoRA adapter."""
BlockKey = tuple[Tenant, int, tuple[int, ...]]
"""With a group, and all tokens up to the block's end: KV depends on the whole prefix."""
BlockTables = list[list[int]]


@dataclass(eq=False)
class Request:
    id: str
    tokens: list[int]
    max_tokens: int
    priority: int = 0
    tenant: Tenant = (None, None)
    skips_cache: bool = False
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
        return (
            self.tenant,
            group,
            tuple(self.tokens[: (index + 1) * config.groups[group].block_size]),
        )
