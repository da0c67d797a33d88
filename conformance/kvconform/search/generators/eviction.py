"""Workloads under which a small LRU tier shows what it gives up."""

from collections.abc import Iterator

from kvconform.cases.actions import Action, Hold, Reset, Step, Submit
from kvconform.search.generators.engine_actions import STEPS_TO_STORE, EngineActionGenerator


class EvictionWorkload:
    def __init__(self, generator: EngineActionGenerator) -> None:
        self._draw, self._setup = generator, generator.driver.setup

    def __iter__(self) -> Iterator[Action]:
        draw, setup = self._draw, self._setup
        yield from self._too_long()
        # A step in flight would keep the request's blocks on the device through the reset.
        if not setup.async_scheduling and draw.chance(2):
            yield from self._preempted_once_evicted()
        yield from self._partly_evicted()
        yield from (self._one_at_a_time if draw.chance(4) else self._pushed_to_the_edge)()

    def _length_that_stores(self, segments: int) -> int:
        """With the token that a hit leaves to compute, as far as the model's length allows."""
        return min(segments * self._setup.alignment + 1, self._setup.max_model_len - 1)

    def _too_long(self) -> Iterator[Action]:
        """A prompt that the tier has no room for, though it may have its start already."""
        draw, setup = self._draw, self._setup
        tokens = self._length_that_stores(setup.host_segments + 1)
        whole = Submit(request=draw.new_name(), tokens=tokens)
        if draw.chance(2):
            start = whole.model_copy(update={"tokens": self._length_that_stores(1)})
            yield from (start, Step(times=STEPS_TO_STORE))
            whole = draw.again(whole)
        yield from (whole, Step(times=STEPS_TO_STORE))

    def _partly_evicted(self) -> Iterator[Action]:
        """Room is left for only the first segment of a prompt that was just computed."""
        draw, setup = self._draw, self._setup
        tokens = self._length_that_stores(draw.pick((2, 3)))
        prompt = Submit(request=draw.new_name(), tokens=tokens, max_tokens=draw.pick((1, 2, 4)))
        yield from (prompt, Step(times=STEPS_TO_STORE))
        yield from self._filling(setup.host_segments - 1)
        yield from (Reset(), draw.again(prompt, max_tokens=1), Step(times=STEPS_TO_STORE))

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
        """A prompt is used in every way, and each time others then leave it just room."""
        draw, setup = self._draw, self._setup
        segments = min(draw.pick((2, 1, 2, 3)), max(1, setup.host_segments // 2))
        used = Submit(request=draw.new_name(), tokens=self._length_that_stores(segments))
        yield from self._used_before_others(used, segments)
        uses = self._used_beside_others, self._used_before_others
        for first, second in (uses, uses[::-1]) if draw.chance(2) else (uses[::-1], uses):
            # The device serves the first. Only the second's load shows what the tier made of that.
            yield from first(used := draw.again(used), segments)
            yield Reset()
            yield from second(used := draw.again(used), segments)
        yield Reset()
        if draw.chance(3):  # all else is stored while it loads
            yield from (Hold(role="load"), draw.again(used), Step(times=2))
            yield from self._filling(setup.host_segments)
        else:
            yield from (draw.again(used), Step(times=STEPS_TO_STORE))

    def _used_before_others(self, used: Submit, segments: int) -> Iterator[Action]:
        yield used.model_copy(update={"max_tokens": self._draw.pick((2, 1, 4, 2, 6))})
        yield Step(times=STEPS_TO_STORE)
        pushed_out = self._draw.pick((0, segments - 1))
        yield from self._filling(self._setup.host_segments - segments + pushed_out)

    def _used_beside_others(self, used: Submit, segments: int) -> Iterator[Action]:
        """It is the oldest in the tier, and the others come while it runs."""
        setup, output = self._setup, self._draw.pick((6, 9, 13))
        for_output = (output + 1) // setup.alignment * setup.offload_decode
        yield from (used.model_copy(update={"max_tokens": output}), Step(times=3))
        yield from self._filling(setup.host_segments - segments - for_output, steps=3)
        yield Step(times=STEPS_TO_STORE)
