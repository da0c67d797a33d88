"""vLLM's offloaders of weights as rings."""

import functools
import os
from typing import Any
from unittest import mock

import torch
from vllm.model_executor.model_loader.utils import device_loading_context
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.offloader.base import get_offloader, set_offloader
from vllm.model_executor.offloader.prefetch import PrefetchOffloader
from vllm.model_executor.offloader.uva import UVAOffloader

from kvconform.core.setups import RingSetup
from kvconform.protocols import Bench, Ring, Subject
from kvconform_adapters.devices.memory import seen_from_the_device

CAPABILITIES = ("processed-weights", "failed-forward", "weight-reload", "graphs")


def _load_weights(module: torch.nn.Module, name: str, values: torch.Tensor) -> None:
    """vLLM's weight updates end in this copy, and tell the offloader nothing."""
    default_weight_loader(module.get_parameter(name), values)


def _as_vllm_loads_a_model(offloader: Any, modules: list[Any], bench: Bench) -> Ring:
    # Any model that this process builds later would be wrapped by it.
    bench.cleanup.callback(set_offloader, get_offloader())
    set_offloader(offloader)
    ring = Ring(offloader.wrap_modules(module for module in modules))
    for module in modules:
        if module.after_loading != "nothing":
            with device_loading_context(module, bench.device.torch_device):
                module.quant_method.process_weights_after_loading(module)
    offloader.post_init()
    ring.load_weights = _load_weights
    ring.before_a_graph = offloader.sync_prev_onload
    ring.after_the_captured_pass = offloader.join_after_forward
    return ring


def prefetch(
    setup: RingSetup, modules: list[Any], bench: Bench, cls: Any = PrefetchOffloader
) -> Ring:
    offloader = cls(setup.group_size, setup.num_in_group, setup.prefetch_step)
    return _as_vllm_loads_a_model(offloader, modules, bench)


def _uva(setup: RingSetup, modules: list[Any], bench: Bench) -> Ring:
    """It offloads the first bytes of the model, here the share that a ring would."""
    view = functools.partial(seen_from_the_device, device=bench.device.torch_device)
    vars(torch.ops._C)["get_cuda_view_from_cpu_tensor"] = view
    switch = {"VLLM_WEIGHT_OFFLOADING_DISABLE_UVA": str(int(setup.without_uva))}
    bench.cleanup.enter_context(mock.patch.dict(os.environ, switch))
    total = sum(parameter.nbytes for module in modules for parameter in module.parameters())
    offloader = UVAOffloader(total * setup.num_in_group // setup.group_size)
    return _as_vllm_loads_a_model(offloader, modules, bench)


def subject(name: str, version: str) -> Subject:
    is_uva = name == "uva"
    return Subject(
        name=f"vllm:{name}",
        ring=_uva if is_uva else prefetch,
        capabilities=(*CAPABILITIES, "uva") if is_uva else CAPABILITIES,
        vllm_version=version,
    )
