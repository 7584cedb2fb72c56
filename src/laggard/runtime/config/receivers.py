"""Where alerts go. A receiver's URL may be its secret, so only its host is ever shown."""

import base64
import hashlib
from dataclasses import dataclass, field
from typing import Literal, get_args
from urllib.parse import urlsplit

from laggard.errors import LaggardError

Kind = Literal["webhook", "slack", "alertmanager"]
ALERTMANAGER_PATH = "/api/v2/alerts"
SECRET_PREFIX = "whsec_"
MIN_SECRET_BYTES = 16


@dataclass(frozen=True)
class Receiver:
    kind: Kind
    url: str = field(repr=False)

    @property
    def name(self) -> str:
        return f"{self.kind} at {urlsplit(self.url).netloc.rpartition('@')[2]}"

    @property
    def key(self) -> str:
        return hashlib.sha256(f"{self.kind} {self.url}".encode()).hexdigest()[:16]


def parse_receiver(text: str, where: str = "--webhook") -> Receiver:
    prefix, plus, rest = text.strip().partition("+")
    kind = next((kind for kind in get_args(Kind) if plus and kind == prefix.lower()), None)
    url = rest if kind else text.strip()
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.port != 0 and bool((parts.hostname or "").encode("idna"))
    except ValueError:
        valid = False
    if not valid or not url.isascii() or not url.isprintable() or " " in url:
        raise LaggardError(
            f"{where} is not an HTTP URL; write it like https://example.com/hook, "
            "slack+https://hooks.slack.com/services/… or alertmanager+http://127.0.0.1:9093"
        )
    path = parts.path.rstrip("/")
    if kind == "alertmanager" or (not kind and path.endswith(ALERTMANAGER_PATH)):
        path = path.removesuffix(ALERTMANAGER_PATH) + ALERTMANAGER_PATH
        return Receiver("alertmanager", parts._replace(path=path).geturl())
    return Receiver(kind or ("slack" if parts.hostname == "hooks.slack.com" else "webhook"), url)


def parse_secret(text: str, where: str) -> bytes:
    digits = text.strip().removeprefix(SECRET_PREFIX).rstrip("=")
    try:
        key = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < MIN_SECRET_BYTES:
        raise LaggardError(f"{where} is not a signing secret; make one with: echo whsec_$(openssl rand -base64 32)")
    return key
