"""What a subject gets for `import triton`."""

import builtins
import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kvconform.sim.triton import evaluator, language
from kvconform.sim.triton.launch import launch

# These look for Triton in order to use its compiler, and do without if there is none.
_FIND_NONE = {"torch", "triton", "vllm", "transformers", "xgrammar", "compressed_tensors"}
Arguments = dict[str, Any]


class Kernel:
    is_a_kernel = True

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.__name__, self.__qualname__ = fn.__name__, fn.__qualname__
        self.fn, parameters = fn, inspect.signature(fn).parameters
        self.arg_names = list(parameters)
        self._defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
        self.derivations: list[Callable[[Arguments], Arguments]] = []
        """Each adds arguments, for `heuristics` or `autotune`."""

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: Any, *args: Any, **kwargs: Any) -> None:
        given = self._defaults | dict(zip(self.arg_names, args, strict=False)) | kwargs
        for derive in reversed(self.derivations):
            given |= derive(given)
        sizes = tuple(map(int, grid(given) if callable(grid) else grid))
        with torch._C.DisableTorchFunction():
            arguments = {name: evaluator.as_argument(given[name]) for name in self.arg_names}
        launch(self.fn, (*sizes, 1, 1)[:3], arguments)


def _jit(fn: Callable[..., Any] | None = None, **hints: Any) -> Any:
    return Kernel(fn) if fn else Kernel


def _deriving(derive: Callable[[Arguments], Arguments]) -> Callable[[Any], Any]:
    def decorate(kernel: Any) -> Any:
        getattr(kernel, "derivations", []).append(derive)
        return kernel

    return decorate


def _heuristics(values: Mapping[str, Callable[[Arguments], Any]]) -> Callable[[Any], Any]:
    return _deriving(lambda given: {name: rule(given) for name, rule in values.items()})


def _autotune(configs: Sequence[Any], *args: Any, **hints: Any) -> Callable[[Any], Any]:
    return _deriving(lambda given: configs[0].kwargs)


triton = types.ModuleType("triton")
vars(triton).update(
    __version__="3.4.0",
    __getattr__=language.missing_from("triton"),
    language=language.tl,
    jit=_jit,
    heuristics=_heuristics,
    autotune=_autotune,
    Config=lambda kwargs, *args, **hints: types.SimpleNamespace(kwargs=kwargs, **hints),
    cdiv=lambda a, b: -(-a // b),
    next_power_of_2=lambda n: 1 << max(0, int(n) - 1).bit_length(),
)


def is_installed() -> bool:
    return sys.modules.get("triton", triton) is None


def install() -> None:
    """`sys.modules` says that there is none, and cannot tell one importer from another."""
    sys.modules["triton"] = None  # type: ignore[assignment]
    real_import = builtins.__import__

    def import_(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if name.startswith("triton") and not level and globals:
            package, *path = name.split(".")
            if package == "triton" and globals["__name__"].partition(".")[0] not in _FIND_NONE:
                return functools.reduce(getattr, path if fromlist else (), triton)
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_
