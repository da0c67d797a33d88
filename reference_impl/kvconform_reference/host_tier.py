from dataclasses import dataclass

from kvconform_reference.request import BlockKey


@dataclass(eq=False)
class Entry:
    key: BlockKey
    slot: int
    pins: int = 1
    ready: bool = False


class HostTier:
    """A bounded set of host slots. The least recently used entry that is not pinned goes first."""

    def __init__(self, num_slots: int) -> None:
        self.entries: dict[BlockKey, Entry] = {}  # least recently used first
        self.free_slots = list(range(num_slots))

    def is_ready(self, key: BlockKey) -> bool:
        return key in self.entries and self.entries[key].ready

    def reserve(self, key: BlockKey) -> Entry | None:
        """A pinned entry for a store to fill, or None if every slot is pinned."""
        if not self.free_slots:
            victim = next((entry for entry in self.entries.values() if not entry.pins), None)
            if victim is None:
                return None
            self.forget(victim)
        self.entries[key] = Entry(key, self.free_slots.pop())
        return self.entries[key]

    def touch(self, key: BlockKey) -> None:
        if key in self.entries:
            self.entries[key] = self.entries.pop(key)

    def pin(self, key: BlockKey) -> Entry:
        self.touch(key)
        entry = self.entries[key]
        entry.pins += 1
        return entry

    def unpin(self, entry: Entry) -> None:
        entry.pins -= 1
        if not entry.pins and self.entries.get(entry.key) is not entry:
            self.free_slots.append(entry.slot)

    def forget(self, entry: Entry) -> None:
        """Stop offering an entry. While a copy still uses its slot, the last unpin frees it."""
        if self.entries.get(entry.key) is entry:
            del self.entries[entry.key]
            if not entry.pins:
                self.free_slots.append(entry.slot)
