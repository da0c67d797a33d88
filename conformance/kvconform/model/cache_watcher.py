"""Restates what the device says about addresses in terms of KV cache blocks."""

from kvconform.protocols import Bench
from kvconform.trace import NULL_BLOCK, BufferRace, CacheRace, Executed, Loaded, Race, Stored


class CacheWatcher:
    """Drops all that concerns the null block, whose bytes mean nothing."""

    def __init__(self, bench: Bench) -> None:
        self._model, self._trace = bench.model, bench.trace
        self._heeds_races = bench.detects_races

    def on_executed(self, event: Executed) -> None:
        model = self._model
        # For each page, how often its first byte is read. Other bytes may come in other pieces.
        starts: dict[tuple[int, int], int] = {}
        for span in event.reads:
            for address, block in model.pages_in(span):
                starts[address, block] = starts.get((address, block), 0) + (span[0] <= address)
        for (address, block), times in starts.items():
            if block != NULL_BLOCK:
                data = model.peek(address, model.page_bytes_at(address))
                page = model.identify(data, address)
                content = "" if page else model.describe_page(data)
                self._trace.emit(Stored(event.operation, block, page, content, times))
        for span, changed in zip(event.writes, event.changed, strict=True):
            for address, block in model.pages_in(span):
                if block != NULL_BLOCK:
                    self._trace.emit(Loaded(event.operation, block, max(address, span[0]), changed))

    def on_race(self, race: Race) -> None:
        if not self._heeds_races:  # the simulator is standing in for a real device
            return
        page = next(self._model.pages_in((race.address, race.address + 1)), None)
        if page is None:
            self._trace.emit(BufferRace(race.first, race.second, race.on_device, race.reuse))
        elif page[1] != NULL_BLOCK:
            self._trace.emit(CacheRace(race.first, race.second, page[1]))
