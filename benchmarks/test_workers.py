"""vLLM's own worker beside the imitation: how often they agree, and what a step costs."""

from conftest import OFFLOADING


def test_agreement_on_generated_cases(measure, kvconform):
    measure(kvconform.call, *OFFLOADING, "both_workers", 500)
