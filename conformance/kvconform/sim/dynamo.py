"""`torch._dynamo` must see the real `Stream` and `Event` as it is imported. That takes as long as
torch's own import, so it is left until somebody asks."""

import contextlib
import importlib.machinery
import os
import sys
from typing import Any
from unittest import mock

import torch

from kvconform.sim.simulation import local
from kvconform.sim.tensors import raw

_CLASSES = ("Stream", "Event", "ExternalStream")


class _Finder:
    def __init__(self) -> None:
        self._real = [
            (module, name, getattr(module, name))
            for module in (torch, torch.cuda, torch.cuda.streams)
            for name in _CLASSES
            if hasattr(module, name)
        ]

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch._dynamo":
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_outside_the_simulator(module: Any) -> None:
            with contextlib.ExitStack() as scope:
                for patch in (*self._real, (local, "simulation", None)):
                    scope.enter_context(mock.patch.object(*patch))
                with raw():
                    load(module)

        spec.loader.exec_module = load_outside_the_simulator
        return spec


def install() -> None:
    """Call before the classes are replaced."""
    os.environ["TORCH_COMPILE_DISABLE"] = "1"  # what is compiled then runs operator by operator
    sys.meta_path.insert(0, _Finder())
