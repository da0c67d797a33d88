"""Imports vLLM on a platform that has a device but no kernels, one rank and no network."""

import functools
import importlib.util
import logging
import os
import sys
from typing import Any

import torch

from kvconform import source
from kvconform.errors import UsageError


class _OneRank:
    """Stands in for each of vLLM's process groups."""

    rank = local_rank = rank_in_group = first_rank = last_rank = 0
    world_size = 1
    ranks = (0,)
    is_first_rank = is_last_rank = True

    def barrier(self) -> None:
        pass


def _answer(value: Any) -> Any:
    return classmethod(lambda *args, **kwargs: value)


def _platform() -> Any:
    from vllm.platforms.interface import Platform, PlatformEnum

    members = {
        # As CUDA, importing the engine would probe for compiled kernels.
        "_enum": PlatformEnum.OOT,
        "device_name": "cuda",
        "device_type": "cuda",
        "dispatch_key": "CPU",
        # The offloaders refuse other platforms. The device is available only inside an example,
        # so imports still see none.
        "is_cuda_alike": lambda self: torch.cuda.is_available(),
        "set_device": classmethod(lambda cls, device: torch.cuda.set_device(device)),
        "import_kernels": _answer(None),
        "support_hybrid_kv_cache": _answer(True),
        "is_pin_memory_available": _answer(True),
        "device_count": _answer(1),
        "get_device_capability": _answer(None),
        "get_device_name": _answer("kvconform"),
        "get_device_total_memory": _answer(1 << 36),
    }
    return type("KVConformPlatform", (Platform,), members)()


@functools.cache
def install() -> str:
    """Call before anything else imports vLLM. Returns the release's version."""
    if importlib.util.find_spec("vllm") is None:
        raise UsageError(
            "vLLM is not installed; choose a release with --vllm, such as --vllm 0.35.0"
        )
    # A fetched release has no bytecode, and compiling it again would triple every start.
    sys.dont_write_bytecode = False
    os.environ["VLLM_CUDART_SO_PATH"] = "libcudart.so"
    logging.disable(logging.ERROR)  # a failing step would log the whole configuration
    import vllm.platforms

    vllm.platforms._current_platform = _platform()
    from vllm.distributed import parallel_state

    for group in ("_WORLD", "_TP", "_PP", "_DCP", "_PCP"):
        setattr(parallel_state, group, _OneRank())
    source.look_through("vllm._custom_ops")
    return str(vllm.__version__)
