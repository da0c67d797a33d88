"""What a case may say about the system before its first action. The keys name no subject."""

from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

MAX_TOKENS = 32768
MAX_BLOCK_SIZE = 4096
MAX_BLOCKS = 65536
MAX_RANKS = 8
MAX_MODULES = 256
MAX_LAYERS = 200  # a fingerprint has a byte for it
LAYERS_PER_GROUP = 2
MAX_CACHE_BYTES = 1 << 31
MAX_GROUPS = 8
GROUP_KINDS = ("window", "state", "attention_chunk", "circular")
SCALE_BYTES = 8  # a float32 for the key and one for the value
FINGERPRINT_BYTES = 8
LOSSY_NUMBERS = 8 * FINGERPRINT_BYTES  # for a lossy store, a number holds one bit of a fingerprint
_MAX_HEAD_SIZE = 4096

DType = Literal["float16", "bfloat16", "float32"]
StoreTrigger = Literal["on_compute", "on_preemption"]
STORE_TRIGGERS = get_args(StoreTrigger)


def in_whole_fingerprints(size: int) -> int:
    """A number of bytes, rounded up."""
    return -(-size // FINGERPRINT_BYTES) * FINGERPRINT_BYTES


class Strict(BaseModel):
    """Part of a file that people write, where an unknown key is most likely a typo."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Group(Strict):
    """A KV cache group: full attention, unless one of the keys after `block_size` is given."""

    block_size: int = Field(default=4, ge=1, le=MAX_BLOCK_SIZE)
    window: int | None = Field(default=None, ge=2, le=MAX_TOKENS)
    state: bool = False
    """Mamba states."""
    attention_chunk: int | None = Field(default=None, ge=1, le=MAX_TOKENS)
    """Chunked local attention: a token sees only those in its own chunk of so many."""
    circular: bool = False
    """A request's one block holds the tokens since the last block's end, and is never cached."""

    # For attention layers whose pages differ from those that the set-up describes.
    kv_heads: int | None = Field(default=None, ge=1, le=128)
    head_size: int | None = Field(default=None, ge=2, le=_MAX_HEAD_SIZE)
    value_head_size: int | None = Field(default=None, ge=2, le=_MAX_HEAD_SIZE)
    head_bytes: int | None = Field(default=None, ge=8, le=1 << 15, multiple_of=FINGERPRINT_BYTES)
    """What a head takes for one token, if its format is packed or has scales."""
    head_replicas: int | None = Field(default=None, ge=1, le=MAX_RANKS)

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if len(kinds := [kind for kind in GROUP_KINDS if getattr(self, kind)]) > 1:
            raise ValueError(f"a group cannot have both {kinds[0]} and {kinds[1]}")
        if self.attention_chunk and self.attention_chunk % self.block_size:
            raise ValueError("attention_chunk must be a multiple of block_size")
        if (self.kv_heads or self.value_head_size or self.head_bytes) and not self.head_size:
            raise ValueError("a group whose pages have a shape of their own needs a head_size")
        if self.state and (self.head_size or self.head_replicas):
            raise ValueError("a group of Mamba states has no heads")
        return self

    @property
    def kind(self) -> str:
        return next((kind for kind in GROUP_KINDS if getattr(self, kind)), "full")


class Heads(NamedTuple):
    """What one token takes in an attention layer's page, on one rank."""

    number: int
    key_size: int
    value_size: int
    """0 for MLA, whose head is a single vector."""
    bytes_each: int


class PrefillEngine(Strict):
    """The keys in which the prefill engine of a P/D pair differs from the decode engine."""

    async_scheduling: bool | None = None
    priority: bool | None = None
    no_prefix_caching: bool | None = None
    retention: bool | None = None
    full_graphs: bool | None = None


class EngineSetup(Strict):
    groups: Annotated[tuple[Group, ...], Field(min_length=1, max_length=MAX_GROUPS)] = (Group(),)
    max_model_len: int = Field(default=128, ge=8, le=MAX_TOKENS)
    spare_blocks: int = Field(default=256, ge=0, le=MAX_BLOCKS)
    """Device blocks beyond those of one longest request, so that every value gives a valid pool."""
    host_blocks: int = Field(default=512, ge=1, le=MAX_BLOCKS)
    token_budget: int = Field(default=32, ge=1, le=MAX_TOKENS)
    chunk_limit: int | None = Field(default=None, ge=1, le=MAX_TOKENS)
    """The most tokens for one request in a step, so that several prefills go on at once."""
    max_running: int = Field(default=4, ge=1, le=1024)
    async_scheduling: bool = False
    priority: bool = False
    on_load_failure: Literal["recompute", "fail"] = "recompute"
    no_prefix_caching: bool = False
    no_chunked_prefill: bool = False
    """A step then has room for the longest prompt, whatever `token_budget` says."""

    # A pair of a prefill and a decode engine, and its proxy.
    prefill_engine: PrefillEngine | None = None
    prefill_block_size: int | None = Field(default=None, ge=1, le=MAX_BLOCK_SIZE)
    decoders: int = Field(default=1, ge=1, le=2)
    appends_first_token: bool = False
    """The proxy adds the prefill engine's token to the prompt that the decode engine gets."""
    reused_ids: bool = False
    """The proxy gives all requests one external id, to which vLLM adds a suffix of its own."""

    engines: int = Field(default=1, ge=1, le=2)
    """Each with a connector of its own, over one store."""
    second_engine: Literal["same", "model", "dtype", "parallelism"] = "same"
    """What the second of two engines has of its own. With `parallelism`, it has a single rank."""
    thread_switches: tuple[Annotated[int, Field(ge=1, le=1000)], ...] = Field(
        default=(), max_length=64
    )
    """For each in turn, a thread loses the GIL at that point among those where it could."""

    # The model's shape.
    layers: int = Field(default=LAYERS_PER_GROUP, ge=1, le=31)
    """In each group."""
    kv_heads: int = Field(default=1, ge=1, le=128)
    head_size: int = Field(default=2, ge=2, le=1024, multiple_of=2)
    """In the group with the largest blocks. The others get as much more as makes pages equal."""
    dtype: DType = "float16"
    mla: bool = False
    indexer_bytes: int | None = Field(default=None, ge=8, le=1024, multiple_of=8)
    """For each token, in a second cache that each MLA layer has in the same group."""
    quantised: bool = False
    """The KV is int8, and each head of each token has its scales beside it."""
    cache_dtype: str | None = Field(default=None, pattern=r"^[a-z][a-z0-9_]*$")
    """A `--kv-cache-dtype` that vLLM stores as bytes, such as `fp8`."""
    head_replicas: int = Field(default=1, ge=1, le=MAX_RANKS)
    """So many ranks in a row hold the same KV head, as when there are more ranks than heads."""
    block_major: bool = False
    """A block's pages lie side by side for all layers, so groups can keep unequal pages."""
    kernel_block_size: int | None = Field(default=None, ge=1, le=MAX_BLOCK_SIZE)
    """The attention caches' tensors have blocks of this size, several to one of the scheduler's."""
    multimodal: bool = False
    draft_tokens: int = Field(default=0, ge=0, le=8)
    multi_module_draft: bool = False
    drafter_kv: bool = False
    """The first group's last layer is the drafter's, and is written after sampling."""
    ranks: int = Field(default=1, ge=1, le=MAX_RANKS)
    stages: int = Field(default=1, ge=1, le=MAX_RANKS)
    """Of a pipeline. vLLM shares the layers out, unequally if they do not divide."""
    context_parallel: bool = False
    match_unit: int | None = Field(default=None, ge=1, le=MAX_BLOCK_SIZE)

    # Options: a subject lists the ones it has in `Subject.options`.
    blocks_per_chunk: int = Field(default=1, ge=1, le=64)
    offload_decode: bool = False
    eviction: Literal["lru", "arc"] = "lru"
    store_trigger: StoreTrigger = "on_compute"
    """With `on_preemption`, a tier stores only the KV of preempted requests."""
    lazy: bool = False
    sync_load: bool = False
    retention: bool = False
    disk_tier: bool = False
    disk_backend: bool = False
    """The tier itself is a file, and not host memory."""
    async_init: bool = False
    range_aware: bool = False
    v1_runner: bool = False
    single_decoder: bool = False
    single_prefiller: bool = False
    bidirectional: bool = False
    """The proxy hands the decode engine's KV back to the prefill engine for the next turn."""
    host_buffer: bool = False
    kv_checksum: bool = False
    full_graphs: bool = False
    head_major: bool = False

    @model_validator(mode="after")
    def _pages_can_be_equal(self) -> Self:
        if any(self.largest_block % group.block_size for group in self.groups):
            raise ValueError("each group's block_size must divide the largest")
        if self.mla and (self.kv_heads > 1 or self.quantised):
            raise ValueError("an MLA model has one KV head, and no scales beside it")
        if self.has_state and max(g.block_size for g in self.groups if g.state) > self.state_block:
            raise ValueError("all groups of Mamba states have one block size")
        if self.has_state and self.no_prefix_caching:
            raise ValueError("Mamba states are modelled only with prefix caching")
        if self.has_state and self.longest_chunk < self.largest_block + self.draft_tokens:
            raise ValueError("with states, a step must have room for a block and the drafts")
        if self.has_state and self.state_block <= min(self.draft_tokens, self.largest_block - 1):
            raise ValueError(
                "a Mamba block that is smaller than attention's must outlast the drafts"
            )
        if self.kinds <= {"state", "circular"}:
            raise ValueError("at least one group must have attention")
        if self.context_parallel and not (self.mla and self.largest_block % self.ranks == 0):
            raise ValueError("context_parallel needs mla, and a block size that the ranks divide")
        if self.match_unit and (self.largest_block % self.match_unit or not self.has_state):
            raise ValueError("match_unit needs a group of states, and must divide its block size")
        return self

    @model_validator(mode="after")
    def _layout_is_modelled(self) -> Self:
        sizes = {group.block_size for group in self.groups}
        if self.context_parallel and self.kinds - {"full", "state"}:
            raise ValueError("context_parallel needs full attention in every attention group")
        if self.has_state and self.state_block > self.largest_block // self.shards:
            raise ValueError("with context_parallel, a state's block is one rank's part of a block")
        if self.indexer_bytes and not (self.mla and len(self.groups) == 1):
            raise ValueError("indexer_bytes needs mla, and a single group")
        if "attention_chunk" in self.kinds and (len(sizes) > 1 or self.match_unit):
            raise ValueError("attention_chunk needs one block size in all groups, as vLLM does")
        if "circular" in self.kinds and (self.draft_tokens or self.match_unit):
            raise ValueError("a circular group goes with neither drafts nor match_unit")
        kernel = self.kernel_block_size
        if kernel and (self.context_parallel or any(size % kernel for size in sizes)):
            raise ValueError("kernel_block_size must divide each block, without context_parallel")
        if self.prefill_block_size and (len(sizes) > 1 or self.kinds - {"full", "window"}):
            raise ValueError(
                "prefill_block_size needs one block size, and full or window attention"
            )
        if self.drafter_kv and not (self.draft_tokens and self.groups[0].kind == "full"):
            raise ValueError("drafter_kv needs draft_tokens, and full attention in the first group")
        if self.second_engine != "same" and self.engines == 1:
            raise ValueError("second_engine needs engines: 2")
        if self.second_engine == "dtype" and (self.dtype == "float32" or self._number_bytes == 1):
            raise ValueError("second_engine: dtype needs a cache of float16 or bfloat16")
        if self.second_engine == "parallelism" and not self._can_join_ranks:
            raise ValueError(
                "second_engine: parallelism needs several ranks in one stage, and equal pages of "
                "attention that are neither split nor shared out"
            )
        if self.stages > 1 and (self.draft_tokens or self.stages > self.layers):
            raise ValueError("a pipeline has no drafts, and at most as many stages as `layers`")
        return self

    @model_validator(mode="after")
    def _heads_are_modelled(self) -> Self:
        if self.quantised and self.cache_dtype:
            raise ValueError("give either quantised or cache_dtype")
        attention = [group for group in self.groups if not group.state]
        if max(group.block_size for group in attention) < self.largest_block:
            raise ValueError("a group of Mamba states has no larger blocks than attention has")
        for group in attention:
            replicas, heads = group.head_replicas or self.head_replicas, self.heads_of(group)
            if replicas > 1 and (self.ranks % replicas or heads.number > 1 or self.mla):
                raise ValueError("head_replicas must divide ranks, with one KV head and no mla")
        smaller = {self.page_bytes_of(group) for group in attention} - {self.page_bytes}
        is_regrouped = any(self.mla or not self.page_bytes % size for size in smaller)
        if is_regrouped and not (self.block_major or self.is_one_group_in_vllm):
            raise ValueError("without block_major, vLLM would regroup these unequal pages")
        widest = {g.kind for g in attention if self.page_bytes_of(g) == self.page_bytes}
        if smaller and self.block_major and "full" in self.kinds - widest:
            raise ValueError("with block_major, full attention has the largest pages")
        return self

    @model_validator(mode="after")
    def _is_within_the_limits(self) -> Self:
        if self.workers > MAX_RANKS:
            raise ValueError(f"more than the limit of {MAX_RANKS} ranks on all stages together")
        if self.caches * self.ranks * (1 if self.second_engine == "same" else 2) > MAX_LAYERS:
            raise ValueError(f"more than the limit of {MAX_LAYERS} layers on all ranks together")
        if (
            self.page_bytes * self.layers * (self.device_blocks + self.host_blocks)
            > MAX_CACHE_BYTES
        ):
            raise ValueError(
                f"the caches would be larger than the limit of {MAX_CACHE_BYTES} bytes"
            )
        return self

    @property
    def of_the_prefill_engine(self) -> Self:
        changes = self.prefill_engine.model_dump(exclude_none=True) if self.prefill_engine else {}
        if size := self.prefill_block_size:
            groups = (group.model_copy(update={"block_size": size}) for group in self.groups)
            changes["groups"] = tuple(groups)
        return self.model_copy(update=changes)

    @property
    def _can_join_ranks(self) -> bool:
        is_plain = not (self.kernel_block_size or self.block_major or self.context_parallel)
        has_own_pages = any(g.head_size or g.head_replicas for g in self.groups)
        is_attention = self.kinds.isdisjoint({"state", "circular"}) and not has_own_pages
        return is_plain and is_attention and self.ranks > self.stages == self.head_replicas == 1

    @property
    def on_one_rank(self) -> Self:
        """That rank holds the heads of all the ranks."""
        heads = self.kv_heads * (1 if self.mla else self.ranks)
        return self.model_copy(update={"ranks": 1, "kv_heads": heads})

    @property
    def has_unequal_engines(self) -> bool:
        return bool(self.prefill_block_size or self.single_decoder or self.single_prefiller)

    @property
    def has_state(self) -> bool:
        return any(group.state for group in self.groups)

    @property
    def state_block(self) -> int:
        return min(group.block_size for group in self.groups if group.state)

    @property
    def is_one_group_in_vllm(self) -> bool:
        """Layers that are managed alike share one block table, whatever their pages hold."""
        managed_by = {"block_size", *GROUP_KINDS}
        return len({group.model_dump_json(include=managed_by) for group in self.groups}) == 1

    @property
    def kinds(self) -> set[str]:
        return {group.kind for group in self.groups}

    @property
    def workers(self) -> int:
        return self.ranks * self.stages

    @property
    def sampling_rank(self) -> int:
        """The first rank of the last stage, whose tokens the engine takes."""
        return self.workers - self.ranks

    @property
    def caches(self) -> int:
        """One for each layer and each indexer, on all stages together."""
        return self.layers * len(self.groups) * (2 if self.indexer_bytes else 1)

    def prompts_that_fill(self, segments: int) -> list[int]:
        """The lengths of the fewest fresh prompts that have so many stretches of `alignment`."""
        most = (self.max_model_len - 2) // self.alignment
        lefts = range(segments, 0, -most) if most else ()
        return [min(left, most) * self.alignment + 1 for left in lefts]

    @property
    def longest_chunk(self) -> int:
        return min(self.tokens_in_a_step, self.chunk_limit or MAX_TOKENS)

    @property
    def tokens_in_a_step(self) -> int:
        return max(self.token_budget, self.max_model_len * self.no_chunked_prefill)

    @property
    def shards(self) -> int:
        return self.ranks if self.context_parallel else 1

    @property
    def hit_unit(self) -> int:
        hits_any_state = self.context_parallel and self.has_state
        return self.match_unit or (self.state_block if hits_any_state else self.largest_block)

    @property
    def _number_bytes(self) -> int:
        return 1 if self.quantised or self.cache_dtype else 4 if self.dtype == "float32" else 2

    @property
    def cached_head_size(self) -> int:
        """`head_size`, rounded up until a head holds whole fingerprints."""
        unit = FINGERPRINT_BYTES // min(2, self._number_bytes) // (1 if self.mla else 2)
        return -(-self.head_size // unit) * unit

    def heads_of(self, group: Group) -> Heads:
        """Unless a group has a shape of its own, its heads are widened until pages are equal."""
        widening = 1 if group.head_size else self.largest_block // group.block_size
        keys = group.head_size or self.cached_head_size
        values = 0 if self.mla else group.value_head_size or keys
        content = ((keys + values) * self._number_bytes + SCALE_BYTES * self.quantised) * widening
        content = group.head_bytes or in_whole_fingerprints(content)
        more = SCALE_BYTES * self.quantised * (widening - 1) // 2  # a wider head has no more scales
        sizes = (size and size * widening + more for size in (keys, values))
        return Heads(group.kv_heads or self.kv_heads, next(sizes), next(sizes), content)

    def page_bytes_of(self, group: Group) -> int:
        heads = self.heads_of(group)
        return group.block_size // self.shards * heads.number * heads.bytes_each

    @property
    def page_bytes(self) -> int:
        """Of the largest attention page, and of each Mamba state."""
        return max(self.page_bytes_of(group) for group in self.groups if not group.state)

    @property
    def has_unequal_pages(self) -> bool:
        return any(self.page_bytes_of(g) != self.page_bytes for g in self.groups if not g.state)

    @property
    def block_bytes(self) -> int:
        """Of one block, in all its layers and on all ranks, if every stage were the largest."""
        indexer = self.largest_block // self.shards * (self.indexer_bytes or 0)
        return (self.page_bytes + indexer) * -(-self.layers // self.stages) * self.workers

    @property
    def largest_block(self) -> int:
        return max(group.block_size for group in self.groups)

    @property
    def alignment(self) -> int:
        """Hits end at multiples of this many tokens."""
        return self.largest_block * self.blocks_per_chunk

    @property
    def device_blocks(self) -> int:
        # One more for the null block, and one for each window, which may straddle a boundary.
        straddles = sum(group.window is not None for group in self.groups)
        # Drafts need slots beyond the last token, and a state for each.
        drafts = sum(self.draft_tokens if g.state else bool(self.draft_tokens) for g in self.groups)
        return 1 + self.blocks_for(self.max_model_len) + straddles + drafts + self.spare_blocks

    def blocks_for(self, tokens: int) -> int:
        return sum(1 if g.circular else -(-tokens // g.block_size) for g in self.groups)


VLLM_DEFAULTS: dict[str, Any] = {
    "async_scheduling": True,
    "retention": True,
    "full_graphs": True,
    "on_load_failure": "fail",
    "token_budget": 8192,
    "max_running": 256,
    "chunk_limit": None,
    "priority": False,
    "head_major": False,
    "v1_runner": False,
}
"""Of `vllm serve`. A case's own defaults are those that make a failure easiest to read."""
SMALLEST_SERVING_BLOCK = 16
"""FlashAttention takes only its multiples."""


class QueueSetup(Strict):
    device_blocks: int = Field(default=16, ge=3, le=1024)
    host_blocks: int = Field(default=16, ge=1, le=1024)
    block_size: int = Field(default=4, ge=1, le=64)


class RingSetup(Strict):
    """Of each `group_size` modules the last `num_in_group` are offloaded."""

    modules: int = Field(default=1, ge=1, le=MAX_MODULES)
    prefetch_step: int = Field(default=1, ge=1, le=MAX_MODULES)
    group_size: int = Field(default=1, ge=1, le=MAX_MODULES)
    num_in_group: int = Field(default=1, ge=1, le=MAX_MODULES)
    shapes: int = Field(default=1, ge=1, le=8)
    """How many different weight shapes the modules have, in rotation."""
    after_loading: Literal["nothing", "rewritten", "rebound", "nz"] = "nothing"
    """What a quantisation method does to each loaded weight. It rewrites its values, replaces the
    parameter by one of another shape, or casts it to an NPU's NZ format."""
    without_uva: bool = False

    @property
    def capabilities(self) -> set[str]:
        """Those that a subject needs for it."""
        needs = {
            "processed-weights": self.after_loading != "nothing",
            "storage-formats": self.after_loading == "nz",
            "uva": self.without_uva,
        }
        return {capability for capability, is_needed in needs.items() if is_needed}

    @model_validator(mode="after")
    def _selection_fits_group(self) -> Self:
        if self.num_in_group > self.group_size:
            raise ValueError("num_in_group must not exceed group_size")
        return self
