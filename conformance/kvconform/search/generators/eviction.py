"""Workloads under which a small LRU tier shows what it gives up."""

from collections.abc import Iterator

from kvconform.cases.actions import Action, Hold, Reset, Step, Submit
from kvconform.search.generators.engine_actions import STEPS_TO_STORE, EngineActionGenerator

_USES = 3


class EvictionWorkload:
    def __init__(self, generator: EngineActionGenerator) -> None:
        self._draw, self._setup = generator, generator.driver.setup

    def __iter__(self) -> Iterator[Action]:
        draw, setup = self._draw, self._setup
        too_long = min((setup.host_segments + 1) * setup.alignment + 1, setup.max_model_len - 1)
        yield from (Submit(request=draw.new_name(), tokens=too_long), Step(times=STEPS_TO_STORE))
        # A step in flight would keep the request's blocks on the device through the reset.
        if not setup.async_scheduling and draw.chance(2):
            yield from self._preempted_once_evicted()
        yield from (self._one_at_a_time if draw.chance(4) else self._pushed_to_the_edge)()

    def _one_at_a_time(self) -> Iterator[Action]:
        """Prompts of which a few fill the host tier."""
        draw, setup = self._draw, self._setup
        longest = min(setup.max_model_len - 2, setup.host_segments * setup.alignment)
        for _ in range(draw.rng.integer(4, 8)):
            earlier = [r.submitted for r in draw.driver.requests.values()][-3:]
            again = draw.pick(earlier) if earlier and draw.chance(2) else None
            tokens = max(setup.alignment, draw.rng.integer(1, longest // draw.pick((1, 2)))) + 1
            tokens = min(tokens, setup.max_model_len - 1)
            if again and draw.chance(2):
                tokens = again.tokens
            name, prefix = draw.new_name(), again.request if again else None
            yield Submit(request=name, tokens=tokens, prefix=prefix, max_tokens=draw.pick((1, 3)))
            yield Step(times=STEPS_TO_STORE)
            yield Reset(external=draw.driver.can_reset_both_tiers and draw.chance(12))

    def _filling(self, segments: int, steps: int = STEPS_TO_STORE) -> Iterator[Action]:
        """New prompts, one at a time, that take so much of the host tier."""
        for tokens in self._setup.prompts_that_fill(segments):
            yield Submit(request=self._draw.new_name(), tokens=tokens)
            yield Step(times=steps)

    def _preempted_once_evicted(self) -> Iterator[Action]:
        """Both tiers lose the prompt of a request that still runs, and has to compute it again."""
        setup = self._setup
        tokens = min(setup.alignment + 1, setup.max_model_len // 2)
        output = min(setup.max_model_len - 1 - tokens, STEPS_TO_STORE)
        yield Submit(request=self._draw.new_name(), tokens=tokens, max_tokens=output)
        yield Step(times=3)
        yield from self._filling(setup.host_segments, steps=output // 3 + 1)
        yield from (Reset(running=True), Step(times=STEPS_TO_STORE))

    def _pushed_to_the_edge(self) -> Iterator[Action]:
        """A prompt is used time and again, and each time others then leave it just room."""
        draw, setup = self._draw, self._setup
        segments = draw.rng.integer(1, max(1, min(3, setup.host_segments // 2)))
        tokens = min(segments * setup.alignment + 1, setup.max_model_len - 1)
        used, rest = Submit(request=draw.new_name(), tokens=tokens), setup.host_segments - segments
        for use in range(_USES):
            if use % 2:  # it is the oldest in the tier, and the others come while it runs
                output = draw.pick((6, 9, 13))
                for_output = (output + 1) // setup.alignment * setup.offload_decode
                yield from (used.model_copy(update={"max_tokens": output}), Step(times=3))
                yield from self._filling(rest - for_output, steps=3)
                yield Step(times=STEPS_TO_STORE)
            else:
                yield used.model_copy(update={"max_tokens": draw.pick((2, 1, 4, 2, 6))})
                yield Step(times=STEPS_TO_STORE)
                yield from self._filling(rest + draw.pick((0, 0, segments - 1)))
            if draw.chance(2):  # or else the device serves it
                yield Reset()
            used = draw.again(used)
        if draw.chance(3):  # all else is stored while it loads
            yield from (Reset(), Hold(role="load"), used, Step(times=2))
            yield from self._filling(setup.host_segments)
        else:
            yield from (Reset(), used, Step(times=STEPS_TO_STORE))
