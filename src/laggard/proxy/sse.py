"""Cuts a stream of server-sent events, however it was split, into events."""

import codecs

from laggard.proxy.content import Held

_IGNORED = (b"", b"id", b"retry")  # A comment has no field name.

Event = tuple[bytes, bytes]  # Its name and its data.


class EventSplitter:
    """Cuts a stream of server-sent events, however it was split, into events."""

    def __init__(self, held: Held) -> None:
        self.stray_lines = False  # Some lines were no part of an event.
        self._held = held
        self._after_cr = self._after_line = False

    @property
    def between_events(self) -> bool:
        return not (self._held.size or self._after_cr)

    def feed(self, data: bytes) -> list[Event]:
        if not data:
            return []
        if self._after_cr and data[:1] == b"\n":
            data = data[1:]
        self._after_cr = data[-1:] == b"\r"
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if self._after_line and data[:1] == b"\n":
            data = b"\n" + data  # The blank line was split between two reads.
        *blocks, rest = data.split(b"\n\n")
        if blocks and self._held.size:
            blocks[0] = self._held.take() + blocks[0]
        if rest:
            self._held.add(rest)
        if data:
            self._after_line = rest[-1:] == b"\n"
        return [event for block in blocks if (event := self._parse(block))[1]]

    def finish(self) -> Event:
        """What no blank line has ended."""
        return self._parse(self._held.take())

    def _parse(self, block: bytes) -> Event:
        if block.startswith(b"data: ") and b"\n" not in block:
            return b"", block[6:]
        name, data = b"", []
        for line in block.removeprefix(codecs.BOM_UTF8).split(b"\n"):
            field, _, value = line.partition(b":")
            if field == b"data":
                data.append(value.removeprefix(b" "))
            elif field == b"event":
                name = value.strip()
            elif field not in _IGNORED:
                self.stray_lines = True
        return name, b"\n".join(data)
