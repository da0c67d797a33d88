"""Python twins, which stand in for a connector's native operators on the simulator."""

import importlib.machinery
import sys
from collections.abc import Callable
from typing import Any

import torch

from kvconform.sim.libraries import Library
from kvconform.sim.simulation import active


class _Finder:
    """Finds a stand-in for a whole native module, whose other functions are refused."""

    def __init__(self, library: Library) -> None:
        self._library = library

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        is_it = name == self._library.__name__
        return importlib.machinery.ModuleSpec(name, self) if is_it else None  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> Library:
        return self._library

    def exec_module(self, module: Any) -> None:
        pass


_libraries: dict[str, Library] = {}


def install(name: str, load_twin: Callable[[], Callable[..., Any]]) -> None:
    """Call before the connector is imported. The twin itself may import it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        active().cannot_see(f"the native {name}, for which its twin ran")
        return load_twin()(*args, **kwargs)

    owner, _, function = name.rpartition(".")
    if owner.startswith("torch.ops."):
        vars(call).update(default=call)
        vars(getattr(torch.ops, owner.removeprefix("torch.ops.")))[function] = call
        return
    if owner not in _libraries:
        _libraries[owner] = Library(owner)
        sys.meta_path.insert(0, _Finder(_libraries[owner]))
    vars(_libraries[owner])[function] = call
