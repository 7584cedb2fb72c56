"""A value made from files, and made again when they change."""

import json
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from laggard.errors import LaggardError

MAX_FILE_BYTES = 1 << 20

Value = TypeVar("Value")

log = logging.getLogger(__name__)


class Watched(Generic[Value]):
    def __init__(self, make: Callable[[], Value], *paths: str) -> None:
        self._make, self._paths = make, [Path(path) for path in paths if path]
        self._lock = threading.Lock()
        self._value: Value | None = None
        self._seen: list[tuple[int, ...]] = []

    def get(self) -> Value:
        """Raises until there is a good value. After that, a file caught half written leaves the last one in force."""
        with self._lock:
            stamps = list(map(_stamp, self._paths))
            if self._value is None:
                self._value = self._make()
            elif stamps != self._seen:
                try:
                    self._value = self._make()
                except LaggardError as error:
                    log.warning("going on with what was read before: %s", error)
            self._seen = stamps
            return self._value


def _stamp(path: Path) -> tuple[int, ...]:
    """Of the link's target, since Kubernetes updates a Secret by swapping a link. A pipe can be read only once."""
    try:
        status = path.stat()
        return (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) if path.is_file() else ()
    except (OSError, ValueError):
        return ()


def read_text(path: str, flag: str) -> str:
    """As editors and shells save it: UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        with Path(path).open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        # What does not look like a path may be the secret itself, given in its place.
        shown = f" {path}" if _is_in_a_folder(path) else ""
        reason = getattr(error, "strerror", "not a path")
        raise LaggardError(f"{flag}{shown} cannot be read ({reason}); give the path of a readable file") from None
    if len(raw) > MAX_FILE_BYTES:
        raise LaggardError(f"{flag} {path} is over {MAX_FILE_BYTES >> 20} MiB; check the path")
    return raw.decode(json.detect_encoding(raw), "replace")


def _is_in_a_folder(path: str) -> bool:
    try:
        return bool(Path(path).parent.name) and Path(path).parent.is_dir()
    except OSError:
        return False
