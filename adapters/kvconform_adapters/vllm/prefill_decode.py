"""A prefill engine and a decode engine, with the proxy that passes each request between them."""

from kvconform import trace
from kvconform.core.setups import EngineSetup
from kvconform.model.fingerprints import Text
from kvconform.protocols import Bench, Output, Prompt, Side
from kvconform_adapters.vllm.engine_group import EngineGroup, EngineMaker
from kvconform_adapters.vllm.worker import Placement

# What vLLM's example proxies send.
_TO_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}


def _pairing(prompt: Prompt) -> dict[str, str]:
    """The proxy gives both engines this, by which a connector that pushes matches the requests."""
    return {"transfer_id": prompt.request}


def _on_its_ranks(setup: EngineSetup, has_one: bool) -> tuple[EngineSetup, int]:
    """An engine with one rank holds there the heads of all the ranks of the other engine."""
    tp_ratio = setup.ranks if has_one and not setup.mla else 1
    keys = {"ranks": 1 if has_one else setup.ranks, "kv_heads": setup.kv_heads * tp_ratio}
    return setup.model_copy(update=keys), tp_ratio


class PrefillDecode(EngineGroup):
    def __init__(self, make: EngineMaker, setup: EngineSetup, bench: Bench, lease: float) -> None:
        self._bench, self._lease = bench, lease
        changes = setup.prefill_engine.model_dump(exclude_none=True) if setup.prefill_engine else {}
        prefill, tp_ratio = _on_its_ranks(setup.model_copy(update=changes), setup.single_prefiller)
        self._prefill = make(prefill, "kv_producer", Placement(tp_ratio=tp_ratio))
        decode, tp_ratio = _on_its_ranks(setup, setup.single_decoder)
        self._decode = make(
            decode, "kv_consumer", Placement(setup.ranks, setup.device_blocks, tp_ratio)
        )
        self.engines = [self._prefill, self._decode]
        self._prefilling: dict[str, Prompt] = {}
        self._lost: set[str] = set()
        self.stalled: Side | None = None

    def submit(self, prompt: Prompt) -> None:
        name = prompt.request + trace.ON_PREFILL
        own = self._bench.model.texts[prompt.request]
        text = Text(name, own.tokens, own.tenant, nonce=self._bench.model.nonce)
        self._bench.model.add_text(text)
        self._bench.trace.emit(trace.Submitted(name, text, len(prompt.tokens), 1, False))
        self._prefilling[name] = prompt
        first = prompt._replace(request=name, max_tokens=1, stop_token=None)
        self._prefill.submit(first, _TO_PREFILL | _pairing(prompt))

    def step(self, aborting: str | None = None) -> list[Output]:
        outputs = []
        if self._prefill.has_work() and self.stalled != "prefill":
            for output in self._prefill.step(aborting and aborting + trace.ON_PREFILL):
                outputs += self._hand_over(output.request) if output.finished else []
        if self._decode.has_work() and self.stalled != "decode":
            outputs += self._decode.step(aborting)
        return outputs

    def _hand_over(self, name: str) -> list[Output]:
        prompt, parameters = (
            self._prefilling.pop(name, None),
            self._prefill.hand_offs.pop(name, None),
        )
        if prompt and parameters and name not in self._lost:
            self._decode.submit(prompt, parameters | _pairing(prompt))
            return []
        if parameters:
            self._bench.trace.emit(trace.Abandoned(name, self._lease))
        return [Output(name.removesuffix(trace.ON_PREFILL), [], True)]

    def abort(self, request: str, error: bool) -> None:
        """With `error` it is the proxy that fails, so the prefill engine is never told."""
        if error:
            self._lost.add(request + trace.ON_PREFILL)
        elif self._prefilling.pop(request + trace.ON_PREFILL, None):
            self._prefill.abort(request + trace.ON_PREFILL, error)
        self._decode.abort(request, error)
