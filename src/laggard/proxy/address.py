"""The one place that requests go to."""

import re
from urllib.parse import quote, urlsplit

from laggard.errors import LaggardError


class Address:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise LaggardError("--upstream has a password or a query; leave those to the client, which sends its own")
        try:
            self.host = (parts.hostname or "").encode("idna").decode()
        except UnicodeError:
            raise LaggardError("--upstream has no valid host name; write it as http://host:port") from None
        self.tls = parts.scheme == "https"
        self.port = parts.port or (443 if self.tls else 80)
        bracketed = f"[{self.host}]" if ":" in self.host else self.host
        self.name = f"{bracketed}:{self.port}"
        self.host_line = f"Host: {self.name if parts.port else bracketed}".encode()
        self._base = quote(parts.path.rstrip("/"), safe="/%:@!$&'()*+,;=").encode()

    def target(self, asked: bytes) -> bytes:
        """Puts the base path in front, less any end of it that the client has given too, such as `/v1`."""
        if asked == b"*":
            return asked
        for slash in re.finditer(b"/", self._base):
            end = self._base[slash.start() :]
            if asked.startswith(end) and asked[len(end) : len(end) + 1] in (b"", b"/", b"?"):
                return self._base[: slash.start()] + asked
        return self._base + asked
