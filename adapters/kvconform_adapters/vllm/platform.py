"""Imports vLLM on a platform that has a device but no kernels and no network."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from kvconform.core import coverage, source
from kvconform.core.errors import UsageError
from kvconform.sim.triton import package
from kvconform_adapters.vllm import flashinfer, hf3fs, ranks

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1."
_OFFLOADERS = ("vllm.v1.kv_offload.", "vllm.v1.simple_kv_offload.")


def _answer(value: Any) -> Any:
    return classmethod(lambda *args, **kwargs: value)


def _import_kernels(cls: type) -> None:
    """Only a real GPU has a use for them, and a fetched release has none."""
    for module in ("vllm._C", "vllm._C_stable_libtorch") if torch.cuda.is_available() else ():
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def claim_cuda() -> None:
    """vLLM's offloaders refuse other platforms. Said only once they have been imported, since
    some modules would take it as a reason to probe for compiled kernels."""
    from vllm.platforms import current_platform

    type(current_platform).is_cuda_alike = lambda self: self.device_type == "cuda"
    # The simulator is an NVIDIA GPU on any build of torch, and hides the real ones.
    is_rocm = bool(torch.version.hip) and torch.cuda.is_available()
    type(current_platform).is_rocm = lambda self: is_rocm


def _triton_utils() -> dict[str, Any]:
    return vars(importlib.import_module("vllm.triton_utils"))


def claim_triton() -> None:
    """For connectors. Said only once the engine has been imported, which would take it as a reason
    to reach for Triton's compiler."""
    _triton_utils().update(HAS_TRITON=package.is_installed() and not hasattr(torch, "npu"))


@contextlib.contextmanager
def without_triton() -> Iterator[None]:
    with mock.patch("vllm.triton_utils.HAS_TRITON", False):
        yield


def _platform(device_type: str) -> Any:
    from vllm.platforms.interface import Platform, PlatformEnum

    members = {
        # As CUDA, importing the engine would probe for compiled kernels.
        "_enum": PlatformEnum.OOT,
        "device_name": device_type,
        "device_type": device_type,
        # For vLLM's operators written in Python, whichever memory their tensors are really in.
        "dispatch_key": "CompositeExplicitAutograd",
        "set_device": classmethod(
            lambda cls, device: getattr(torch, device_type).set_device(device)
        ),
        "import_kernels": classmethod(_import_kernels),
        "support_hybrid_kv_cache": _answer(True),
        "is_pin_memory_available": _answer(True),
        "device_count": _answer(8),
        "get_device_capability": _answer(None),
        "get_device_name": _answer("kvconform"),
        "get_device_total_memory": _answer(1 << 36),
    }
    return type("KVConformPlatform", (Platform,), members)()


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


def _is_a_connectors(module: str) -> bool:
    if module.startswith(_CONNECTORS):
        return module.removeprefix(_CONNECTORS) not in ("base", "metrics")
    return module.startswith(_OFFLOADERS) or module.partition(".")[0] in source.own_packages


@functools.cache
def install() -> str:
    """Call before anything else imports vLLM. Returns the release's version."""
    if importlib.util.find_spec("vllm") is None:
        raise UsageError(
            "vLLM is not installed; choose a release with --vllm, such as --vllm 0.35.0"
        )
    # A fetched release has no bytecode, and compiling it again would triple every start.
    sys.dont_write_bytecode = False
    os.environ.setdefault("VLLM_CUDART_SO_PATH", "libcudart.so")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")  # an engine starts for each example
    coverage.measure(_is_a_connectors)
    import vllm.platforms

    # A failing step would log the whole configuration.
    logging.getLogger("vllm.logging_utils.dump_input").disabled = True
    vllm.platforms._current_platform = _platform("npu" if hasattr(torch, "npu") else "cuda")
    kernels = {"triton": package.triton, "tl": package.triton.language}
    _triton_utils().update(kernels if package.is_installed() else {}, HAS_TRITON=False)
    ranks.install()
    flashinfer.install()
    hf3fs.install()
    source.look_through("vllm._custom_ops")
    source.look_through("vllm.v1.kv_offload.cpu.swap_blocks_triton")
    return str(vllm.__version__)
