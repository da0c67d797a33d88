"""Reads and writes cases as YAML."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import yaml

from kvconform.cases.actions import SUITES
from kvconform.cases.format import Case, KnownFailure
from kvconform.core.errors import UsageError
from kvconform.core.setups import Group
from kvconform.core.validation import Location, Model, in_file, is_version, read_text, validate

BUNDLED = Path(__file__).parent
CONTROLS = BUNDLED / "controls"
MAX_NESTING = 20


class _Loader(yaml.SafeLoader):
    """Refuses what would let a small file be huge, or a typo pass unseen."""

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        if self.check_event(yaml.AliasEvent):
            raise yaml.MarkedYAMLError(None, None, "aliases are not allowed", event.start_mark)
        if self._depth > MAX_NESTING:
            problem = f"nested deeper than the limit of {MAX_NESTING}"
            raise yaml.MarkedYAMLError(None, None, problem, event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_scalar(self, node: Any) -> Any:
        """Joins surrogate pairs. JSON writes an emoji as two escapes, which YAML reads as two
        broken characters."""
        text = super().construct_scalar(node)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value} is given twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _line(node: yaml.Node | None, location: Location) -> int:
    line = 1
    for part in location:
        if isinstance(node, yaml.MappingNode):
            start, node = next((pair for pair in node.value if pair[0].value == part), (None, None))
        elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
            start = node = node.value[part]
        else:
            break
        line = start.start_mark.line + 1 if start else line
    return line


def _valid_keys(data: Any, location: Location) -> Collection[str]:
    match location:
        case ("setup",):
            return SUITES[data["suite"]].setup.model_fields
        case ("setup", *_):
            return Group.model_fields
        case ("actions", _):
            return SUITES[data["suite"]].actions
        case ("actions", _, str(action)):
            return SUITES[data["suite"]].actions[action].model_fields or ["no arguments"]
        case ("known_failures", _):
            return KnownFailure.model_fields
    return Case.model_fields


def load(path: Path) -> Case:
    return load_as(Case, path, _valid_keys)


def load_as(
    model: type[Model], path: Path, valid_keys: Callable[[Any, Location], Collection[str]]
) -> Model:
    try:
        loader = _Loader(read_text(path))
        root = loader.get_single_node()
        data = loader.construct_document(root) if root else None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path}: not valid YAML: {error}") from None
    return validate(
        model,
        data,
        lambda location: in_file(f"{path}:{_line(root, location)}", location),
        lambda location: valid_keys(data, location),
    )


def load_folder(folder: Path) -> dict[Path, Case]:
    paths = (path for path in sorted(folder.rglob("*")) if path.suffix.lower() in (".yaml", ".yml"))
    return {path: load(path) for path in paths if not path.name.startswith(".")}


def name_of(path: Path) -> str:
    """What a case is called wherever kvconform is installed, and wherever the project lies."""
    # Not `BUNDLED` itself: a shard's report may come from another installation.
    if bundled := re.search(r"/kvconform/cases/(\w+/[^/]+)$", path.as_posix()):
        return f"bundled/{bundled[1]}"
    is_within = path.absolute().is_relative_to(Path.cwd())
    return Path(os.path.relpath(path) if is_within else path).as_posix()


def as_yaml(data: Any, inline: bool = True) -> str:
    style = None if inline else False
    return yaml.safe_dump(
        data, sort_keys=False, default_flow_style=style, allow_unicode=True, width=100
    )


def dumps(case: Case) -> str:
    return as_yaml(case.to_data())


def keep(path: Path, folder: Path) -> Path:
    """Copy a found case into one of the user's folders."""
    case = load(path)
    if case.vllm and not is_version(case.vllm):  # a folder means nothing on another machine
        case = case.model_copy(update={"vllm": None})
    target = folder / f"{path.stem}.yaml"
    if target.exists() and load(target) != case:
        raise UsageError(f"{target} exists and holds another case; rename one of the two")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not target.exists():
            target.write_text(dumps(case), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{target}: {error.strerror}") from None
    return target
