"""Keeps the secrets of a connector's config out of cases and reports, which people publish."""

import re
from collections.abc import Iterator
from typing import Any

REMOVED = "REMOVED"
_SECRET_KEY = re.compile("(keys?|key_id|token)$|secret|passw|credential", re.IGNORECASE)
_PASSWORD_IN_A_URL = re.compile(r"(?<=://)([^/:@\s]*:)([^/\s]+)(?=@)")
# A shorter one, such as "test", would also match ordinary words in messages.
_SHORTEST_IN_FREE_TEXT = 6
_concealed: set[str] = set()


def is_a_secrets_name(name: str) -> bool:
    return bool(_SECRET_KEY.search(name))


def secrets_in(config: Any, name: str = "") -> Iterator[str]:
    """The texts whose keys are named like secrets, and the passwords in URLs."""
    if isinstance(config, dict):
        for key, value in config.items():
            yield from secrets_in(value, str(key))
    elif isinstance(config, list):
        for value in config:
            yield from secrets_in(value, name)
    elif isinstance(config, str) and config and is_a_secrets_name(name):
        yield config
    elif isinstance(config, str):
        yield from (match[2] for match in _PASSWORD_IN_A_URL.finditer(config))


def without_secrets(config: Any, name: str = "") -> Any:
    if isinstance(config, dict):
        return {key: without_secrets(value, str(key)) for key, value in config.items()}
    if isinstance(config, list):
        return [without_secrets(value, name) for value in config]
    if not (isinstance(config, str) and config):
        return config
    return REMOVED if is_a_secrets_name(name) else _PASSWORD_IN_A_URL.sub(rf"\1{REMOVED}", config)


def conceal(config: Any) -> None:
    """Has `redacted` remove this config's secrets from now on, in this process."""
    _concealed.update(s for s in secrets_in(config) if len(s) >= _SHORTEST_IN_FREE_TEXT)


def redacted(text: str) -> str:
    for secret in sorted(_concealed, key=len, reverse=True):
        text = text.replace(secret, REMOVED)
    return text
