"""A prefill engine and one or two decode engines, behind a proxy."""

from kvconform.core.setups import EngineSetup
from kvconform.protocols import Bench, Output, Prompt, Side
from kvconform_adapters.vllm.engine_group import EngineGroup, EngineMaker
from kvconform_adapters.vllm.pair.proxy import Conventions, Proxy
from kvconform_adapters.vllm.worker import Placement


def _on_its_ranks(setup: EngineSetup, has_one: bool) -> tuple[EngineSetup, int]:
    """An engine's set-up, and how many of the other engine's ranks each of its own stands for."""
    own = setup.on_one_rank if has_one else setup
    return own, own.kv_heads // setup.kv_heads


class PrefillDecode(EngineGroup):
    def __init__(
        self, make: EngineMaker, setup: EngineSetup, bench: Bench, conventions: Conventions
    ) -> None:
        prefill, tp_ratio = _on_its_ranks(setup.of_the_prefill_engine, setup.single_prefiller)
        self._prefill = make(prefill, "kv_producer", Placement(tp_ratio=tp_ratio))
        decode, tp_ratio = _on_its_ranks(setup, setup.single_decoder)
        blocks = max(prefill.device_blocks, decode.device_blocks)
        self._decoders = [
            make(decode, "kv_consumer", Placement(n * setup.ranks, n * blocks, tp_ratio))
            for n in range(1, 1 + setup.decoders)
        ]
        self.engines = [self._prefill, *self._decoders]
        self._proxy = Proxy(self._prefill, self._decoders, setup, bench, conventions)
        self.retry = self._proxy.retry
        self.stalled: Side | None = None

    def submit(self, prompt: Prompt) -> None:
        self._proxy.submit(prompt)

    def abort(self, request: str, error: bool) -> None:
        self._proxy.abort(request, error)

    def step(self, aborting: str | None = None) -> list[Output]:
        on_prefill, on_decode = self._proxy.ids_of(aborting) if aborting else (None, None)
        outputs = []
        if self._prefill.has_work() and self.stalled != "prefill":
            for output in self._prefill.step(on_prefill):
                outputs += self._proxy.take_from_prefill(output)
        for decoder in self._decoders:
            if decoder.has_work() and self.stalled != "decode":
                for output in decoder.step(on_decode):
                    outputs += self._proxy.take_from_decode(output)
        return outputs
