"""The known causes of failures in vLLM, from `known_causes.toml`."""

import functools
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from kvconform.cases import files
from kvconform.cases.signature import kind_of
from kvconform.core.setups import Strict
from kvconform.core.validation import FormatOne, parsed_version
from kvconform.rules import RULES
from kvconform.rules.checker import WARNINGS, Place


class KnownCause(Strict):
    title: str
    section: str
    """Of docs/findings.md."""
    consequence: str
    explanation: str = ""
    subjects: tuple[str, ...] = ()
    """None are named if the cause is in the engine, and shows with any connector."""
    releases: str
    """Those that are known to have it, such as `>=0.32,<0.36`."""
    conditions: tuple[str, ...] = ()
    """Features and faults. `a|b` is either of them, `!a` is the absence of one, and `key=value`
    is a key of the connector's config."""
    places: tuple[str, ...] = ()
    """The rules that it breaks. `RULE in FUNCTION`, `RULE: DETAIL` and, for a crash,
    `RULE in FUNCTION: EXCEPTION` match only such findings."""
    cases: tuple[str, ...] = ()
    """Bundled ones, or files in docs/findings."""
    passes_with: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    """For a case, a change to its set-up with which it passes."""
    upstream: str | None = None
    fix: str | None = None
    workaround: str | None = None
    """Flags to add to the `vllm serve` line."""
    workaround_cost: str | None = None

    @property
    def fixed_in(self) -> str | None:
        return next((s.version for s in SpecifierSet(self.releases) if s.operator == "<"), None)

    @property
    def is_serious(self) -> bool:
        """Whether it does harm, and breaks a rule that fails a run by default."""
        rules = (RULES[place.split()[0].rstrip(":")] for place in self.places)
        return self.section != "waste" and any(rule.consequence not in WARNINGS for rule in rules)

    def is_in(self, subject: str, vllm_version: str | None) -> bool:
        version = parsed_version(vllm_version)
        has_it = version and SpecifierSet(self.releases).contains(version, prereleases=True)
        return bool(has_it) and subject in (self.subjects or [subject])

    def first_unmet(self, needed: Collection[str], present: Collection[str]) -> str | None:
        """In words, a condition that does not hold. `needed` are those that may be relied on, and
        `present` those that are on."""
        for condition in self.conditions:
            if condition.startswith("!"):
                if condition[1:] in present:
                    return f"{condition[1:]} to be off"
            elif {*condition.split("|")}.isdisjoint(needed):
                return condition.replace("|", " or ")
        return None

    def has_a_case_titled(self, title: str | None) -> bool:
        paths = (path for name in self.cases for path in files.BUNDLED.glob(f"*/{name}.yaml"))
        return any(files.load(path).title == title for path in paths)

    def shows_as(self, place: Place) -> bool:
        """The file is not compared, since releases move code."""
        rule, where, detail = place
        in_function = f"{rule} in {where.rpartition(':')[2]}"
        spellings = {rule, in_function, f"{rule}: {detail}", f"{in_function}: {kind_of(detail)}"}
        return not spellings.isdisjoint(self.places)


class _File(Strict):
    format: FormatOne
    cause: tuple[KnownCause, ...]


@functools.cache
def known_causes() -> tuple[KnownCause, ...]:
    text = Path(__file__).with_suffix(".toml").read_text("utf-8")
    return _File(**tomllib.loads(text)).cause


def causes_of_case(name: str) -> list[KnownCause]:
    return [cause for cause in known_causes() if name in cause.cases]


def conditions_in(kv_transfer_config: Mapping[str, Any] | None) -> set[str]:
    return {f"{key}={value}" for key, value in (kv_transfer_config or {}).items()}
