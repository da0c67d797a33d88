"""Finds the `vllm serve` commands in a piece of a shell script. Nothing in it is run."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from kvconform.core.redaction import is_a_secrets_name, without_secrets
from kvconform.core.setups import Strict

MAX_LINES = 2
_MAX_CHARACTERS = 1 << 16
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*+\)|`[^`]*`"
_PART = rf"""'[^']*'|"(?:[^"\\]|\\.)*+"|\\\S|\\ (?![^\S\n]*\n)|{_SUBSTITUTION}|[^\s'";&|<>\\]"""
_TOKEN = re.compile(
    r"(?P<skipped>[^\S\n]+|\\[^\S\n]*(?:\n|\Z)|#[^\n]*|\d*(?:&>>?|>>?|<)&?[^\S\n]*[^\s;&|]+)"
    r"|(?P<end>[\n;&|]+)"
    rf"|(?P<word>(?:{_PART})++)"
    r"|(?P<stray>.)",
    re.DOTALL,
)
_QUOTED_OR_NOT = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*+)"|((?:\\.|[^'"])++)""", re.DOTALL)
_EXPANSION = re.compile(
    rf"\\(?P<escaped>.)|(?P<command>{_SUBSTITUTION})|\$(?P<all>[@*])"
    r"|\$(?P<bare>\w+)|\$\{(?P<name>\w+)(?::?[-=](?P<default>[^}]*))?\}",
    re.DOTALL,
)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


class ServeLine(Strict):
    env: dict[str, str]
    words: tuple[str, ...]
    """Those that follow `vllm serve`."""
    folder: Path | None = None
    """Of the settings file that has the line. Its paths are relative to that."""

    def without_credentials(self) -> str:
        """The line without the server's own keys. It keeps the connector's, which a run needs."""
        words, is_a_secrets_value = [], False
        for word in self.words:
            if word.startswith("-"):
                is_a_secrets_value = bool(re.match(r"--(api[-_]key|hf[-_]token)", word))
            words += [] if is_a_secrets_value else [word]
        env = (f"{k}={shlex.quote(v)}" for k, v in self.env.items() if not is_a_secrets_name(k))
        return " ".join([*env, shlex.join(["vllm", "serve", *words])])

    def without_secrets(self) -> str:
        """As `without_credentials`, and with each secret that is left replaced."""
        words, flag = [], ""
        for word in self.words:
            start, value = "", word
            if word.startswith("-"):
                flag, equals, value = word.partition("=")
                start = flag + equals
            words.append(start + _value_without_secrets(flag, value))
        changes = {"env": without_secrets(self.env), "words": words}
        return self.model_copy(update=changes).without_credentials()


def _value_without_secrets(flag: str, text: str) -> str:
    """A flag may name a key of a JSON argument, as in `--kv-transfer-config.KEY`."""
    key = flag.rpartition(".")[2] if "." in flag else ""
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    clean = without_secrets(value, key)
    return text if clean == value else clean if isinstance(clean, str) else json.dumps(clean)


class _Unknown(ValueError):
    """A value that only running the script would give."""


def _expanded(text: str, variables: Mapping[str, str], is_quoted: bool) -> str:
    def value(match: re.Match[str]) -> str:
        if escaped := match["escaped"]:
            return match[0] if is_quoted and escaped not in '$`"\\\n' else escaped.strip("\n")
        if match["command"]:
            raise _Unknown(f"kvconform does not run {match[0]}; put its value in the line")
        name = match["bare"] or match["name"]
        if name and name not in variables and match["default"] is None:
            raise _Unknown(f"the variable {name} is not set; set it, or put its value in the line")
        return variables.get(name) or _expanded(match["default"] or "", variables, is_quoted)

    return _EXPANSION.sub(value, text)


def _values_of(word: str, variables: Mapping[str, str]) -> list[str]:
    value = "".join(
        single + _expanded(double, variables, True) + _expanded(bare, variables, False)
        for single, double, bare in _QUOTED_OR_NOT.findall(word)
    )
    if re.fullmatch(r'\$(\w+|\{[^}]*\}|[@*])|"\$@"', word):  # it may hold several words, or none
        return value.split()
    return [os.path.expanduser(value) if word.startswith("~") else value]  # noqa: PTH111


def _commands(text: str) -> Iterator[list[str]]:
    words: list[str] = []
    for token in _TOKEN.finditer(f"{text}\n"):
        if token["stray"]:
            raise ValueError(f"a {token[0]} is not closed, or is out of place")
        words += [token["word"]] if token["word"] else []
        if token["end"] and words:
            yield words
            words = []


def _start_of_arguments(words: list[str]) -> int | None:
    for index, word in enumerate(words):
        if Path(word).name == "vllm" and words[index + 1 : index + 2] == ["serve"]:
            return index + 2
        if re.fullmatch(r"vllm\.entrypoints\.[\w.]*api_server", word):
            return index + 1
    return None


def parse(text: str) -> Iterator[ServeLine]:
    """Finds the `vllm serve` lines in a script, each with the variables that are set for it."""
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"longer than the limit of {_MAX_CHARACTERS} characters")
    variables, exported, has_one = dict(os.environ), dict[str, str](), False
    for words in _commands(text.replace("\r\n", "\n")):
        if words[0].startswith("-"):
            raise ValueError(f"a line begins with {words[0]}; end the line before it with a \\")
        start, assigned = _start_of_arguments(words), dict[str, str]()
        for word in filter(_ASSIGNMENT.match, words[:start]):
            name, _, value = word.partition("=")
            try:
                assigned[name] = " ".join(_values_of(value, variables | assigned))
            except _Unknown:  # it matters only if the line uses it
                variables.pop(name, None)
        if start is not None:
            values = (value for word in words[start:] for value in _values_of(word, variables))
            yield ServeLine(env=exported | assigned, words=tuple(values))
            has_one = True
        elif words[0] == "export":
            variables |= assigned
            exported |= {k: variables[k] for k in (*assigned, *words[1:]) if k in variables}
        elif all(map(_ASSIGNMENT.match, words)):
            variables |= assigned
    if not has_one:
        raise ValueError("it has no `vllm serve` command")
