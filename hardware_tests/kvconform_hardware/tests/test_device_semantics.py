"""Does the device behave as the simulator assumes?"""

import ast
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from kvconform.runner.session import Session

pytestmark = pytest.mark.hardware

RUN_PROBE = "kvconform_hardware.probes.workbench:run"
PROGRAMS = 60


def _probes_in(module: str) -> list[str]:
    """Read and not imported, since this process has no torch. A probe takes only the bench."""
    tree = ast.parse((Path(__file__).parents[1] / "probes" / f"{module}.py").read_bytes())
    functions = (node for node in tree.body if isinstance(node, ast.FunctionDef))
    return [f"{module}:{f.name}" for f in functions if len(f.args.args) == 1 and f.name[0] != "_"]


PROBES = [
    probe for module in ("streams", "copies", "driver", "graphs") for probe in _probes_in(module)
]


@pytest.mark.parametrize("probe", PROBES, ids=[probe.partition(":")[2] for probe in PROBES])
def test_probe(
    reference: Session, simulator: Session, probe: str, note: Callable[[str, Any], None]
) -> None:
    on_device = reference.call(RUN_PROBE, probe)
    if "skipped" in on_device:
        pytest.skip(on_device["skipped"])
    if on_device["seen"]:
        note("seen", on_device["seen"])
    assert simulator.call(RUN_PROBE, probe)["holds"], "on the simulator"
    assert on_device["holds"], "on the device"


def test_random_programs_end_as_the_simulator_allows(
    reference: Session, simulator: Session
) -> None:
    seeds = list(range(PROGRAMS))
    outcomes = reference.call("kvconform_hardware.stream_programs:outcomes", seeds)
    observed = list(zip(seeds, outcomes, strict=True))
    assert simulator.call("kvconform_hardware.stream_programs:impossible", observed) == []
    # The control: no stream writes this value, so no order can explain it.
    forged = [(seed, [255] * len(outcome)) for seed, outcome in observed[:1]]
    assert simulator.call("kvconform_hardware.stream_programs:impossible", forged) == [0]
