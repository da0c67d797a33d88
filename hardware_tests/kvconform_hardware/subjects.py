"""Which subjects the hardware tests run, and which of their faults are listed already."""

import importlib.util
from collections.abc import Iterator

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.config.settings import Settings
from kvconform.results.report import Finding
from kvconform.rules import RULES
from kvconform.runner.session import Session

BUNDLED_SUBJECTS = {
    "vllm": (
        "vllm:OffloadingConnector",
        "vllm:SimpleCPUOffloadConnector",
        "vllm:prefetch",
        "vllm:uva",
    ),
    "vllm_ascend": ("ascend:simple", "ascend:prefetch"),
}


def package_for(settings: Settings) -> str:
    return "vllm_ascend" if settings.simulator_name == "sim-npu" else "vllm"


def names_a_subject(settings: Settings) -> bool:
    return bool(settings.subject or settings.kv_transfer_config)


def subjects_to_test(settings: Settings) -> list[str]:
    if names_a_subject(settings):
        return list(dict.fromkeys(["reference", settings.subject_name]))
    package = package_for(settings)
    at_hand = settings.vllm or importlib.util.find_spec(package)
    return ["reference", *(BUNDLED_SUBJECTS[package] if at_hand else ())]


def listed_rules(case: Case, session: Session) -> list[str]:
    subject = session.subject
    return [f.rule for f in case.known_failures if f.covers(subject.name, subject.vllm_version)]


def _stands_for(listed: Finding, failure: Finding) -> bool:
    """The wrong bytes that one fault leaves may be seen first at a store or at a load. Both show
    on the simulator, so neither says anything about the device."""
    known, found = listed.signature, failure.signature
    if known.needs and listed.consequence == failure.consequence == "corruption":
        return known.needs | (known.features & {"window", "state"}) <= found.conditions
    return known.subsumes(found)


class ListedFaults:
    """How the bundled cases that are known to fail do so on the simulator."""

    def __init__(self, simulator: Session) -> None:
        self._simulator = simulator

    def _failures(self, case: Case, reduce: bool = False) -> list[Finding]:
        self._simulator.run_case(files.BUNDLED, case, optional=True, reduce=reduce)
        return [finding for finding in self._simulator.take_report().findings if finding.fails]

    def _listed_like(self, finding: Finding) -> Iterator[Finding]:
        """Unless the bytes are wrong, a listed case is reduced first. What it has beyond that is
        no condition of its fault, and the search may well find the fault without it."""
        for case in files.load_folder(files.BUNDLED).values():
            rules = listed_rules(case, self._simulator)
            corrupts = any(RULES[rule].consequence == "corruption" for rule in rules)
            if corrupts if finding.is_corruption else finding.rule in rules:
                failures = self._failures(case, reduce=not finding.is_corruption)
                yield from (failure for failure in failures if failure.rule in rules)

    def include(self, finding: Finding) -> bool:
        failures = [finding]
        if finding.is_corruption:  # wrong bytes on a device do not say whose fault they are
            case = files.load(self._simulator.settings.out / finding.case)
            failures = [failure for failure in self._failures(case) if failure.is_corruption]
        listed = self._listed_like(finding)
        return any(_stands_for(each, failure) for each in listed for failure in failures)
