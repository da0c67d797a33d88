"""Lets a model be built although its layers without a cache need a GPU or a missing package."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import re
import sys
from types import ModuleType
from typing import Any

import torch

_NOT_FOR_THE_CACHE = ("torchvision", "torchaudio", "timm", "tilelang", "cutlass", "quack")
_HAS_NO_CACHE = re.compile(
    r"(mlp|moe|moeblock|feedforward|experts|router|lu|andmul)$", re.IGNORECASE
)


class _AnyClass(type):
    """Its classes have every attribute, and so can stand for a class, a function or an enum."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _named(name)


@functools.cache
def _named(name: str) -> type:
    members = {"__init__": lambda *args, **kwargs: None, "__call__": lambda self, *args: self}
    return _AnyClass(name, (), members)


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


def _let_fail(layer: Any) -> None:
    """A feed-forward layer or an activation is left half built, since nothing will call it."""
    if _HAS_NO_CACHE.search(layer.__name__) and (build := vars(layer).get("__init__")):

        @functools.wraps(build)
        def try_to_build(self: Any, *args: Any, **kwargs: Any) -> None:
            with contextlib.suppress(Exception):
                build(self, *args, **kwargs)

        layer.__init__ = try_to_build
    for subclass in layer.__subclasses__():
        _let_fail(subclass)


def _with_zeros_for_data(method: Any) -> Any:
    def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        data = torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor
        return method(data, *args, **kwargs)

    return read


@functools.cache
def stand_in_for_packages() -> None:
    sys.meta_path.append(_Finder())


def let_fail() -> None:
    """Call it once the model's module has been imported."""
    _let_fail(torch.nn.Module)
    for name in ("item", "tolist"):
        setattr(torch.Tensor, name, _with_zeros_for_data(getattr(torch.Tensor, name)))
