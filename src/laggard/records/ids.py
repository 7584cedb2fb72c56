"""How different sources name one call, and the hashes that Python and the store's SQL must agree on."""

import re
import zlib
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from laggard.errors import LaggardError
from laggard.records.cleaning import clean_field
from laggard.records.rows import Request

ID_PREFIX = re.compile(r"^(chatcmpl|cmpl|embd)-")  # vLLM puts it before the client's X-Request-Id.
MADE_UP_ID = re.compile(r"(proxy|http)-[0-9a-f]{16}|[0-9a-f]{8}-[0-9]+")
_TRACE_ID = re.compile(r"(?:[0-9a-f]{2}-)?([0-9a-f]{32})(?:-[0-9a-f]{16}-[0-9a-f]{2})?")  # Alone, or in a traceparent.
MIN_START_CHARS = 4
MAX_MATCHES = 20
NOT_FOUND = "no request has that id, X-Request-Id or trace id, or an id that starts so"
Match = Literal["id", "header", "trace", "start"]  # The best first.


def shared_id(request: Request) -> str:
    return ID_PREFIX.sub("", request.id)


def has_real_id(request: Request) -> bool:
    """Whether another source can know it by that id."""
    return not MADE_UP_ID.fullmatch(request.id) and request.id not in request.span_ids


class Sought(NamedTuple):
    """What a person gave to find a request by."""

    ids: tuple[str, ...]  # As it would be stored, and as it was given.
    trace_id: str
    start: str  # Empty if it is too short to tell requests apart.
    ending: str = ""  # With `start`, of an id that was shortened in its middle.

    @classmethod
    def of(cls, text: str) -> "Sought":
        trace = _TRACE_ID.fullmatch(text.strip().lower())
        start, _, ending = text.strip().replace("...", "…").partition("…")  # As a report shortens it.
        is_long = len(ID_PREFIX.sub("", start) + ending) >= MIN_START_CHARS
        ids = dict.fromkeys((clean_field("id", text), text, text.strip()))
        return cls(tuple(ids), trace[1] if trace else "", start if is_long else "", ending)

    def match(self, request: Request) -> Match | None:
        # A culprit on a prefill replica goes by the id of its leg there.
        if request.id in self.ids or (request.prefill_id and request.prefill_id in self.ids):
            return "id"
        if shared_id(request) in self.ids:
            return "header"
        if self.trace_id and request.trace_id == self.trace_id:
            return "trace"
        names = request.id, shared_id(request), request.trace_id
        fits = (name.startswith(self.start) and name.endswith(self.ending) for name in names)
        return "start" if self.start and any(fits) else None

    def best(self, requests: Iterable[Request]) -> list[Request]:
        """Those with the best kind of match, the latest first. A request's end replaces what was seen while it ran."""
        found: dict[Match | None, dict[tuple[str, int], Request]] = {}
        for request in sorted(filter(self.match, requests), key=lambda each: (each.outcome == "running", -each.end_ns)):
            found.setdefault(self.match(request), {}).setdefault((request.id, request.start_ns), request)
        return next((list(found[kind].values())[: MAX_MATCHES + 1] for kind in get_args(Match) if kind in found), [])


def check_unambiguous(text: str, by: Match | None, ids: Iterable[str]) -> None:
    """The start of an id names a request only if no other id starts so."""
    if by == "start" and len(names := list(dict.fromkeys(ids))) > 1:
        listed = ", ".join(name[:80] for name in names[:3])
        raise LaggardError(f"several requests match {text[:80]!r}, such as {listed}; give more of the id")


def checksum(name: str) -> int:
    """As ClickHouse's CRC32. The store finds a call's rows by these, which are shorter than ids."""
    return zlib.crc32(name.encode())


_MASK = 2**64 - 1


def int_hash64(number: int) -> int:
    """As ClickHouse's `intHash64`, so that files and the store pick the same rows for a sample."""
    number ^= 0x4CF2D2BAAE6DA887
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        number = (number ^ number >> 33) * factor & _MASK
    return number ^ number >> 33
