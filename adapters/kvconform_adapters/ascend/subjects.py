"""The subjects `ascend:simple` and `ascend:prefetch`."""

import dataclasses
import functools
import importlib.util
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from kvconform.core.errors import UsageError
from kvconform.core.validation import suggestion
from kvconform.protocols import Ring, Subject
from kvconform_adapters.vllm.subjects import loaded

_KV_POOL = "vllm_ascend.distributed.kv_transfer.kv_pool"


def _keep_the_plugin_off() -> None:
    """As a plugin, vllm-ascend would patch vLLM's models and kernels, which needs all of CANN."""
    os.environ["VLLM_PLUGINS"] = ""


@functools.cache
def register_connectors() -> None:
    """Some of them take the names of vLLM's own connectors and offloading specs."""
    _keep_the_plugin_off()
    from vllm_ascend.distributed.kv_transfer import register_connector

    register_connector()


def _prefetch(version: str) -> Subject:
    from vllm_ascend.model_executor.offloader import prefetch

    from kvconform_adapters.vllm import weights

    cls = getattr(prefetch, "NPUPrefetchOffloader", None) or prefetch.AscendPrefetchOffloader

    def ring(*arguments: Any) -> Ring:
        """It refuses NZ weights unless the engine's config says that no graph is captured."""
        eager = SimpleNamespace(model_config=SimpleNamespace(enforce_eager=True))
        with mock.patch("vllm.config.get_current_vllm_config", lambda: eager):
            return weights.prefetch(*arguments, cls=cls)  # type: ignore[misc]

    capabilities = (*weights.CAPABILITIES, "storage-formats")
    return Subject(name="", ring=ring, capabilities=capabilities, vllm_version=version)


def _simple(version: str) -> Subject:
    import vllm_ascend

    from kvconform_adapters.vllm import connectors, profiles

    if (Path(vllm_ascend.__file__).parent / "simple_kv_offload").is_dir():
        name, profile = "AscendSimpleCPUOffloadConnector", profiles.simple({})
        module = f"{_KV_POOL}.simple_cpu_offload.simple_cpu_offload_connector"
    else:  # its successor: OffloadingConnector with an NPU worker
        native = f"{_KV_POOL}.kv_offload.native"
        name, module = "AscendOffloadingConnector", f"{native}.offloading_connector"
        spec = {"spec_name": "NPUOffloadingSpec", "spec_module_path": f"{native}.npu"}
        importlib.import_module(spec["spec_module_path"])
        plain = profiles.offloading({})
        options = {key: option for key, option in plain.options.items() if key != "disk_tier"}
        profile = dataclasses.replace(plain, options=options, defaults=spec)
    return connectors.connector_subject(
        name, {"kv_connector_module_path": module}, version, lambda extra: profile
    )


def subject(name: str, kv_transfer_config: object = None) -> Subject:
    makers = {"simple": _simple, "prefetch": _prefetch}
    if name not in makers:
        raise UsageError(f"unknown subject ascend:{name}; {suggestion(name, makers)}")
    if not hasattr(torch, "npu"):
        raise UsageError(f"ascend:{name} needs --device sim-npu or --device npu")
    if importlib.util.find_spec("vllm_ascend") is None:
        raise UsageError("vllm-ascend is not installed; choose a release with --vllm VERSION")
    _keep_the_plugin_off()
    return dataclasses.replace(loaded(f"ascend:{name}", makers[name]), name=f"ascend:{name}")
