"""Says what a scheduler that has stalled has left, and what its requests need."""

from collections.abc import Collection, Iterator, Mapping

from kvconform import trace
from kvconform.core.setups import EngineSetup
from kvconform.rules.ledger import Ledger
from kvconform.trace import readable


def _lines(
    ledger: Ledger, setup: EngineSetup, stuck: Collection[str], held: Mapping[str, int], used: int
) -> Iterator[str]:
    is_one_pool = setup.engines == 1 and "prefill-decode" not in ledger.subject.capabilities
    free = setup.device_blocks - 1 - used
    pool = (
        f"{free} of {free + used} GPU blocks free" if is_one_pool else f"{used} GPU blocks in use"
    )
    yield (
        f"the scheduler has {pool}, a budget of {setup.longest_chunk} tokens for a request in a "
        f"step, and room for {setup.max_running} running requests"
    )
    fits = []
    for name in (name for name in stuck if name in ledger.unfinished):
        record = ledger.unfinished[name]
        tokens = max(record.prompt_tokens, record.tokens_looked_up, record.computed.stop + 1)
        needed = setup.blocks_for(tokens)
        fits.append(needed - held.get(name, 0) <= free)
        yield (
            f"{name} uses {held.get(name, 0)} blocks, has computed up to token "
            f"{record.computed.stop} of {tokens}, and needs up to {needed} blocks in all"
        )
    if is_one_pool and fits:
        yield (
            "the free blocks would do for each request, so look at the token budget, the "
            "connector's answers, and blocks that the scheduler reserves"
            if all(fits)
            else "so the scheduler may lack blocks"
        )


def shortage(
    ledger: Ledger, stall: trace.Stalled, blocks: Mapping[str, set[int]], used: Collection[int]
) -> str:
    """Describes a stall. `blocks` are those that each request uses, and `used` all that are
    taken."""
    held = {name: len(own - {trace.NULL_BLOCK}) for name, own in blocks.items()}
    setup = ledger.engine
    return (
        readable("\n".join(_lines(ledger, setup, stall.requests, held, len(used)))) if setup else ""
    )
