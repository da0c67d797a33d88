"""How much of the connector's own code a run has executed."""

from collections.abc import Mapping, Set

from pydantic import BaseModel

from kvconform.coverage.probes import Measured

AIMED = ("changed", "target")


class FileCoverage(BaseModel):
    """Of the code within functions, since the rest runs on import."""

    lines: int
    missed_lines: list[int]
    branches: int
    missed_branches: list[str]
    """Such as `12 true`, for the `if` on that line."""
    never_entered: list[str]
    """Functions."""
    changed_lines: list[int] = []
    """Those that differ from the base's."""
    target_lines: list[int] = []
    """Those in the functions of `--target`."""

    @classmethod
    def of(cls, module: Measured, changed: Set[int], targeted: Set[int]) -> "FileCoverage":
        in_functions = {probe.line for probe in module.probes if probe.kind == "line"}
        return cls(
            lines=module.total("line"),
            missed_lines=sorted(module.missed("line")),
            branches=module.total("branch"),
            missed_branches=module.missed("branch"),
            never_entered=module.missed("function"),
            changed_lines=sorted(changed & in_functions),
            target_lines=sorted(targeted & in_functions),
        )

    def with_that_of(self, other: "FileCoverage") -> "FileCoverage":
        missed = {}
        for name in ("missed_lines", "missed_branches", "never_entered"):
            theirs = set(getattr(other, name))
            missed[name] = [each for each in getattr(self, name) if each in theirs]
        return self.model_copy(update=missed)


def summary(files: Mapping[str, FileCoverage]) -> str:
    lines, branches = (sum(getattr(f, n) for f in files.values()) for n in ("lines", "branches"))
    run = lines - sum(len(file.missed_lines) for file in files.values())
    taken = branches - sum(len(file.missed_branches) for file in files.values())
    text = f"{run} of {lines} lines and {taken} of {branches} branches of the connector"
    for kind in AIMED:
        if total := sum(len(getattr(file, f"{kind}_lines")) for file in files.values()):
            text += f", with {total - len(never_run(files, kind))} of the {total} {kind} lines"
    return text


def never_run(files: Mapping[str, FileCoverage], kind: str) -> list[str]:
    return [
        f"{path}:{line}"
        for path, file in files.items()
        for line in sorted({*getattr(file, f"{kind}_lines")} & {*file.missed_lines})
    ]
