"""Examples for an engine: prompts in known states, a burst of requests, and faults at events.

An example has a few rounds. Each brings prompts into a state (cold, on the GPU, on the CPU only,
split between them, or evicted), sends a burst of related requests, and steps the engine. At some
events it applies whichever action has met that event least often in this search.
"""

from __future__ import annotations

import dataclasses
import mmap
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from kvconform.cases.actions import (
    MAX_TIMES,
    Action,
    Append,
    Hold,
    Release,
    ReleaseOne,
    Reset,
    Resume,
    Step,
    Submit,
)
from kvconform.core.features import CONDITIONS, Keys, setup_without
from kvconform.core.setups import SMALLEST_SERVING_BLOCK, EngineSetup
from kvconform.core.space import LONGEST_SEARCHED
from kvconform.search.generators.generator import Generator
from kvconform.search.generators.requests import Requests
from kvconform.search.generators.setups import FeatureDraw
from kvconform.trace import Role

if TYPE_CHECKING:
    from kvconform.harness.drivers.engine import EngineDriver
    from kvconform.harness.example import Example

UNTIL_IDLE = Step(times=40)
WAITS = (45, 3, 20, 70)
_ONE_AS_SERVED_IN = 10
_MOST_ROUNDS, _MOST_STEPS_IN_A_ROUND = 3, 40
_MOST_LIVE_REQUESTS = 6
_MOST_FILLERS = 3
_MOST_BLOCKS_FOR_A_CROWD = 100


class LifecycleGenerator(Generator["EngineDriver"]):
    """A small and busy engine, with every action."""

    driver: EngineDriver
    suite = "lifecycle"
    stops_per_event: ClassVar[Sequence[float]] = (0, 0.15, 0.3, 0.3, 0.6)
    """One is drawn for each example: how often in it each kind of event gets an action."""
    feature_counts: ClassVar[Sequence[int]] = (0, 0, 1, 2, 3, 4, 6)
    """Few leave the rules on a host tier something to judge, and many cover more pairs."""
    favoured_features: ClassVar[Sequence[str]] = ()
    one_cold_in: ClassVar[int] = 5
    _constant: int | None = None

    def sizes(self) -> Keys:
        size = self.pick((4, 4, 4, 8, 16))
        blocks = max(3, self.pick((48, 32)) // size)
        return {
            "groups": [{"block_size": size}],
            "max_model_len": blocks * size,
            "spare_blocks": self.pick((0, 0, 2, 6, 32)),
            "host_blocks": self.pick((512, 512, max(2, blocks // 2), blocks - 1, 2 * blocks)),
            "token_budget": self.pick((32, 48, 16, 48, 7)),
            "max_running": self.pick((4, 4, 4, 2)),
        }

    def _with_room_for_a_constant(self, sizes: Keys) -> Keys:
        size = sizes["groups"][0]["block_size"]
        self._constant = constant = self.constants.draw(self.rng.integer)
        length = min(((constant or 0) + 3) * size, LONGEST_SEARCHED)
        if not constant or length <= sizes["max_model_len"]:
            return sizes
        room = {"max_model_len": length, "token_budget": length // self.pick((1, 1, 2))}
        return sizes | room | {"host_blocks": max(512, 8 * length // size)}

    def setup(self, like: Keys | None = None) -> Keys:
        """With `like`, it has the sizes of that set-up and other features."""
        space, options = self.subject.space, self.subject.options
        is_as_served = not like and self.subject.vllm_version and self.chance(_ONE_AS_SERVED_IN)
        if is_as_served and not space.block_sizes:
            space = dataclasses.replace(space, block_sizes=(SMALLEST_SERVING_BLOCK,))
        if like:
            sizes = setup_without(like, CONDITIONS)
            sizes["groups"] = like["groups"] if space.model else sizes["groups"][:1]
        else:
            sizes = self._with_room_for_a_constant(space.fit(self.sizes(), self.rng.integer(0, 3)))
        if self.chance(12):  # host tiers are allocated in pages of memory
            sizes["head_size"] = max(2, mmap.PAGESIZE // 8 // sizes["groups"][0]["block_size"] * 2)
        sizes = space.with_what_is_always_on(sizes | dict(space.fixed), self.pick)
        fixed = {"groups": sizes["groups"]} if space.model else {}
        draw = FeatureDraw(self, sizes, fixed | dict(space.fixed) | space.pinned_in(EngineSetup))
        draw.add_features(self.favoured_features, self.pick(self.feature_counts))
        chunk = draw.setup.get("blocks_per_chunk", options.get("blocks_per_chunk", [1])[0])
        room = 3 * sizes["groups"][0]["block_size"] * chunk
        draw.adopt(draw.setup | {"max_model_len": max(room, sizes["max_model_len"])}, set())
        if is_as_served:
            draw.adopt(draw.setup | space.vllms_defaults(options), set())
        return super().setup({key: value for key, value in draw.setup.items() if value is not None})

    def audit_limit(self) -> int | None:
        """A tier's stores are checked as they run, so reading them back adds less."""
        return self.pick(
            (1, 2, 2, 6) if "host-tier" in self.subject.capabilities else (2, 4, 6, None)
        )

    def attach(self, example: Example) -> None:
        super().attach(example)
        self._events, self._prompts = example.events, list[Submit]()
        self._applied: set[str] = set()
        self._has_a_predictable_tier = example.ledger.tier.has_exact_room
        self._requests = Requests(self, self.driver.setup, self._constant)
        self._lengths = self._requests.lengths

    @property
    def roles(self) -> tuple[Role, ...]:
        setup, roles = self.driver.setup, super().roles
        roles += ("rank",) if setup.workers > 1 else ()
        has_files = "kill" in self.subject.capabilities and self.driver.may_write_files
        return (*roles, "file") if setup.engines > 1 or has_files else roles

    def values_of(self, action: type[Action], key: str) -> Sequence[Any]:
        match key:
            case "request":
                return [*self.driver.live, *self.driver.waiting_sessions]
            case "tokens":
                return 1, self._lengths.up_to(3 * self.driver.setup.largest_block)
            case "seconds" if self._constant and self.chance(2):
                return [min(self._constant + self.pick((1, -1)), MAX_TIMES)]
            case "seconds":
                return [self.pick(WAITS)]
        return super().values_of(action, key)

    def candidates(self, name: str) -> list[Action]:
        if name != Submit.name:
            return super().candidates(name)
        if len(self.driver.live) >= _MOST_LIVE_REQUESTS:
            return []
        earlier = [request.submitted for request in self.driver.requests.values()]
        like = self.pick(self._prompts + earlier[-3:])
        return [self._requests.related_to(like), self._requests.taking_the_whole_pool()]

    def _one_at_a_time(self, lengths: Sequence[int]) -> Iterator[Action]:
        for tokens in lengths if len(lengths) <= _MOST_FILLERS else ():
            yield from (Submit(request=self.new_name(), tokens=tokens), UNTIL_IDLE)

    def _evict_from_the_gpu(self) -> Iterator[Action]:
        """By a reset, or by other prompts, which is all that makes a lazy tier store."""
        setup = self.driver.setup
        fillers = setup.prompts_that_fill(self._lengths.device_tokens // setup.alignment)
        has_copied = self.driver.stats["stores"] or self.driver.stats["loads"]
        if (self.chance(8) or not has_copied) and 0 < len(fillers) <= _MOST_FILLERS:
            yield from self._one_at_a_time(fillers)
        else:  # where a disk tier is behind the host tier, often only the disk keeps the prompts
            both = Reset(external=True)
            yield (
                both if setup.disk_tier and self.chance(2) and self.driver.allows(both) else Reset()
            )

    def _prepare(self, count: int) -> Iterator[Action]:
        """Brings the prompts into a state for the next burst."""
        if not self._prompts or self.chance(4):
            self._prompts = [self._requests.make(self._lengths.prompt(count)) for _ in range(count)]
            # In a prefill/decode pair even a cold prompt is loaded.
            if self.chance(self.one_cold_in) != ("prefill-decode" in self.subject.capabilities):
                return
            for prompt in self._prompts:
                yield prompt.model_copy(update={"streams": False})
                yield from [UNTIL_IDLE] if self.chance(2) else ()
        yield from [Release(role=role) for role in self.driver.held]
        yield UNTIL_IDLE
        if "host-tier" in self.subject.capabilities and not self.chance(3):
            kept = self._prompts[-1].tokens
            yield from self._one_at_a_time(self._lengths.filling_the_host_tier(kept))
        if self.chance(6):
            return
        yield from self._evict_from_the_gpu()
        prompt, size = self._prompts[-1], self.driver.setup.alignment
        if (segments := (prompt.tokens - 1) // size) > 1 and self.chance(2):  # split between tiers
            shared = size * self.rng.integer(1, segments - 1)
            yield from (
                self._requests.make(shared + 1, prompt, shared=shared, max_tokens=1),
                UNTIL_IDLE,
            )

    @cached_property
    def _enabled(self) -> list[str]:
        """Leaving some actions out of each example keeps a shallow bug from masking the others."""
        one_in = self.pick((1, 2, 2, 4))
        names = [name for name in self.offered if name != Step.name]
        return [name for name in names if name == Submit.name or self.chance(one_in)]

    def _variant(self, action: Action) -> str:
        """What is counted for each event: an action with the flags that are set."""
        if isinstance(action, Submit):
            return action.name + " whole pool" * (action.tokens == self._lengths.longest)
        return " ".join([action.name, *(key for key, value in action if value is True)])

    def _act_at(self, event: str, request: str | None = None) -> Iterator[Action]:
        variants: dict[str, list[Action]] = {}
        for action in (each for name in self._enabled for each in self.candidates(name)):
            variants.setdefault(self._variant(action), []).append(action)
        if variants:
            counts = self.explored.actions_at_events
            keys = {
                name: (event if action.depends_on_timing(self.driver) else "any event", name)
                for name, (action, *_) in variants.items()
            }
            rank = {name: (name in self._applied, counts[keys[name]]) for name in variants}
            variant = self.pick([name for name in rank if rank[name] == min(rank.values())])
            self._applied.add(variant)
            counts[keys[variant]] += 1
            own = [a for a in variants[variant] if getattr(a, "request", None) == request]
            yield self.pick(own if own and not self.chance(4) else variants[variant])

    def _stops_at(self, event: str) -> bool:
        """Always at a rare event, and so seldom at a common one that all get as many actions."""
        self.explored.events[event] += 1
        due = self._stops_per_event * (1 + self.explored.examples) / self.explored.events[event]
        return self.rng.integer(1, 1000) <= 1000 * due

    def _ways_on(self) -> list[Action]:
        """For an engine that is paused, waits for input, or is stuck behind a hold."""
        names = (
            [ReleaseOne.name] * 3 + [Release.name]
            if self.driver.has_work()
            else [Resume.name, Append.name]
        )
        return [each for name in names if name in self.offered for each in self.candidates(name)]

    def _run_with_faults(self) -> Iterator[Action]:
        is_stuck = False
        for _ in range(_MOST_STEPS_IN_A_ROUND):
            events: dict[Any, Any] = self._events.take() or ({"stuck": None} if is_stuck else {})
            for event, request in events.items():
                yield from self._act_at(event, request) if self._stops_at(event) else ()
            if "stuck" in events and self.chance(4):
                return  # the next burst meets the holds
            if "stuck" in events or not self.driver.has_work():
                if ways_on := self._ways_on():
                    yield self.pick(ways_on)
                elif not self.driver.has_work():
                    return
            yield Step()
            is_stuck = bool(self.driver.held)

    def repeated(self, actions: Sequence[Action]) -> Iterator[Action]:
        for action in super().repeated(actions):
            self._events.take()  # only those of the last action are still to be acted on
            yield action

    @property
    def _is_long(self) -> bool:
        """Each request then costs as much as another example."""
        return self.driver.setup.blocks_for(self._lengths.longest) > _MOST_BLOCKS_FOR_A_CROWD

    def _round(self) -> Iterator[Action]:
        count = 1 if self._is_long else self.pick((1, 2, 2, 3))
        if not (self._prompts and self.driver.held) or self.chance(2):
            yield from self._prepare(count)
        self._events.take()
        self._loads_before = self.driver.stats["loads"]
        if self._stops_per_event and self.chance(2):
            yield from self._act_at("idle")
        if self.chance(2) and (holds := self.candidates(Hold.name)):
            yield self.pick(holds)
        for number in range(count + self.chance(3)):
            yield self._requests.related_to(self._prompts[~number % len(self._prompts)], count)
            yield from [Step()] if self.chance(4) else ()
        yield from self._run_with_faults()

    def actions(self) -> Iterator[Action]:
        self._stops_per_event, self._loads_before = self.pick(self.stops_per_event), 0
        if self._has_a_predictable_tier and self.chance(3):  # a fault excuses any eviction
            self._stops_per_event = 0
        # It may go on from an earlier example.
        self._prompts = [request.submitted for request in self.driver.requests.values()][-3:]
        yield from self._run_with_faults() if self._prompts else self._round()
        for _ in range(0 if self._is_long else _MOST_ROUNDS - 1):
            # A burst that loaded nothing has at least stored prompts for another.
            if not self.chance(4 if self.driver.stats["loads"] > self._loads_before else 2):
                return
            yield from self._round()


class StoresGenerator(LifecycleGenerator):
    """Long prompts in chunked prefill, with room for everything, to see which pages get stored."""

    suite = "stores"
    stops_per_event, one_cold_in = (0, 0.3, 0.6), 2
    feature_counts, favoured_features = (0, 0, 1, 1, 2, 3), ("window",)

    def sizes(self) -> Keys:
        size = self.pick((16, 8, 4, 16, 32))
        return {
            "groups": [{"block_size": size}],
            "max_model_len": self.pick((64, 96)),
            "host_blocks": 1024,
            "token_budget": self.rng.integer(10, 48),
        }

    def candidates(self, name: str) -> list[Action]:
        """Without the faults that would give the tier a reason to drop what it has stored."""
        harmless = {"abort", "forced reset", "streams"}
        return [each for each in super().candidates(name) if each.injected_faults <= harmless]
