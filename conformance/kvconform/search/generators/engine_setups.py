"""Draws an engine's set-up: its cache layout, its parallelism and the connector's options."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import ValidationError

from kvconform.cases.signature import setup_without
from kvconform.core.setups import MAX_TOKENS, SMALLEST_SERVING_BLOCK, EngineSetup
from kvconform.search.generators.generator import Generator

if TYPE_CHECKING:
    from kvconform.harness.drivers.engine import EngineDriver

_ONE_AS_SERVED_IN = 10
# Most bugs that a layout has show in its first few examples, so each gets a small share.
_LAYOUT_RARITY = 24
_TIER_THAT_FILLS = 4
Keys = dict[str, Any]


class EngineSetupGenerator(Generator["EngineDriver"]):
    driver: "EngineDriver"
    rarity: ClassVar[dict[str, int]] = {
        "disk_tier": 6,
        "store_trigger": 10,
        "v1_runner": 4,
        "full_graphs": 2,
        "single_decoder": 2,  # it does nothing without ranks
        "drafts": 5,
        "drafts with match_unit": 2,
        "drafts with a window": 5,
    }
    """One set-up in so many has it. For other options that is three."""
    is_plain = False
    """Whether `setup` has drawn one that another layout or feature would spoil."""

    def can(self, capability: str) -> bool:
        return capability in self.subject.capabilities

    def groups(self) -> list[Keys]:
        if self.can("window-only") and self.chance(12):
            return [self.window_group()]
        if self.can("state") and self.chance(6):
            return self.state_groups()
        full = self.full_group()
        if not self.can("hybrid") or not self.chance(2):
            return [full]
        return [full, *(self.window_group() for _ in range(2 if self.chance(8) else 1))]

    def full_group(self) -> Keys:
        return {"block_size": self.pick((4, 4, 8, 16))}

    def state_groups(self) -> list[Keys]:
        full = self.full_group()
        return [full, full | {"state": True}]

    def window_group(self) -> Keys:
        return {"block_size": self.pick((4, 4, 4, 8)), "window": self.pick((8, 4, 5, 6, 12))}

    def options(self) -> Keys:
        return {
            key: self.pick(values[1:])
            for key, values in self.subject.options.items()
            if values[1:] and self.chance(self.rarity.get(key, 3))
        }

    def _layouts(self, groups: list[Keys]) -> dict[str, Keys]:
        size = groups[0]["block_size"]
        full = {"block_size": size}
        chunked = full | {"attention_chunk": size * self.pick((2, 1, 3))}
        beside_it = [] if self.can("window-only") and self.chance(3) else [full]
        stages = self.pick((3, 2))  # vLLM gives the odd layer to the last stage but one
        # Tiers round a block up to a page of memory, which would hide that the stages differ.
        wide_head = self.pick((None, max(2, 1024 // size // 2 * 2)))
        return {
            "chunked-local": {"groups": [*beside_it, chunked]},
            "circular": {"groups": [*groups, full | {"circular": True}]},
            "indexer": {"groups": [full], "mla": True, "indexer_bytes": 24},
            "hybrid-mla": {"mla": True},
            "quantised": {"quantised": True},
            "kernel-blocks": {"kernel_block_size": min(g["block_size"] for g in groups) // 2},
            "stages": {"stages": stages, "layers": stages + 1, "head_size": wide_head},
        }

    def _features(self, groups: list[Keys]) -> list[Keys]:
        """Each in few examples, and tried in this order."""
        has_states, features = any("state" in group for group in groups), list[Keys]()
        # Hits that end within a state's block, and drafts, each complicate what the other does.
        if self.can("match-unit") and has_states and self.chance(2):
            features.append({"match_unit": groups[0]["block_size"] // 2})
        has_a_window = any("window" in group for group in groups)
        beside = " with match_unit" if features else " with a window" if has_a_window else ""
        if self.can("drafts") and self.chance(self.rarity["drafts" + beside]):
            drafts = self.pick((1, 2, 3, 3))
            features.append(
                {"draft_tokens": drafts, "multi_module_draft": drafts > 1 and self.chance(2)}
            )
        if self.can("ranks") and self.chance(2 if self.can("prefill-decode") else 6):
            features.append({"ranks": 2})
        if self.can("mla") and len(groups) == 1 and "window" not in groups[0] and self.chance(6):
            features.append({"mla": True})
        if self.can("context-parallel") and self.chance(2):
            features.append({"context_parallel": True})
        # With one head, all layouts of a page are the same.
        if "head_major" in self.subject.options and self.chance(3):
            features.append({"kv_heads": 2})
        if self.can("multimodal") and self.chance(6):
            features.append({"multimodal": True})
        if self.can("engines") and self.chance(6):
            features.append({"engines": 2})
        if self.can("thread-switches") and self.chance(2):
            features.append({"thread_switches": [self.rng.integer(1, 16) for _ in range(5)]})
        return features

    def _with(self, setup: Keys, more: Keys) -> Keys:
        """Unless the settings, the subject or the rest of the set-up rule it out."""
        space = self.subject.space
        more = {key: value for key, value in more.items() if value}
        if more.keys() & space.fixed.keys() - {"layers"} or (space.model and "groups" in more):
            return setup
        changed = setup | more | dict(space.fixed)
        try:
            needs = EngineSetup.model_validate(changed | {"token_budget": MAX_TOKENS}).needs
        except ValidationError:
            return setup
        return changed if needs <= set(self.subject.capabilities) else setup

    def _varied(self, setup: Keys) -> Keys:
        for capability, layout in self._layouts(setup["groups"]).items():
            if self.can(capability) and self.chance(_LAYOUT_RARITY):
                setup = self._with(setup, layout)
        for feature in self._features(setup["groups"]):
            setup = self._with(setup, feature)
        # Each stage sizes its own tier, and they disagree only about its last blocks.
        if setup.get("stages", 1) > 1 and self.can("host-tier") and self.chance(2):
            setup = self._with(setup, {"host_blocks": _TIER_THAT_FILLS})
        return setup

    def whole_setup(self) -> Keys:
        space, options = self.subject.space, self.subject.options
        is_as_served = "full_graphs" in options and self.chance(_ONE_AS_SERVED_IN)
        if is_as_served and not space.block_sizes:
            space = dataclasses.replace(space, block_sizes=(SMALLEST_SERVING_BLOCK,))
        setup = space.fit(self.setup(), self.rng.integer(0, 3))
        is_single = "indexer_bytes" in setup or (setup.get("mla") and not self.can("hybrid-mla"))
        if is_single and not space.model:
            setup["groups"] = [{"block_size": setup["groups"][0]["block_size"]}]
        has_states = any("state" in group for group in setup["groups"])
        if not self.is_plain:
            setup = self._varied(setup)
        # vLLM refuses the first two, and without a preemption nothing would be stored.
        if has_states or setup.get("disk_tier") or "spare_blocks" not in setup:
            setup.pop("store_trigger", None)
        is_circular = any("circular" in group for group in setup["groups"])
        if has_states or is_circular or "kernel_block_size" in setup:
            setup.pop("single_decoder", None)  # which a pair would refuse
        largest = max(group["block_size"] for group in setup["groups"])
        # With states, a step must be able to reach the end of a block.
        least = largest + 4 if has_states else 5
        setup["token_budget"] = max(setup["token_budget"], least)
        # Prefills that go on side by side ask for more blocks than admission has checked for.
        if self.chance(2 if setup.get("spare_blocks") == 0 else 6):
            setup["chunk_limit"] = max(least, setup["token_budget"] // 4)
        if is_as_served:
            setup |= space.vllms_defaults(options)
        given = {key: value for key, value in setup.items() if value is not None}
        return setup_without(given, space.left_out)
