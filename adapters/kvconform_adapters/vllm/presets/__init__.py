"""Settings for the bundled connectors that need a server."""

from pathlib import Path


def preset(subject: str) -> Path | None:
    name = subject.partition(":")[2]
    return next((path for path in Path(__file__).parent.glob("*.toml") if path.stem == name), None)
