"""vLLM's own worker beside the imitation: how often they agree, and what a step costs."""

import pytest

from conftest import OFFLOADING


@pytest.mark.parametrize(("release", "cases"), [("0.36.0", 500), ("0.32.0", 250), ("0.29.0", 250)])
def test_agreement_on_generated_cases(measure, kvconform, release, cases):
    measure(kvconform.call, OFFLOADING[0], release, "both_workers", cases)
