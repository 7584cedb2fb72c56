"""Who is let in: tokens, TLS, and what a part needs before it may listen. Standard library only.

A renewed token or certificate is taken up without a restart. No message here quotes a token.
"""

import hashlib
import hmac
import ipaddress
import json
import logging
import re
import ssl
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

from laggard.errors import LaggardError
from laggard.runtime.config.settings import Settings

MAX_FILE_BYTES = 1 << 20

Value = TypeVar("Value")

log = logging.getLogger(__name__)
MAX_TOKEN_CHARS = 1024
MAX_TOKENS = 64
Role = Literal["write", "read"]
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----", re.ASCII)
_ROLES: dict[str, tuple[Role, ...]] = {"collector": ("write", "read"), "dashboard": ("read",)}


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


def how_to_give(role: Role) -> str:
    return f"--{role}-token-file or LAGGARD_{role.upper()}_TOKEN"


class Tokens:
    """Those of one role, one a line. A server takes any of them and a client sends the first, so they can overlap."""

    def __init__(self, role: Role, settings: Settings) -> None:
        self._role = role
        self._text: str = getattr(settings, f"{role}_token")
        self._path: str = getattr(settings, f"{role}_token_file")
        self.are_set = bool(self._text or self._path)
        self._watched = Watched(self._read, self._path)

    def current(self) -> list[str]:
        return self._watched.get() if self.are_set else []

    def hold(self, offered: str) -> bool:
        """Hashes are compared, and all of them, so the time taken tells neither a token's length nor its start."""
        offered_hash = _hash(offered)
        return sum(hmac.compare_digest(offered_hash, _hash(token)) for token in self.current()) > 0

    def _read(self) -> list[str]:
        flag = f"--{self._role}-token-file"
        text = read_text(self._path, flag) if self._path else self._text.removeprefix("\ufeff")
        where = f"{flag} {self._path}" if self._path else f"the {self._role} token"
        tokens = [token for line in text.splitlines() if (token := line.strip())]
        if not tokens:
            raise LaggardError(f"{where} is empty; make a token with `openssl rand -hex 32`")
        if len(tokens) > MAX_TOKENS or not all(re.fullmatch(f"[!-~]{{1,{MAX_TOKEN_CHARS}}}", each) for each in tokens):
            raise LaggardError(
                f"{where} holds something else than tokens; give up to {MAX_TOKENS}, one a line, "
                f"each of up to {MAX_TOKEN_CHARS:,} ASCII characters without spaces"
            )
        return tokens


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()


class Denial(NamedTuple):
    known: bool  # The token is good, but for the other role.
    reason: str


class Keys:
    """Both roles. One that has no token is open."""

    def __init__(self, settings: Settings) -> None:
        self.of: dict[Role, Tokens] = {"write": Tokens("write", settings), "read": Tokens("read", settings)}

    def check(self) -> None:
        if set(self.of["write"].current()) & set(self.of["read"].current()):
            raise LaggardError("the write and read tokens are equal, so every agent could read; give each its own")

    def deny(self, role: Role, authorization: str) -> Denial | None:
        if not self.of[role].are_set:
            return None
        other: Role = "read" if role == "write" else "write"
        scheme, _, offered = authorization.strip().partition(" ")
        if scheme.lower() != "bearer" or not (offered := offered.strip()):
            return Denial(False, f"the collector wants its {role} token, as `Authorization: Bearer TOKEN`")
        own, others = self.of[role].hold(offered), self.of[other].hold(offered)
        if own and others:  # The files have changed since the start.
            return Denial(True, "the collector has that token for both writing and reading, so it serves neither")
        if others:
            return Denial(True, f"that is the collector's {other} token, and this needs its {role} token")
        return None if own else Denial(False, f"that is not the collector's {role} token")


class Identity(NamedTuple):
    context: ssl.SSLContext
    chain: bytes  # PEM, for gRPC.
    key: bytes


def server_identity(settings: Settings) -> Watched[Identity] | None:
    """None without TLS."""
    cert, key = settings.tls_cert, settings.tls_key
    if not (cert or key):
        return None
    if not (cert and key):
        raise LaggardError("TLS needs a certificate and its key; give both --tls-cert and --tls-key")
    identity = Watched(partial(_identity, cert, key), cert, key)
    identity.get()
    return identity


def client_context(authority: str, own_cert: str = "") -> Watched[ssl.SSLContext]:
    """`own_cert` is for the collector on this host, whose certificate seldom names the address that it is called at."""
    return Watched(partial(_trusting, authority, own_cert), authority, own_cert)


def _identity(cert: str, key: str) -> Identity:
    def no_password() -> bytes:  # OpenSSL would ask on the terminal.
        raise LaggardError(f"--tls-key {key} has a passphrase; remove it with `openssl pkey`")

    chain, secret = _certificates(cert, "--tls-cert"), read_text(key, "--tls-key")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, no_password)
    except OSError as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise LaggardError(
                f"--tls-key {key} is not the key of the first certificate in {cert}; give a matching pair"
            ) from None
        if reason:
            raise LaggardError(f"--tls-cert {cert} is refused by OpenSSL ({reason}); have it issued anew") from None
        raise LaggardError(f"--tls-key {key} holds no private key; give a PEM file with BEGIN PRIVATE KEY") from None
    return Identity(context, "\n".join([*chain, ""]).encode(), secret.encode())


def _trusting(authority: str, own_cert: str) -> ssl.SSLContext:
    trusted = _certificates(authority, "--tls-ca") if authority else []
    trusted += _certificates(own_cert, "--tls-cert")[:1] if own_cert else []
    context = ssl.create_default_context(cadata="\n".join(trusted) or None)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # What is trusted need not be a root.
    context.check_hostname = not own_cert
    return context


def _certificates(path: str, flag: str) -> list[str]:
    found = _CERTIFICATE.findall(read_text(path, flag))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata="\n".join(found))
    except (ValueError, ssl.SSLError):
        raise LaggardError(f"{flag} {path} holds no certificate; give a PEM file with BEGIN CERTIFICATE") from None
    return found


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_part(part: str, settings: Settings) -> None:
    """Raises if the collector, the dashboard or the proxy must not listen with these settings."""
    guarded = not is_loopback(settings.host) and not settings.allow_anonymous
    opened = f"--host {settings.host} opens the {part} to other machines"
    if part == "proxy":
        # Its callers' Authorization header is the upstream's, so it can ask for no token of its own.
        if guarded:
            raise LaggardError(
                f"{opened}, and only its upstream can check their keys; give --allow-anonymous if it does"
            )
        return
    keys = Keys(settings)
    missing = [role for role in _ROLES[part] if not keys.of[role].current()]
    if guarded and missing:
        wanted = " and ".join(f"a {role} token ({how_to_give(role)})" for role in missing)
        raise LaggardError(f"{opened}; give it {wanted}, or --allow-anonymous to let anyone in")
    if part == "collector":
        keys.check()
    server_identity(settings)


def answers_to(settings: Settings, host_header: str, also_url: str = "") -> bool:
    """A web page can point its own name at 127.0.0.1 and then read what answers there, so loopback checks the name."""
    if not is_loopback(settings.host):
        return True
    try:
        parts = urlsplit(f"//{host_header}")
        name, _ = parts.hostname or "", parts.port
    except ValueError:
        return False
    plain = parts.netloc == host_header and "@" not in host_header
    return plain and (is_loopback(name) or name == urlsplit(also_url).hostname)
