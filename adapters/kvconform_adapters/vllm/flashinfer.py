"""Connectors import vLLM's attention back ends to learn their layouts, and one needs FlashInfer."""

import importlib.machinery
import importlib.util
import sys
from typing import Any

from kvconform.sim.libraries import Library, unmodelled

_BACK_END = "vllm.v1.attention.backends.flashinfer"
_MODULES = ("flashinfer", "flashinfer.decode", "flashinfer.prefill", "flashinfer.utils")


def _refusing_class(name: str) -> type:
    """A class, since the back end uses some of these names in annotations."""
    return type(name.rpartition(".")[2], (), {"__new__": unmodelled(name)})


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _BACK_END or importlib.util.find_spec("flashinfer"):
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_with_stand_ins(module: Any) -> None:
            """Only for so long, or vLLM would take the library to be there."""
            importlib.import_module("vllm.utils.flashinfer").has_flashinfer()  # which is cached
            sys.modules.update({name: Library(name, _refusing_class) for name in _MODULES})
            try:
                load(module)
            finally:
                for name in _MODULES:
                    del sys.modules[name]

        spec.loader.exec_module = load_with_stand_ins
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
