"""Claims."""

import errno
import hashlib
import socket
from collections.abc import Collection, Iterator
from itertools import count
from urllib.parse import urlsplit

from laggard.runtime.config.settings import Settings


def numbered(name: str) -> Iterator[str]:
    """The slash is there because no host's name has one, as it may have `-2`."""
    yield name
    yield from (f"{name}/{number}" for number in count(2))


def is_numbered_from(name: str, first: str) -> bool:
    return name == first or name.startswith(f"{first}/")


class NameClaims:
    """Keeps a name from being given out twice on one host, whichever agent or user asks.

    A claim is a socket that is bound to the name in Linux's abstract namespace, and never listens. It needs no file,
    and the kernel frees it when the last process that holds it ends.
    """

    def __init__(self, kind: str, settings: Settings) -> None:
        """Only names that can meet in one store need to differ. A collector's host can be spelled in many ways."""
        collector = urlsplit(settings.collector_url)
        self._scope = f"{kind} {collector.port or collector.scheme}"
        # The agents of one engine share a name on purpose, so then only this agent's own engines need to differ.
        folder = settings.data_dir.stat()  # Its path may be the same in every container.
        self._own_scope = f"{kind} {folder.st_dev}:{folder.st_ino}"
        self._shared_name = settings.replica
        self.held: dict[str, socket.socket] = {}

    def take(self, name: str) -> bool:
        """False if another process holds it."""
        if name in self.held:
            return True
        shared = bool(self._shared_name) and is_numbered_from(name, self._shared_name)
        hashed = hashlib.sha256(f"{self._own_scope if shared else self._scope} {name}".encode()).hexdigest()
        claim = None
        try:
            claim = socket.socket(socket.AF_UNIX)
            claim.bind(f"\0laggard-{hashed[:32]}")
        except OSError as error:
            if claim:
                claim.close()
            return error.errno != errno.EADDRINUSE
        self.held[name] = claim
        return True

    def keep_only(self, names: Collection[str]) -> None:
        for name in self.held.keys() - names:
            self.held.pop(name).close()
