"""How much of the connector's own code a run has executed."""

from collections.abc import Iterable, Mapping

from pydantic import BaseModel

from kvconform.coverage.probes import Measured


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

    @classmethod
    def of(cls, module: Measured, changed_lines: Iterable[int]) -> "FileCoverage":
        return cls(
            lines=module.total("line"),
            missed_lines=sorted(module.missed("line")),
            branches=module.total("branch"),
            missed_branches=module.missed("branch"),
            never_entered=module.missed("function"),
            changed_lines=sorted(changed_lines),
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
    text = f"{run} of {lines} lines and {taken} of {branches} branches of the connector's code"
    if changed := sum(len(file.changed_lines) for file in files.values()):
        text += f", with {changed - len(changed_and_missed(files))} of the {changed} changed lines"
    return text


def changed_and_missed(files: Mapping[str, FileCoverage]) -> list[str]:
    return [
        f"{path}:{line}"
        for path, file in files.items()
        for line in sorted({*file.changed_lines} & {*file.missed_lines})
    ]
