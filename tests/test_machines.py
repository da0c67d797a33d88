"""`kvconform.stateful`, as a user's tests use it."""

import re
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.stateful import invariant, rule

from kvconform import stateful
from kvconform.stateful import LifecycleMachine, QueueMachine, RingMachine, StoresMachine

pytestmark = [pytest.mark.usefixtures("user_folder"), pytest.mark.xdist_group("machines")]

MANUAL = (Path(__file__).parents[1] / "docs" / "guides" / "machines.md").read_text()
EXAMPLE = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
NO_SHRINKING = ["generate"]


def on(subject, machine, **attributes):
    return hypothesis.seed(1)(
        type(machine.__name__, (machine,), {"subject": subject, **attributes})
    )


def run(machine, **settings):
    test = machine.TestCase
    test.settings = hypothesis.settings(test.settings, **{"database": None} | settings)
    test().runTest()


def run_the_example(folder, subject, *options, replacements=()):
    source = EXAMPLE.replace('"reference"', repr(subject))
    for old, new in replacements:
        source = source.replace(old, new)
    (tests := folder / "tests").mkdir(exist_ok=True)
    (tests / "my_connector.py").write_text("def count_pins():\n    return 0\n")
    (tests / "test_mine.py").write_text(source)
    command = [Path(sys.executable).with_name("pytest"), "-rP", "--hypothesis-seed=0", *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_manuals_example_passes_on_the_reference_under_xdist(user_folder):
    result = run_the_example(user_folder, "reference", "-n1", replacements=[("=200", "=30")])
    assert result.returncode == 0, result.stdout
    assert re.search(r"Checked:\s+\d\d rules held and 0 broke", result.stdout)


@pytest.mark.parametrize(
    ("machine", "variant", "error"),
    [
        (QueueMachine, "shared-event", "DistinctEventPerStore"),
        (RingMachine, "wrapping-ring", "SlotOwnership"),
        (StoresMachine, "frontier-as-horizon", "StoresAreReachable"),
        (StoresMachine, "tail-stored-twice", "TailStoredOnce"),
        (LifecycleMachine, "double-release", "OneReleasePerRequest"),
    ],
)
def test_a_machine_raises_the_rule_that_a_variant_breaks(machine, variant, error):
    with pytest.raises(stateful.CheckFailed) as raised:
        run(on(f"reference:{variant}", machine), phases=NO_SHRINKING, max_examples=1000)
    finding = raised.value.finding
    assert type(raised.value).__name__ == error
    assert finding.actions <= 10
    assert Path("kvconform-out", finding.case).exists()
    assert f"replay: kvconform replay kvconform-out/{finding.case}" in str(raised.value)


def printed_program(error):
    text = "\n".join(error.__notes__)
    return text[text.index("state = ") : text.index("state.teardown()")] + "state.teardown()"


def test_a_failure_is_shrunk_stored_and_reproduced_and_its_program_runs(kvconform):
    machine = on("reference:wrapping-ring", RingMachine)
    settings = {"database": InMemoryExampleDatabase(), "derandomize": False, "print_blob": True}
    with pytest.raises(stateful.CheckFailed) as first:
        run(machine, max_examples=2000, **settings)
    program = printed_program(first.value)
    assert len(re.findall(r"state\.(forward|replay_a_graph|fail_a|reload)", program)) == 1
    assert "state.hold(" not in program
    with pytest.raises(type(first.value)):
        exec(program, {"RingMachine": machine})
    with pytest.raises(type(first.value)):
        run(machine, phases=["reuse"], **settings)
    blob = re.search(r"@(reproduce_failure\(.*?\))", "\n".join(first.value.__notes__))[1]
    with pytest.raises(type(first.value)):
        run(eval(blob, vars(hypothesis))(machine), phases=NO_SHRINKING)

    assert kvconform(*first.value.finding.replay.split()[1:]).status == 1
    assert kvconform("baseline", "--out", "kvconform-out/replay").status == 0
    run(on("reference:wrapping-ring", RingMachine), max_examples=30)
    with pytest.raises(stateful.CheckFailed):
        run(on("reference:ring-without-wait", RingMachine), phases=NO_SHRINKING)


def test_a_users_invariant_and_target_see_the_subject():
    class Mine(QueueMachine):
        subject = "reference"

        @rule(blocks=st.integers(1, 2))
        def store_twice(self, blocks):
            self.store(blocks)
            self.store(blocks)

        @invariant()
        def few_are_in_flight(self):
            assert self.call("operator:add", len(self.view.live), 1) <= 2, "too many in flight"

        def teardown(self):
            super().teardown()
            hypothesis.target(self.view.stats["stores"])

    with pytest.raises(AssertionError, match="too many in flight"):
        run(hypothesis.seed(1)(Mine), phases=["generate", "target"])


def test_an_error_in_a_call_is_shown_and_is_no_finding():
    state = on("reference", RingMachine)()
    state.start({})
    with pytest.raises(RuntimeError, match=r"(?s)operator:truediv raised.*ZeroDivisionError"):
        state.call("operator:truediv", 1, 0)
    state.forward()
    assert state.view.stats["steps"] == 1
    state.teardown()


def test_a_program_that_was_left_unfinished_does_not_upset_the_next():
    machine = on("reference", RingMachine)
    machine().start({})
    run(machine, max_examples=3)


def test_a_machine_that_never_loads_is_inconclusive():
    with pytest.raises(stateful.Inconclusive, match="never loaded"):
        run(on("planted:never_loads", StoresMachine), max_examples=3)


def test_a_machine_steps_until_an_event():
    state = on("reference", LifecycleMachine)()
    state.start({})
    request = state.submit(tokens=9)
    state.offload()
    state.hold("load")
    again = state.submit(tokens=9, prefix=request)
    state.step_until("granted")
    assert state.view.loading == [again.name]
    state.release_one("load")
    state.step_until("received")
    assert (state.view.loading, state.view.live) == ([], [again.name])
    state.teardown()
