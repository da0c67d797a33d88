"""Strategies for what depends on the subject. They draw through the fuzzer's generators, so that
what is known of useful set-ups and lengths is written once."""

from collections.abc import Callable
from typing import Any, TypeVar

from hypothesis import strategies as st

from kvconform.core.setups import EngineSetup
from kvconform.search.generators.requests import Requests
from kvconform.trace import Role

Value = TypeVar("Value")


class _Draws:
    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw

    def integer(self, low: int, high: int) -> int:
        return self._draw(st.integers(low, high))


def _machine(draw: st.DrawFn) -> Any:
    machine = draw(st.runner())
    machine.generator.rng = _Draws(draw)
    return machine


@st.composite
def _from_machine(draw: st.DrawFn, generate: Callable[[Any], Value]) -> Value:
    return generate(_machine(draw))


def _requests(machine: Any) -> Requests:
    return Requests(machine.generator, machine.setup)


def _request_options(machine: Any) -> dict[str, Any]:
    options = _requests(machine).options()
    options["streams"] &= "append" in machine.view.actions
    return {key: value for key, value in options.items() if value}


setups: st.SearchStrategy[dict[str, Any]] = st.shared(
    _from_machine(lambda machine: machine.generator.setup())
)
"""The example's model, engine config and connector options, from those that the subject takes."""
schedules: st.SearchStrategy[tuple[int, ...]] = _from_machine(lambda m: m.generator.schedule())
"""Which stream or thread goes next, wherever the simulator has a choice."""
roles: st.SearchStrategy[Role] = _from_machine(lambda m: m.generator.pick(m.view.roles))
held_roles: st.SearchStrategy[Role] = _from_machine(lambda m: m.generator.pick(m.view.held))
prompt_lengths: st.SearchStrategy[int] = _from_machine(lambda m: _requests(m).lengths.prompt())
"""Any that fits `max_model_len`, and often one at or next to a boundary."""
output_lengths: st.SearchStrategy[int] = _from_machine(lambda m: _requests(m).lengths.output())
request_options: st.SearchStrategy[dict[str, Any]] = _from_machine(_request_options)
"""A priority, cache salt, LoRA adapter, cache opt-out or stop token; mostly none."""


@st.composite
def first_prompt_lengths(draw: st.DrawFn) -> tuple[int, ...]:
    setup, count = EngineSetup(**draw(setups)), draw(st.integers(1, 2))
    lengths = Requests(_machine(draw).generator, setup).lengths
    return tuple(lengths.prompt(count) for _ in range(count))
