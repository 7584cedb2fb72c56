"""Which requests are timed."""

import re

from laggard.proxy.content import MAX_HELD_BYTES
from laggard.proxy.heads import RequestHead
from laggard.proxy.timer import Shared, Timer
from laggard.sdk.channel import Channel

# Other APIs have `messages` too, such as those of a thread.
_MODEL_CALL = re.compile(rb"(/completions|/responses|/embeddings|(?:^|/v1)/messages)/?$")


class Calls:
    def __init__(self, channel: Channel, upstream: str, route_header: str = "", tenant_header: str = "") -> None:
        self._shared, self._told_unread = Shared(channel, upstream), ""
        self._route_header, self._tenant_header = route_header.lower().encode(), tenant_header.lower().encode()

    def begin(self, head: RequestHead, upstream_target: bytes, start_ns: int) -> Timer | None:
        if head.method != b"POST" or not self._shared.channel.on:
            return None
        if not (api := _MODEL_CALL.search(upstream_target.partition(b"?")[0])):
            return None
        route = head.text(self._route_header) or head.target.partition(b"?")[0].decode(errors="replace")
        return Timer(self._shared, head, start_ns, route, head.text(self._tenant_header), api[1] == b"/embeddings")

    def tell_unread(self) -> None:
        """Each change is sent to the agent, so call it at a steady rate, not for each request."""
        channel, unread = self._shared.channel, self._shared.unread_calls
        sentence = (
            f"Calls that the proxy forwarded but could not read in full, since it started: {unread:,}. "
            f"It reads JSON up to {MAX_HELD_BYTES >> 20} MiB and event streams, plain or with gzip or deflate."
        )
        if unread and sentence != self._told_unread:
            others = [line for line in channel.facts.get("not_visible", []) if line != self._told_unread]
            channel.describe(not_visible=[*others, sentence])
            self._told_unread = sentence
