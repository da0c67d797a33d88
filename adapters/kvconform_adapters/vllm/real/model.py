"""The model that vLLM's runner loads."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer

from kvconform.model import Work
from kvconform.model.cache_layer import CacheLayer
from kvconform.sim.tensors import raw
from kvconform_adapters.vllm import seams
from kvconform_adapters.vllm.real.batches import Batches, RunnerInputs
from kvconform_adapters.vllm.real.layers import Attention
from kvconform_adapters.vllm.worker import Worker


@maybe_transfer_kv_layer  # type: ignore[untyped-decorator]
def _with_hooks(attend: Callable[[], None], layer_name: str) -> None:
    attend()


def _layer_class(is_state: bool) -> type[Attention]:
    if not is_state:
        return Attention
    from kvconform_adapters.vllm.real.state_layer import State

    return State


def _for_the_next_stage(hidden: torch.Tensor) -> Any:
    from vllm.sequence import IntermediateTensors

    return IntermediateTensors({"hidden_states": hidden})


@seams.stand_in
class FingerprintModel(torch.nn.Module):
    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self._worker, specs = worker, worker.layer_specs()
        self.layers: dict[str, Any] = {
            name: _layer_class(cache.group.state)(specs[name], worker.setup, worker.bench.device)
            for name, cache in worker.caches.items()
        }
        worker.config.compilation_config.static_forward_context.update(self.layers)
        self._hidden = self._activations(worker.setup.tokens_in_a_step)
        of_first_group = [n for n, c in worker.caches.items() if c.group is worker.setup.groups[0]]
        has_one = worker.setup.drafter_kv and len(of_first_group) > 1
        self._drafters_layers = of_first_group[-1:] if has_one else []
        self.inputs: Any = None
        self.batch: list[Work] = []
        self.has_run = False
        """Whether the forward pass for `inputs` has been launched."""

    # It has no parameters, and torch's method looks for them each time.
    __setattr__ = object.__setattr__  # type: ignore[assignment]

    def _activations(self, tokens: int) -> torch.Tensor:
        return torch.zeros(tokens, 1, device=self._worker.bench.device.torch_device)

    def follow(self, runner: Any, batches: Batches) -> None:
        """Learn each step's requests from the runner, which tells a real model only tensors."""

        def execute(hook: Callable[..., Any], step: Any, *args: Any, **kwargs: Any) -> Any:
            batches.begin_step(step)
            return hook(step, *args, **kwargs)

        def prepare(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.inputs, self.has_run = hook(*args, **kwargs), False
            return self.inputs

        self._runner, self._batches = runner, batches
        seams.tap(runner, "execute_model", execute)
        seams.tap(runner, "prepare_inputs", prepare)

    def get_mamba_state_copy_func(self) -> Any:
        states = (name for name, cache in self._worker.caches.items() if cache.group.state)
        return self.layers[next(states)].copy_functions()

    def get_mamba_state_copy_funcs(self, kinds: Any) -> Any:
        return dict.fromkeys(kinds, self.get_mamba_state_copy_func())

    def embed_input_ids(self, input_ids: Any) -> None: ...

    def make_empty_intermediate_tensors(self, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        return _for_the_next_stage(self._activations(batch_size))

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states

    def forward(self, *args: Any, has_hooks: bool = True, **kwargs: Any) -> Any:
        worker, self.has_run = self._worker, True
        self.batch = self._batches.batch_for(self._runner_inputs())
        with raw():
            hidden = self._hidden[: self.inputs.num_tokens]
        self._context = get_forward_context() if has_hooks else None
        is_last = worker.rank == worker.setup.workers - 1 and not self._drafters_layers
        self._run([layer for layer in worker.layers if not self._is_the_drafters(layer)], is_last)
        return _for_the_next_stage(hidden) if worker.rank < worker.setup.sampling_rank else hidden

    def _run(self, layers: list[CacheLayer], is_last: bool) -> None:
        hooks = _with_hooks if self._context else None
        self._worker.bench.model.forward(self.batch, None, hooks, layers, is_last)

    def _is_the_drafters(self, layer: CacheLayer) -> bool:
        return layer.name in self._drafters_layers

    def run_the_drafter(self) -> None:
        worker = self._worker
        if layers := list(filter(self._is_the_drafters, worker.layers)):
            with override_forward_context(self._context):
                self._run(layers, worker.rank == worker.setup.workers - 1)

    def _runner_inputs(self) -> RunnerInputs:
        setup, accepted = self._worker.setup, None
        if setup.has_state and setup.draft_tokens:
            accepted = self._runner.model_state.num_accepted_tokens_gpu
        layers = sorted({layer.group: layer for layer in self._worker.layers}.items())
        groups = [(layer, self.layers[layer.name].metadata) for _, layer in layers]
        return RunnerInputs(self.inputs, groups, accepted)
