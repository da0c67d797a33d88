"""Exactly which pages the planner stores, where the rules only set bounds."""

import pytest

from kvconform.cases.format import Case
from kvconform.rules.ledger import Ledger

HYBRID = [{"block_size": 32}, {"block_size": 4, "window": 8}]
WINDOW_LAYER = 2


@pytest.fixture
def stored_blocks(interpreter, monkeypatch):
    def run(actions, layer, **setup):
        pages = []
        monkeypatch.setattr(Ledger, "on_stored", lambda _, event: pages.append(event.page))
        case = Case.model_validate(
            {"format": 1, "suite": "stores", "setup": setup, "actions": actions}
        )
        assert not interpreter().run(case, audit=False).unapplied
        return sorted(p.last.position // p.block_size for p in pages if p.last.layer == layer)

    return run


@pytest.mark.parametrize("budget", [5, 12, 128])
def test_the_window_stored_does_not_depend_on_the_chunking(stored_blocks, budget):
    actions = [{"submit": {"request": "A", "tokens": 85}}]
    stored = stored_blocks(actions, WINDOW_LAYER, groups=HYBRID, token_budget=budget)
    assert stored == [6, 7, 14, 15, 19, 20]


def test_an_abort_stores_the_window_before_its_frontier(stored_blocks):
    actions = [
        {"submit": {"request": "A", "tokens": 85}},
        {"step": {"times": 4}},
        {"abort": {"request": "A"}},
    ]
    assert stored_blocks(actions, WINDOW_LAYER, groups=HYBRID, token_budget=12) == [6, 7, 10, 11]


def test_what_failed_to_load_and_was_evicted_is_stored_again(stored_blocks):
    actions = [
        {"submit": {"request": "A", "tokens": 9}},
        {"step": {"times": 5}},
        "reset",
        "fail_load",
        {"submit": {"request": "B", "tokens": 9, "prefix": "A"}},
        "step",
        {"reset": {"external": True}},
    ]
    assert stored_blocks(actions, layer=0) == [0, 0, 1, 1]
