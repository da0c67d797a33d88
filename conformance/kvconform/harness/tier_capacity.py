"""Measures how much a host tier holds, before a rule blames it for holding too little.

A tier may round its size down or keep a part for itself, in ways that differ between releases.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from kvconform.cases.actions import Reset, Step, Submit
from kvconform.cases.format import Case
from kvconform.core.setups import MAX_TOKENS, EngineSetup

if TYPE_CHECKING:
    from kvconform.harness.interpreter import Interpreter

_MOST_TRIES = 8


def _is_hit_whole(interpreter: Interpreter, setup: EngineSetup, segments: int) -> bool:
    tokens = segments * setup.alignment + 1
    room = {"max_model_len": tokens + 7, "token_budget": tokens + 7, "chunk_limit": None}
    # The decode step lets a tier store what it only plans after a prefill.
    first = Submit(request="A", tokens=tokens, max_tokens=2)
    actions = first, Step(times=40), Reset(), Submit(request="B", tokens=tokens, prefix="A")
    keys = setup.model_dump(mode="json") | room
    case = Case.model_construct(format=1, suite="stores", setup=keys, actions=actions)
    measures = interpreter.run_once(case, audit=False).measures
    return bool(measures and measures.hit_tokens.get("B") == tokens - 1)


def measured_blocks(interpreter: Interpreter, setup: EngineSetup) -> int:
    """The blocks of the longest prompt that a new engine stores and hits whole. A tier that holds
    less than half of its size is at fault, and is judged by its size."""
    per_segment = setup.blocks_for(setup.alignment)
    given = setup.host_blocks // per_segment
    plain = dataclasses.replace(interpreter, watch=None, base=None)
    for segments in range(given, (given - 1) // 2, -1)[:_MOST_TRIES]:
        if 0 < segments * setup.alignment < MAX_TOKENS - 8 and _is_hit_whole(
            plain, setup, segments
        ):
            return setup.host_blocks if segments == given else segments * per_segment
    return setup.host_blocks
