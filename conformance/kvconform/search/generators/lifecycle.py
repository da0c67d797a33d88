"""Requests that arrive, share prefixes, are preempted and aborted, in a small and busy engine."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from kvconform.cases.actions import (
    Abort,
    Action,
    Damage,
    Evict,
    FailLoad,
    FailStore,
    Reset,
    Restart,
    Step,
    Submit,
    Wait,
)
from kvconform.cases.signature import setup_without
from kvconform.core.setups import SMALLEST_SERVING_BLOCK, EngineSetup
from kvconform.search.generators.generator import Generator
from kvconform.trace import Role

if TYPE_CHECKING:
    from kvconform.harness.drivers.engine import EngineDriver

# Single steps stop in short-lived states, such as between an allocation and its load's report.
STEP_COUNTS = (1, 1, 1, 1, 1, 2, 3, 5, 12)
STEPS_TO_STORE = 40
WAITS = (45, 3, 20)
EVERY_NTH = (1, 2, 3, 5)
_MAX_LIVE_REQUESTS = 6
_ONE_AS_SERVED_IN = 10
_OPTION_RARITY = {"disk_tier": 6, "v1_runner": 4, "full_graphs": 2}
# One name serves as both, since keys that merely join the two would confuse them.
_TENANTS = ((None, None), ("x", None), ("y", None), (None, "x"), (None, "y"), ("x", "y"))


class LifecycleGenerator(Generator["EngineDriver"]):
    driver: "EngineDriver"
    suite = "lifecycle"
    length = 40
    _has_tenants = False
    always: ClassVar[dict[str, float]] = {"submit": 3, "step": 5}
    sometimes: ClassVar[dict[str, float]] = {
        "abort": 1.5,
        "reset": 2,
        "hold": 1,
        "fail_load": 1,
        "fail_store": 0.5,
        "evict": 0.5,
        "damage": 0.5,
        "restart": 0.2,
        "wait": 1,
    }

    def groups(self) -> list[dict[str, int]]:
        capabilities = self.subject.capabilities
        full = {"block_size": self.pick((4, 4, 8, 16))}
        if "window-only" in capabilities and self.chance(12):
            return [self.window_group()]
        if "state" in capabilities and self.chance(6):
            return [full, full | {"state": True}]
        if "hybrid" not in capabilities or not self.chance(2):
            return [full]
        return [full, *(self.window_group() for _ in range(2 if self.chance(8) else 1))]

    @property
    def roles(self) -> tuple[Role, ...]:
        setup, roles = self.driver.setup, super().roles
        roles += ("rank",) if setup.ranks > 1 else ()
        return (*roles, "file") if setup.engines > 1 else roles

    @property
    def _is_a_pair(self) -> bool:
        return "prefill-decode" in self.subject.capabilities

    def window_group(self) -> dict[str, int]:
        return {"block_size": self.pick((4, 4, 4, 8)), "window": self.pick((8, 4, 5, 6, 12))}

    def options(self) -> dict[str, Any]:
        return {
            key: self.pick(values[1:])
            for key, values in self.subject.options.items()
            if values[1:] and self.chance(_OPTION_RARITY.get(key, 3))
        }

    def model(self, groups: list[dict[str, int]]) -> dict[str, Any]:
        """The features that go with these groups, each in few examples."""
        can, features = self.subject.capabilities.__contains__, dict[str, Any]()
        if can("drafts") and self.chance(5):
            features["draft_tokens"] = self.pick((1, 2, 3))
            features["multi_module_draft"] = features["draft_tokens"] > 1 and self.chance(2)
        varies_ranks = can("ranks") and "ranks" not in self.subject.space.fixed
        if varies_ranks and self.chance(3 if self._is_a_pair else 6):
            features["ranks"] = 2
        has_own_heads = self.subject.space.fixed.keys() & {"mla", "kv_heads"}
        if (
            can("mla")
            and not has_own_heads
            and len(groups) == 1
            and "window" not in groups[0]
            and self.chance(6)
        ):
            features["mla"] = True
            features["context_parallel"] = (
                can("context-parallel") and "ranks" in features and self.chance(2)
            )
        # With one head, all layouts of a page are the same.
        varies_heads = "head_major" in self.subject.options and not has_own_heads
        if varies_heads and "mla" not in features and self.chance(3):
            features["kv_heads"] = 2
        if can("match-unit") and "state" in groups[-1] and self.chance(3):
            features["match_unit"] = groups[0]["block_size"] // 2
        features["multimodal"] = can("multimodal") and self.chance(6)
        if can("engines") and not self._is_a_pair and self.chance(6):
            features["engines"] = 2
        if can("thread-switches") and self.chance(2):
            features["thread_switches"] = [self.rng.integer(1, 16) for _ in range(5)]
        return {key: value for key, value in features.items() if value}

    def setup(self) -> dict[str, Any]:
        return {
            "groups": self.groups(),
            "max_model_len": self.pick((48, 32)),
            "spare_blocks": self.pick((0, 0, 2, 6, 32)),
            "host_blocks": self.pick((512, 512, 4, 8, 16)),
            "token_budget": self.pick((32, 16, 7, 48)),
            "max_running": self.pick((4, 4, 2)),
            "async_scheduling": self.chance(2),
            "priority": self.chance(3),
            "on_load_failure": self.pick(("recompute", "recompute", "fail")),
            **self.options(),
        }

    def whole_setup(self) -> dict[str, Any]:
        space, options = self.subject.space, self.subject.options
        is_as_served = "full_graphs" in options and self.chance(_ONE_AS_SERVED_IN)
        if is_as_served and not space.block_sizes:
            space = dataclasses.replace(space, block_sizes=(SMALLEST_SERVING_BLOCK,))
        setup = space.fit(self.setup(), self.rng.integer(0, 3))
        if setup.get("mla"):
            setup["groups"] = [{"block_size": setup["groups"][0]["block_size"]}]
        setup |= self.model(setup["groups"])
        largest = max(group["block_size"] for group in setup["groups"])
        # With states, a step must be able to reach the end of a block.
        least = largest + 4 if "state" in setup["groups"][-1] else 5
        setup["token_budget"] = max(setup["token_budget"], least)
        # Prefills that go on side by side ask for more blocks than admission has checked for.
        if self.chance(2 if setup.get("spare_blocks") == 0 else 6):
            setup["chunk_limit"] = max(least, setup["token_budget"] // 4)
        if is_as_served:
            setup |= space.vllms_defaults(options)
        self._has_tenants = self.chance(4)
        given = {key: value for key, value in setup.items() if value is not None}
        return setup_without(given, space.left_out)

    def opening(self) -> Iterator[Action]:
        """Often start with prefixes that only the external cache has, so loads come at once."""
        if prompts := self.pick((1, 0, 2, 0, 1)):
            for _ in range(prompts):
                yield self.submit()
            yield Step(times=STEPS_TO_STORE)
            yield Reset()

    def offers(self, name: str) -> bool:
        stores = self.driver.bench.stores
        if name in self.subject.space.left_out:
            return False
        match name:
            case "fail_load":
                return self.driver.can_fail_loads
            case "fail_store":
                return any(store.fail_next_put is not None for store in stores)
            case "evict" | "damage":
                return bool(stores)
            case "wait":
                return self._is_a_pair
            case "restart":
                return bool(self.subject.keeps_state or stores)
        return True

    def possible(self, name: str) -> bool:
        driver = self.driver
        if not super().possible(name):
            return False
        match name:
            case "submit":
                return len(driver.live) < _MAX_LIVE_REQUESTS
            case "abort":
                return bool(driver.live)
            case "reset":
                return bool(driver.requests)
            case "fail_load":
                return not driver.load_will_fail
            case "fail_store":
                return any(store.fail_next_put is False for store in driver.bench.stores)
            case "evict" | "damage":
                return bool(driver.stats["stores"])
            case "wait":
                return driver.can_wait and bool(driver.live)
            case "restart":
                return bool(driver.requests and not driver.live)
        return True

    def _length(self, setup: EngineSetup, longest: int) -> int:
        """Any length, but often one at or next to a block's edge."""
        tokens = self.rng.integer(1, longest)
        if self.chance(3):
            block = setup.largest_block
            if self.subject.space.span and self.chance(2):
                block = self.subject.space.span
            tokens = -(-tokens // block) * block + self.pick((0, 1, -1))
        return max(1, min(tokens, longest))

    def prompt_length(self, setup: EngineSetup) -> int:
        # Admission leaves room for a whole prompt, so preemption needs short ones that grow.
        return self._length(setup, (setup.max_model_len - 1) // self.pick((1, 1, 1, 3)))

    def output_length(self) -> int:
        return self.rng.integer(1, self.pick((1, 4, 12, 24)))

    def tenant(self) -> dict[str, Any]:
        salt, adapter = self.pick(_TENANTS) if self._has_tenants else (None, None)
        return {"salt": salt, "adapter": adapter}

    def request_options(self, setup: EngineSetup) -> dict[str, Any]:
        return {
            "priority": self.rng.integer(0, 2) if setup.priority else 0,
            "skips_cache": self._has_tenants and not self._is_a_pair and self.chance(4),
            "stops": self.chance(4),
            "image": self.pick((None, "x", "y")) if setup.multimodal else None,
            "engine": self.rng.integer(0, 1) if setup.engines > 1 else 0,
        }

    def submit(self) -> Submit:
        setup, earlier = self.driver.setup, list(self.driver.requests.values())
        longest = setup.max_model_len - 1
        tokens, prefix, shared = self.prompt_length(setup), None, None
        kinds = ("fresh", "repeat", "fork", "follow-up", "overlap")
        kind, differs_for = self.pick(kinds) if earlier else "fresh", None
        if kind != "fresh":
            other = self.pick(earlier)
            prefix, known = other.submitted.request, other.submitted.tokens
            if kind == "repeat":
                tokens = known
            elif kind == "follow-up":
                tokens = min(known + len(other.output) + self.rng.integer(1, 9), longest)
            elif kind == "fork":
                shared, differs_for = self._length(setup, known) - 1, 1 if self.chance(4) else None
        return Submit(
            request=self.new_name(),
            tokens=tokens,
            prefix=prefix,
            shared=shared,
            differs_for=differs_for,
            **self.tenant(),
            max_tokens=self.output_length(),
            **self.request_options(setup),
        )

    def step(self) -> Step:
        return Step(times=self.pick(STEP_COUNTS))

    def urgency(self, name: str) -> float:
        return 4 if name in ("abort", "reset", "evict") and self.driver.loading else 1

    def abort(self) -> Abort:
        live = self.driver.live
        loading = [request for request in self.driver.loading if request in live]
        request = self.pick(loading if loading and not self.chance(3) else live)
        return Abort(
            request=request, mid_step=self.chance(3), error=self.chance(2 if self._is_a_pair else 5)
        )

    def reset(self) -> Reset:
        # While requests hold blocks, a plain reset is refused and does nothing.
        rarity = 2 if self.driver.live else 4
        has_one = "external-reset" in self.subject.capabilities and self.driver.setup.engines == 1
        external = has_one and self.chance(rarity)
        return Reset(external=external, running=self.chance(3))

    def fail_load(self) -> FailLoad:
        return FailLoad()

    def wait(self) -> Wait:
        return Wait(seconds=self.pick(WAITS))

    def damage(self) -> Damage:
        return Damage(every=self.pick(EVERY_NTH))

    def restart(self) -> Restart:
        return Restart()

    def fail_store(self) -> FailStore:
        return FailStore()

    def evict(self) -> Evict:
        return Evict(every=self.pick(EVERY_NTH))
