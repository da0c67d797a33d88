"""Asks a drained engine for all that was stored, so that a poisoned entry comes out."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from kvconform import trace
from kvconform.cases.actions import Reset, Restart, Submit
from kvconform.model.fingerprints import Tenant
from kvconform.protocols import Engine
from kvconform.rules.recovery import FAILURES_OF_ONE_ENTRY
from kvconform.rules.tier.model import TierModel, is_modelled, is_one_chain, stores_each_block_once

if TYPE_CHECKING:
    from kvconform.harness.drivers.engine import EngineDriver, Request

# To probe a disk tier the host tier must be filled, which is worth so many of the longest prompts.
_MOST_FILLERS = 3


class Audit:
    def __init__(self, driver: EngineDriver, engine: Engine, tier: TierModel) -> None:
        self._driver, self._engine, self._tier = driver, engine, tier
        self._setup, self._bench = driver.setup, driver.bench
        self._asked: set[int] = set()
        self._last_hit = 0
        self._was_granted_more_than_it_read = False
        self._has_failed_a_load, self._repeats_left = False, FAILURES_OF_ONE_ENTRY
        self._bench.trace.subscribe(self)

    def on_reported(self, event: trace.Reported) -> None:
        self._has_failed_a_load |= bool(event.failed or event.invalid_blocks)

    def on_granted(self, event: trace.Granted) -> None:
        self._last_hit = event.local_tokens + event.external_tokens
        self._was_granted_more_than_it_read = any(
            block != trace.NULL_BLOCK
            for layer in self._bench.model.layers
            if layer.window
            for first_read in [layer.first_token_read(self._last_hit) // layer.block_size]
            for block in event.block_tables[layer.group][:first_read]
        )

    def run(self, requests: Mapping[str, Request], limit: int | None) -> None:
        """With a `limit`, only so many prompts are asked for, those of the last requests first."""
        self._reads_left = math.inf if limit is None else limit
        # Going past the output also reaches whatever was stored for steps still in flight.
        beyond, longest = self._setup.alignment + 1, self._setup.max_model_len - 1
        lengths = {name: min(r.length + beyond, longest) for name, r in requests.items()}
        for name in reversed(lengths) if limit else sorted(lengths, key=lambda n: -lengths[n]):
            self._read_back(name, requests[name].submitted.tokens, lengths[name])
        if self._tier.blocks and self._driver.stats["stores"]:
            self._probe_capacity()
            self._probe_the_disk()
            self._probe_a_reset()

    def _probe(self, name: str, tokens: int, max_tokens: int, prefix: str | None = None) -> None:
        tenant = self._bench.model.texts[prefix].tenant if prefix else Tenant()
        # Built unchecked: these names may be longer than a case's.
        fields = {"request": name, "tokens": tokens, "max_tokens": max_tokens, "prefix": prefix}
        self._driver.submit(Submit.model_construct(None, **tenant._asdict(), **fields))
        self._driver.run_until_idle()

    def _read_back(self, name: str, prompt: int, tokens: int) -> None:
        """Ask for ever shorter prefixes, until each page that can be hit has been read."""
        model = self._bench.model
        hashes, cached = model.texts[name].hashes, [c for c in model.layers if not c.is_circular]
        while tokens > self._setup.hit_unit and hashes[tokens - 1] not in self._asked:
            if self._reads_left <= 0:
                return
            self._reads_left -= 1
            self._last_hit = 0
            self._engine.reset(external=False, running=False)
            self._probe(f"(replay of {name}, {tokens} tokens)", tokens, 1, prefix=name)
            self._ask_again_while_loads_fail(name, tokens)
            hit = self._last_hit
            # The device has cached those blocks as loaded, and serves them to a shorter prompt.
            if hit and self._was_granted_more_than_it_read:
                again = f"(replay of {name} on the device, {hit} of {tokens} tokens)"
                self._probe(again, hit, 1, prefix=name)
            # A hit reads only its window, or its one state, so what lies before is still unread.
            unread = max(hit if c.is_state else c.first_token_read(hit) for c in cached)
            shorter = min(tokens - 1, unread)
            if self._driver.subject.keeps_state and tokens > prompt:
                shorter = max(shorter, prompt)  # some connectors hit only whole prompts
            self._asked.update(hashes[shorter:tokens])
            tokens = shorter

    def _ask_again_while_loads_fail(self, name: str, tokens: int) -> None:
        while self._has_failed_a_load and self._repeats_left:
            self._has_failed_a_load, self._last_hit = False, 0
            self._repeats_left -= 1
            self._engine.reset(external=False, running=False)
            again = f"(replay of {name} after a failed load, {self._repeats_left} to go)"
            self._probe(again, tokens, 1, prefix=name)

    def _probe_capacity(self) -> None:
        setup = self._setup
        if not (is_modelled(setup) and stores_each_block_once(setup) and setup.eviction == "lru"):
            return
        segments = self._tier.segments
        tokens = segments * setup.alignment + 1
        # Its few decode steps flush stores that trail compute, and must not fill another block.
        if not (segments and tokens + 2 < setup.max_model_len and setup.alignment > 3):
            return
        # A pin stays. Room that an earlier request's late stores take is free on another try.
        for attempt in ("", "second ", "third "):
            name, began_at = f"{attempt}capacity probe", self._bench.trace.now
            self._probe(f"({name})", tokens, max_tokens=2)
            self._bench.trace.emit(trace.CapacityProbed(f"({name})", began_at))
            self._engine.reset(external=False, running=False)
            self._last_hit = 0
            self._probe(f"(replay of the {name})", tokens, 1, prefix=f"({name})")
            if self._last_hit == tokens - 1:
                return

    def _probe_the_disk(self) -> None:
        setup, name = self._setup, "(disk probe)"
        if not (setup.disk_tier and is_one_chain(setup) and stores_each_block_once(setup)):
            return
        host_tier = setup.model_copy(update={"disk_tier": False})
        tokens, fillers = setup.alignment + 1, setup.prompts_that_fill(self._tier.segments)
        if not (is_modelled(host_tier) and 0 < len(fillers) <= _MOST_FILLERS):
            return
        self._probe(name, tokens, max_tokens=1)
        for number, length in enumerate(fillers, 1):
            self._probe(f"(filler {number} of the host tier)", length, max_tokens=1)
        self._last_hit, replay = 0, "(replay of the disk probe)"
        self._engine.reset(external=False, running=False)
        self._probe(replay, tokens, 1, prefix=name)
        self._bench.trace.emit(trace.DiskProbed(replay, setup.alignment, self._last_hit))

    def _probe_a_reset(self) -> None:
        """A tier may refuse it while anything is pinned, which shows a pin under any layout."""
        if self._setup.disk_tier or not self._driver.allows(reset := Reset(external=True)):
            return
        # With no request since, it might meet what a reset of the case's own has left to do.
        if not (self._asked and self._engine.reset(external=False, running=False)):
            return
        self._bench.trace.emit(trace.Disturbed(reset.injected_faults))
        if was_refused := not self._engine.reset(external=True, running=False):
            self._driver.restart(Restart())  # some connectors refuse every reset
        if not was_refused or self._driver.reset(reset):
            self._bench.trace.emit(trace.ResetProbed(was_refused))
