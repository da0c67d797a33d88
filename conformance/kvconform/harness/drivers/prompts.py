"""Turns a case's requests into the tokens that the model knows and the engine is given."""

from kvconform.cases.actions import Submit
from kvconform.core.setups import EngineSetup
from kvconform.model.fingerprints import Tenant, Text, own_tokens
from kvconform.protocols import Bench, Prompt


class Prompts:
    def __init__(self, setup: EngineSetup, bench: Bench) -> None:
        self._setup, self._model, self._salt = setup, bench.model, bench.prompt_salt

    def _tokens_of(self, action: Submit, salt: str, known: Text | None) -> list[int]:
        length = self._setup.max_model_len + 1 + self._setup.draft_tokens
        tokens = own_tokens(salt + action.request, length)
        if action.prefix is None:
            return tokens
        base = known.tokens if known else own_tokens(salt + action.prefix, length)
        shared = length if action.shared is None else action.shared
        rejoins = length if action.differs_for is None else shared + action.differs_for
        return base[:shared] + tokens[shared:rejoins] + base[rejoins:]

    def text_of(self, action: Submit) -> Text:
        image = action.image if self._setup.multimodal else None
        name, tenant = action.request, Tenant(action.salt, action.adapter, image)
        known = None if action.prefix is None else self._model.texts.get(action.prefix)
        plain = None
        if self._salt and self._setup.draft_tokens:
            plain = Text(name, self._tokens_of(action, "", known and known.plain), tenant)
        tokens = self._tokens_of(action, self._salt, known)
        return Text(name, tokens, tenant, plain, self._model.nonce)

    def continued(self, old: Text, kept: int, turn: str) -> Text:
        """A session's text, with the new turn's own tokens after the first `kept`."""
        tokens = old.tokens[:kept] + own_tokens(self._salt + turn, len(old.tokens))[kept:]
        return Text(old.owner, tokens, old.tenant, nonce=self._model.nonce)

    def prompt(self, action: Submit, text: Text) -> Prompt:
        max_tokens = min(action.max_tokens, self._setup.max_model_len - action.tokens)
        stop_token = text.tokens[action.tokens + max_tokens - 1] if action.stops else None
        return Prompt(
            action.request,
            text.tokens[: action.tokens],
            max_tokens,
            action.priority,
            action.salt,
            action.adapter,
            action.skips_cache,
            stop_token,
            text.tenant.image,
            action.engine % max(self._setup.engines, self._setup.decoders),
            action.streams,
        )
