"""Keeps secrets out of cases, reports and logs, which people publish."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

REMOVED = "REMOVED"
_SECRETS_NAME = re.compile(
    "key(?!.*prefix$)|token(?!s|iz)|secret|passw|passphrase|credential|auth(?!or)|authoriz",
    re.IGNORECASE,
)
_PASSWORDS_NAME = re.compile("secret|passw", re.IGNORECASE)
"""Under any other name, a number is a size, such as that of `max_keys`."""
_PASSWORD_IN_A_URL = re.compile(r"(?P<before>://[^/:@\s]*:)(?P<secret>[^/\s]+)(?=@)")
_PARAMETER = re.compile(r"(?<![\w-])(?P<before>(?P<name>[\w-]++)=)(?P<secret>[^\s&;]+)")
_SHORTEST_IN_FREE_TEXT = 6
_concealed: set[str] = set()


def is_a_secrets_name(name: str) -> bool:
    return bool(_SECRETS_NAME.search(name))


def _replaced(config: Any, name: str, replace: Callable[[str], str]) -> Any:
    """Replaces each value that is named like a secret, and each secret within a URL or a
    connection string."""

    def within_a_text(match: re.Match[str]) -> str:
        is_secret = is_a_secrets_name(match.groupdict().get("name", "password"))
        return match["before"] + replace(match["secret"]) if is_secret else match[0]

    if isinstance(config, dict):
        return {key: _replaced(value, str(key), replace) for key, value in config.items()}
    if isinstance(config, list):
        return [_replaced(value, name, replace) for value in config]
    if type(config) is int and _PASSWORDS_NAME.search(name):
        return replace(str(config))
    if not (isinstance(config, str) and config):
        return config
    if is_a_secrets_name(name):
        return replace(config)
    return _PARAMETER.sub(within_a_text, _PASSWORD_IN_A_URL.sub(within_a_text, config))


def without_secrets(config: Any, name: str = "") -> Any:
    return _replaced(config, name, lambda secret: REMOVED)


def secrets_in(config: Any) -> set[str]:
    found: set[str] = set()

    def note(secret: str) -> str:
        found.add(secret)
        return secret

    _replaced(config, "", note)
    return found


def conceal(*configs: Any) -> None:
    """Has `redacted` remove the secrets of these configs from now on, in this process."""
    _concealed.update(secrets_in(list(configs)))


def redacted(text: str) -> str:
    for secret in sorted(_concealed, key=len, reverse=True):
        if len(secret) >= _SHORTEST_IN_FREE_TEXT:
            text = text.replace(secret, REMOVED)
        else:  # "test" is also an ordinary word, so it goes only where it stands as a value
            as_a_value = rf"""(['"=]|: ?){re.escape(secret)}(?=['"@&;,}}\s]|$)"""
            text = re.sub(as_a_value, rf"\1{REMOVED}", text)
    return text


def redact_file(path: Path) -> None:
    text = path.read_bytes().decode(errors="surrogateescape")
    if (clean := redacted(text)) != text:
        path.write_bytes(clean.encode(errors="surrogateescape"))
