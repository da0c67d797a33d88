"""A race test proves something on a device only if its faulty twin fails there, every time."""

import pytest

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.session import Session

pytestmark = pytest.mark.hardware

REPEATS = 10
CONTROLS = files.load_folder(files.CONTROLS)


@pytest.mark.parametrize("control", CONTROLS.values(), ids=[path.stem for path in CONTROLS])
def test_the_faulty_variant_shows_wrong_bytes(reference: Session, control: Case) -> None:
    shown = sum(reference.shows_fault(control) for _ in range(REPEATS))
    if shown < REPEATS:
        variant = control.known_failures[0].subject
        pytest.fail(f"INCONCLUSIVE: {variant} failed {shown} times of {REPEATS}", pytrace=False)
