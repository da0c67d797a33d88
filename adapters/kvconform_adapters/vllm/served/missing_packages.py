"""Lets a model's module be imported without the packages that only its other layers need."""

import functools
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

_NOT_FOR_THE_CACHE = ("torchvision", "torchaudio", "timm")


class _AnyClass(type):
    """Its classes have every attribute, and so can stand for a class, a function or an enum."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _named(name)


@functools.cache
def _named(name: str) -> type:
    return _AnyClass(name, (), {"__init__": lambda *args, **kwargs: None})


class _AnyModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _named(name)


class _Finder:
    def __init__(self) -> None:
        self._missing = [name for name in _NOT_FOR_THE_CACHE if not importlib.util.find_spec(name)]

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        loader: Any = self
        is_missing = name.partition(".")[0] in self._missing
        return importlib.machinery.ModuleSpec(name, loader, is_package=True) if is_missing else None

    def create_module(self, spec: Any) -> ModuleType:
        return _AnyModule(spec.name)

    def exec_module(self, module: ModuleType) -> None: ...


@functools.cache
def install() -> None:
    sys.meta_path.append(_Finder())
