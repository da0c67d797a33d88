"""Counts what a connector's own objects hold, without knowing the connector."""

import functools
import inspect
import re
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any

from kvconform.trace import Census

_CONTAINERS = (dict, list, set, deque, tuple, frozenset)
# A table of slots that was made at start-up may be this long, and is not walked.
_MOST_ENTRIES_WALKED = 4096


def _attributes(thing: Any) -> dict[str, Any]:
    slots = (name for cls in type(thing).__mro__ for name in getattr(cls, "__slots__", ()))
    return {name: getattr(thing, name, None) for name in slots} | getattr(thing, "__dict__", {})


def _is_a_statistic(key: Any) -> bool:
    """A count under a word, such as "aborted", is meant to grow. A hash has digits."""
    return isinstance(key, str) and key.replace("_", "").isalpha()


@functools.cache
def _limited_in(module: str) -> set[str]:
    """The containers whose length that module's code compares with something, as a limit does."""
    try:
        text = inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):
        return set()
    return set(re.findall(r"len\((?:\w+\.)*(\w+)\) *(?:[<>]=?|==) *(?![01]\b)\w", text))


def take(roots: Iterable[Any], is_own: Callable[[str], bool]) -> Census:
    """Follows attributes and entries into the objects whose modules `is_own`, and the globals of
    those modules. Any other object, such as a request, counts only as an entry."""
    entries, counts, seen = Counter[str](), Counter[str](), set[int]()
    unvisited: list[tuple[Any, str, bool]] = [(root, "", False) for root in roots]
    while unvisited:
        thing, path, is_an_entry = unvisited.pop()
        if type(thing) is int:
            counts[path] += thing * is_an_entry
        elif id(thing) in seen:
            continue
        elif isinstance(thing, _CONTAINERS):
            seen.add(id(thing))
            entries[path] += 0 if getattr(thing, "maxlen", None) else len(thing)
            if len(thing) <= _MOST_ENTRIES_WALKED:
                items = thing.items() if isinstance(thing, dict) else enumerate(thing)
                unvisited += [(value, path, not _is_a_statistic(key)) for key, value in items]
        elif is_own(module := type(thing).__module__):
            seen.add(id(thing))
            owner = type(thing).__name__
            limited = set[str]().union(*(_limited_in(c.__module__) for c in type(thing).__mro__))
            unvisited += [
                (value, f"{owner}.{name}", is_an_entry)
                for name, value in _attributes(thing).items()
                if name not in limited
            ]
            if module in sys.modules and id(names := vars(sys.modules[module])) not in seen:
                seen.add(id(names))
                unvisited += [
                    (value, f"{module}.{name}", False)
                    for name, value in names.items()
                    if isinstance(value, _CONTAINERS) and not name.startswith("__")
                    if name not in _limited_in(module)
                ]
    return Census(entries, counts)
