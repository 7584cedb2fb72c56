"""The tokens for writing and for reading. No message here quotes one."""

import hashlib
import hmac
import re
from typing import Literal, NamedTuple

from laggard.errors import LaggardError
from laggard.runtime.access.watched import Watched, read_text
from laggard.runtime.config.settings import Settings

MAX_TOKEN_CHARS = 1024
MAX_TOKENS = 64

Role = Literal["write", "read"]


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
