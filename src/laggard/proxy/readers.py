"""Read a request's and a response's body as they go by. What cannot be read is noted in `unread`, never raised."""

import contextlib
import hashlib

from laggard.proxy.content import Allowance, Held, Inflater, Shape, Unreadable, read_json
from laggard.proxy.dialects import Answer, RequestFields, Said
from laggard.proxy.heads import Head
from laggard.proxy.sse import EventSplitter


class _Reader:
    def __init__(self, head: Head, allowance: Allowance) -> None:
        self._inflater, self._held = Inflater(head.tokens(b"content-encoding")), Held(allowance)

    def release(self) -> None:
        self._held.take()


class _DocumentReader(_Reader):
    unread = False

    def _hold(self, payload: bytes) -> None:
        try:
            if not self.unread:
                self._held.add(self._inflater.feed(payload))
        except Unreadable:
            self.unread = True

    def _parse(self, shape: type[Shape]) -> Shape:
        """Without any fields, if it cannot be read."""
        if not self.unread:
            with contextlib.suppress(Unreadable):
                return read_json(self._held.take(), shape)
        self.unread = True
        return shape()


class RequestReader(_DocumentReader):
    def __init__(self, head: Head, allowance: Allowance) -> None:
        super().__init__(head, allowance)
        self.asked, self.hash = RequestFields(), hashlib.sha256()
        self.size, self.whole = 0, False

    def feed(self, payload: bytes, last: bool) -> None:
        self.size, self.whole = self.size + len(payload), last
        self.hash.update(payload)
        self._hold(payload)
        if last:
            self.asked = self._parse(RequestFields)


class JsonResponseReader(_DocumentReader):
    untimed = False

    def __init__(self, head: Head, allowance: Allowance, answer: Answer) -> None:
        super().__init__(head, allowance)
        self._answer = answer

    def feed(self, payload: bytes) -> int:
        self._hold(payload)
        return 0

    def finish(self) -> int:
        self._answer.take(self._parse(Said))
        return 0


class StreamReader(_Reader):
    def __init__(self, head: Head, allowance: Allowance, answer: Answer) -> None:
        super().__init__(head, allowance)
        self._answer, self._events = answer, EventSplitter(self._held)
        self.untimed = False  # An event that may have held output was lost, so later times would mislead.
        self._given_up = self._skipped = self._any_event = False

    @property
    def unread(self) -> bool:
        foreign = self._any_event and not (self._answer.recognised or self._answer.errored)
        return self.untimed or self._skipped or self._events.stray_lines or foreign

    @property
    def between_events(self) -> bool:
        return self._inflater.is_plain and self._events.between_events and not self.untimed

    def feed(self, payload: bytes) -> int:
        """How many events with output it completes."""
        try:
            events = () if self._given_up else self._events.feed(self._inflater.feed(payload))
        except Unreadable:
            self._given_up = self.untimed = True
            return 0
        outputs = 0
        for name, data in events:
            try:
                outputs += self._take(name, data) and not self.untimed
            except Unreadable:
                self._skipped = True
                self.untimed |= data.lstrip().startswith(b"{")
        return outputs

    def finish(self) -> int:
        """Some servers leave out the last blank line. Half an event, though, means that the stream was cut."""
        name, data = self._events.finish()
        with contextlib.suppress(Unreadable):
            return int(bool(data) and self._take(name, data) and not self.untimed)
        return 0

    def _take(self, name: bytes, data: bytes) -> bool:
        if name == b"ping":
            return False
        if data.startswith(b"[DONE]"):
            self._answer.terminated = True
            return False
        self._any_event = True
        self._answer.errored |= name == b"error"
        return name != b"error" and self._answer.take(read_json(data, Said))
