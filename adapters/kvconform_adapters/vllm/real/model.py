"""The model that vLLM's runner loads."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer

from kvconform.model import Work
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
        worker.bench.model.forward(
            self.batch,
            around_attention=_with_hooks if has_hooks else None,
            layers=worker.layers,
            is_last_rank=worker.rank == worker.setup.workers - 1,
        )
        return _for_the_next_stage(hidden) if worker.rank < worker.setup.sampling_rank else hidden

    def _runner_inputs(self) -> RunnerInputs:
        setup, accepted = self._worker.setup, None
        if setup.has_state and setup.draft_tokens:
            accepted = self._runner.model_state.num_accepted_tokens_gpu
        layers = sorted({layer.group: layer for layer in self._worker.layers}.items())
        groups = [(layer, self.layers[layer.name].metadata) for _, layer in layers]
        return RunnerInputs(self.inputs, groups, accepted)
