"""Imports vLLM on its own CUDA platform, and answers only for the hardware and the kernels."""

import contextlib
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from kvconform.core import source
from kvconform.core.errors import UsageError
from kvconform.coverage import probes
from kvconform.sim.libraries import cover_operators
from kvconform.sim.shim import TOTAL_MEMORY
from kvconform.sim.triton import package
from kvconform_adapters.vllm import flashinfer, hf3fs, ranks, seams
from kvconform_adapters.vllm.releases import NEWEST_TESTED

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1."
_CHECKSUMS = "vllm.distributed.kv_transfer.kv_checksum."
_OFFLOADERS = ("vllm.v1.kv_offload.", "vllm.v1.simple_kv_offload.")
_COMPILED_MODULE = re.compile(r"vllm(\.\w+)*\._(\w*_)?C(_\w+)?")


def _answer(value: Any) -> Any:
    return classmethod(lambda *args, **kwargs: value)


class _EmptyKernels:
    """Imports vLLM's compiled modules as empty ones, since a fetched release has none. Their
    operators are then the simulator's, or are refused by name when they are used."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        loader: Any = self
        is_compiled = _COMPILED_MODULE.fullmatch(name)
        return importlib.machinery.ModuleSpec(name, loader) if is_compiled else None

    def create_module(self, spec: Any) -> None: ...
    def exec_module(self, module: Any) -> None: ...


def _cuda_platform() -> type:
    # As they are imported, some modules ask which kernels there are.
    cover_operators(lambda name: (lambda *args: False) if "_support" in name else None)
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    platform = type("KVConformPlatform", (NonNvmlCudaPlatform,), {})
    seams.patch(platform, get_device_capability=_answer(DeviceCapability(9, 0)))
    return platform


def _npu_platform() -> type:
    """vllm-ascend's own would need the whole CANN toolkit."""
    from vllm.platforms.interface import Platform, PlatformEnum

    members = {
        "_enum": PlatformEnum.OOT,
        "device_name": "npu",
        "device_type": "npu",
        "set_device": classmethod(lambda cls, device: vars(torch)["npu"].set_device(device)),
        "import_kernels": _answer(None),
        "support_hybrid_kv_cache": _answer(True),
        "is_pin_memory_available": _answer(True),
        "get_device_capability": _answer(None),
    }
    return type("KVConformPlatform", (Platform,), members)


def _platform() -> Any:
    platform: Any = _npu_platform() if hasattr(torch, "npu") else _cuda_platform()
    platform.device_count = _answer(8)
    seams.patch(
        platform,
        # For vLLM's operators written in Python, whichever memory their tensors are really in.
        dispatch_key="CompositeExplicitAutograd",
        get_device_name=_answer("kvconform"),
        get_device_total_memory=_answer(TOTAL_MEMORY),
    )
    return platform()


def claim_rocm() -> None:
    """On an AMD GPU. Said only once the connector has been imported, since some modules would take
    it as a reason to load AMD's libraries. The simulator is an NVIDIA GPU on any build of torch."""
    from vllm.platforms import current_platform
    from vllm.platforms.interface import PlatformEnum

    if current_platform.device_type == "cuda":
        is_rocm = torch.version.hip and torch.cuda.is_available()
        type(current_platform)._enum = PlatformEnum.ROCM if is_rocm else PlatformEnum.CUDA


def _triton_utils() -> Any:
    from vllm import triton_utils

    return triton_utils


def has_triton() -> bool:
    """The real one or the simulator's, and not the placeholder that vLLM falls back on."""
    return package.is_installed() or _triton_utils().triton is sys.modules.get("triton")


@functools.cache
def offer_triton(is_offered: bool) -> None:
    """To connectors. Said only once the engine has been imported, which would take it as a reason
    to reach for Triton's compiler."""
    has_triton = is_offered and package.is_installed() and not hasattr(torch, "npu")
    seams.patch(_triton_utils(), HAS_TRITON=has_triton)
    flag = seams.spelling(_triton_utils(), "HAS_TRITON")
    for name, module in list(sys.modules.items()):  # each that has imported the flag already
        if is_a_connectors(name) and flag in vars(module):
            setattr(module, flag, has_triton)


def claim_gpus_and_triton() -> None:
    """For a config that is only read, and must come out as it does on a server."""
    from vllm.platforms import current_platform

    type(current_platform).device_count = _answer(1024)
    seams.patch(_triton_utils(), HAS_TRITON=True)
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.config.") and "HAS_TRITON" in vars(module):
            seams.patch(module, HAS_TRITON=True)


@contextlib.contextmanager
def without_triton() -> Iterator[None]:
    with mock.patch.object(_triton_utils(), seams.spelling(_triton_utils(), "HAS_TRITON"), False):
        yield
    offer_triton.cache_clear()  # a connector's module may have been imported meanwhile


@contextlib.contextmanager
def refusing_an_older_torch() -> Iterator[None]:
    """A release pins one torch, but its offloaders mostly run on others too. So the pair is
    refused only once vLLM has asked for something that this torch lacks."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        owner = error.name if isinstance(error, ImportError) else getattr(error.obj, "__name__", "")
        if str(owner).partition(".")[0] != "torch":
            raise
        wheel = next(iter(importlib.metadata.distributions(name="vllm")), None)
        pins = [r for r in (wheel and wheel.requires) or () if r.startswith("torch==")]
        release = f"vLLM {wheel.version}" if wheel else "this vLLM"
        built_for = f" It was built for {pins[0]}." if pins else ""
        raise UsageError(
            f"{release} cannot run on torch {torch.__version__}: {error}.{built_for} "
            "Use a newer torch, or an older vLLM."
        ) from None


def is_a_connectors(module: str) -> bool:
    if module.startswith(_CONNECTORS):
        return module.removeprefix(_CONNECTORS) not in ("base", "metrics")
    return (
        module.startswith((*_OFFLOADERS, _CHECKSUMS))
        or module.partition(".")[0] in source.own_packages
    )


@functools.cache
def install() -> str:
    """Call before anything else imports vLLM. Returns the release's version."""
    if importlib.util.find_spec("vllm") is None:
        raise UsageError(
            f"vLLM is not installed; choose a release with --vllm, such as --vllm {NEWEST_TESTED}"
        )
    # A fetched release has no bytecode, and compiling it again would triple every start.
    sys.dont_write_bytecode = False
    os.environ.setdefault("VLLM_CUDART_SO_PATH", "libcudart.so")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")  # an engine starts for each example
    # vLLM's checksums are loaded with every connector, and would swamp a small one's coverage.
    probes.measure(lambda module: is_a_connectors(module) and not module.startswith(_CHECKSUMS))
    # Only a real GPU has a use for the kernels of an installed vLLM. Where there is an NVIDIA
    # driver, some releases import their kernels as soon as `vllm` is imported.
    if not hasattr(torch, "npu"):
        place = len(sys.meta_path) if torch.cuda.is_available() else 0
        sys.meta_path.insert(place, _EmptyKernels())
    import vllm.platforms

    # A failing step would log the whole configuration.
    logging.getLogger("vllm.logging_utils.dump_input").disabled = True
    seams.patch(vllm.platforms, _current_platform=_platform())
    if package.is_installed():
        seams.patch(_triton_utils(), triton=package.triton, tl=package.triton.language)
    seams.patch(_triton_utils(), HAS_TRITON=False)
    ranks.install()
    flashinfer.install()
    hf3fs.install()
    from vllm._custom_ops import swap_blocks_batch

    source.look_through(swap_blocks_batch.__module__)
    if seams.is_among("<0.36"):  # since then the copy kernel shares a module with other code
        source.look_through("vllm.v1.kv_offload.cpu.swap_blocks_triton")
    return str(vllm.__version__)
