"""The proxy that passes each request from a prefill engine to a decode engine."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvconform import trace
from kvconform.core.setups import EngineSetup
from kvconform.model.fingerprints import Text
from kvconform.protocols import Bench, Output, Prompt
from kvconform_adapters.vllm.engine import VllmEngine

Parameters = dict[str, Any]
"""A request's `kv_transfer_params`."""

# What vLLM's example proxies send.
_TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
_TO_DECODE = {"do_remote_decode": False, "do_remote_prefill": True}
_NO_REMOTE_KV = dict.fromkeys(
    ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")
)


class Conventions(NamedTuple):
    """What a connector asks of its proxy."""

    lease_seconds: float
    """For which an engine keeps the blocks of a finished request."""
    where_to_find: Callable[[Any], Parameters] | None = None
    """Given the prefill engine's config, what a decode engine needs in order to reach it. With
    this, both engines get a request at once, and the prefill engine's answer is not needed."""


@dataclass
class _Attempt:
    """One sending of a client's request."""

    prompt: Prompt
    on_prefill: str
    on_decode: str
    decoder: VllmEngine
    is_answered_to_the_client: bool = True
    goes_on: bool = True

    @property
    def pairing(self) -> Parameters:
        """Both engines get this, by which a connector that pushes matches their requests."""
        return {"transfer_id": self.on_decode}


class _KeptTurn(NamedTuple):
    """A conversation whose KV a decode engine keeps for the next turn."""

    text: Text
    length: int
    parameters: Parameters
    ended_at: float


class Proxy:
    def __init__(
        self,
        prefill: VllmEngine,
        decoders: Sequence[VllmEngine],
        setup: EngineSetup,
        bench: Bench,
        conventions: Conventions,
    ) -> None:
        self._prefill, self._decoders, self._setup = prefill, decoders, setup
        self._bench, self._conventions = bench, conventions
        self._latest: dict[str, _Attempt] = {}
        """For each of the client's requests."""
        self._attempts: dict[str, _Attempt] = {}
        """By their ids on either engine."""
        self._uses_of_ids: Counter[str] = bench.kept.setdefault("uses of request ids", Counter())
        self._kept_turns: list[_KeptTurn] = []

    def ids_of(self, request: str) -> tuple[str, str]:
        return self._latest[request].on_prefill, self._latest[request].on_decode

    def submit(self, prompt: Prompt) -> None:
        external_id = prompt.request
        if self._setup.reused_ids:
            external_id = next(iter(self._uses_of_ids), external_id)
        on_prefill, on_decode = trace.ids_on_a_pair(external_id, self._uses_of_ids[external_id])
        self._uses_of_ids[external_id] += 1
        attempt = _Attempt(prompt, on_prefill, on_decode, self._decoders[prompt.engine])
        self._latest[prompt.request] = attempt
        self._attempts |= {on_prefill: attempt, on_decode: attempt}
        first = prompt._replace(max_tokens=1, stop_token=None)
        parameters = _NO_REMOTE_KV | self._kv_of_the_last_turn(prompt) | _TO_PREFILL
        self._send(self._prefill, on_prefill, first, parameters | attempt.pairing)
        if where_to_find := self._conventions.where_to_find:
            parameters = where_to_find(self._prefill.config) | _TO_DECODE | attempt.pairing
            self._send(attempt.decoder, on_decode, prompt, parameters)

    def retry(self, request: str, keeps_first: bool) -> None:
        first = self._latest[request]
        if not keeps_first:
            self.abort(request, error=False)
        first.is_answered_to_the_client = False
        self.submit(first.prompt._replace(engine=(first.prompt.engine + 1) % len(self._decoders)))

    def abort(self, request: str, error: bool) -> None:
        """With `error` it is the proxy that fails, so the prefill engine is never told."""
        attempt = self._latest[request]
        attempt.goes_on = False
        if not error:
            self._prefill.abort(attempt.on_prefill, error)
        attempt.decoder.abort(attempt.on_decode, error)

    def _send(self, engine: VllmEngine, name: str, prompt: Prompt, parameters: Parameters) -> None:
        model = self._bench.model
        if name != prompt.request:
            own = model.texts[prompt.request]
            model.add_text(text := Text(name, own.tokens, own.tenant, own.plain, model.nonce))
            asks = len(prompt.tokens), prompt.max_tokens, prompt.skips_cache
            self._bench.trace.emit(trace.Submitted(name, text, *asks))
        engine.submit(prompt._replace(request=name), parameters)

    def _kv_of_the_last_turn(self, prompt: Prompt) -> Parameters:
        """A proxy uses what a decode engine has kept once, and only well within its lease."""
        tenant = self._bench.model.texts[prompt.request].tenant
        for turn in reversed(self._kept_turns):
            is_fresh = time.monotonic() < turn.ended_at + self._conventions.lease_seconds / 2
            goes_on = prompt.tokens[:-1][: turn.length] == turn.text.tokens[: turn.length]
            if is_fresh and goes_on and turn.text.tenant == tenant:
                self._kept_turns.remove(turn)
                return turn.parameters
        return {}

    def _for_the_client(self, attempt: _Attempt, output: Output) -> list[Output]:
        is_wanted = attempt.is_answered_to_the_client
        return [output._replace(request=attempt.prompt.request)] if is_wanted else []

    def take_from_prefill(self, output: Output) -> list[Output]:
        attempt = self._attempts[output.request]
        if not output.finished or self._conventions.where_to_find:
            return []
        prompt, parameters = attempt.prompt, self._prefill.hand_offs.pop(output.request, None)
        if not (attempt.goes_on and parameters):
            if parameters:
                lease = self._conventions.lease_seconds
                self._bench.trace.emit(trace.Abandoned(output.request, lease))
            return self._for_the_client(attempt, output._replace(new_tokens=[]))
        # A prefill engine that leaves out the prompt's last token has not sampled the first one.
        first_token = self._bench.model.texts[prompt.request].tokens[len(prompt.tokens) :][:1]
        appends = self._setup.appends_first_token and prompt.max_tokens > 1
        if appends := appends and output.new_tokens == first_token:
            tokens, left = prompt.tokens + first_token, prompt.max_tokens - 1
            prompt = prompt._replace(tokens=tokens, max_tokens=left)
        self._send(attempt.decoder, attempt.on_decode, prompt, parameters | attempt.pairing)
        return self._for_the_client(attempt, output._replace(finished=False)) if appends else []

    def take_from_decode(self, output: Output) -> list[Output]:
        attempt = self._attempts[output.request]
        if parameters := attempt.decoder.hand_offs.pop(output.request, None):
            prompt, text = attempt.prompt, self._bench.model.texts[attempt.prompt.request]
            length = len(prompt.tokens) + prompt.max_tokens
            self._kept_turns.append(_KeptTurn(text, length, parameters, time.monotonic()))
        return self._for_the_client(attempt, output)
