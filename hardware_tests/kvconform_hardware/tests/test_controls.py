"""A race test proves something on a device only if its faulty twin fails there, every time."""

from pathlib import Path

import pytest

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.runner.session import Session
from kvconform_hardware.tests.conftest import OpenSession

pytestmark = pytest.mark.hardware

REPEATS = 10
CONTROLS = files.load_folder(files.CONTROLS)
# A faulty variant of the reference for each rule on races that the controls leave out.
RACES = ("load-without-wait", "sync-load-without-wait", "no-flush", "publishes-early")


@pytest.mark.parametrize("control", CONTROLS.values(), ids=[path.stem for path in CONTROLS])
def test_the_faulty_variant_shows_wrong_bytes(reference: Session, control: Case) -> None:
    shown = sum(reference.controls.shows_fault(control) for _ in range(REPEATS))
    if shown < REPEATS:
        variant = control.known_failures[0].subject
        pytest.fail(f"INCONCLUSIVE: {variant} failed {shown} times of {REPEATS}", pytrace=False)


@pytest.mark.parametrize("variant", RACES)
def test_a_race_that_the_simulator_finds_shows_wrong_bytes(
    open_session: OpenSession, variant: str
) -> None:
    """Twice, since the second run gets memory in which the first has left the right bytes."""
    path = Path(__file__).parents[1] / "races" / f"{variant}.yaml"
    device = open_session(subject=f"reference:{variant}")
    for _ in range(2):
        device.run_case(path, files.load(path), optional=False)
        report = device.take_report()
        assert "corruption" in [f.consequence for f in report.findings], report.inconclusive
