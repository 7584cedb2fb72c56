"""The login, in front of all of Streamlit's routes: pages, downloads, media and the websocket with the data."""

import hashlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from string import Template
from urllib.parse import parse_qs, quote, urlsplit

from cachetools import FIFOCache
from itsdangerous import TimestampSigner
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from laggard.records.colours import BLUE
from laggard.runtime.access import Tokens, answers_to
from laggard.runtime.config.settings import Settings
from laggard.runtime.listening import ConnectionLimiter

_HEALTH = ("/healthz", "/_stcore/health")
_POLICY_VIOLATION = 1008
SESSION_S = 7 * 86_400
MAX_FORM_BYTES = 4096
FREE_GUESSES = 5
GUESS_EVERY_S = 5
MAX_GUESSERS = 10_000
_FORM = "application/x-www-form-urlencoded"
_PAGE = Template(Path(__file__).with_name("login.html").read_text())
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
}


class Guesses:
    """Each address may be wrong a few times, and then only every few seconds."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._forgiven_at = FIFOCache[str, float](MAX_GUESSERS)

    def wait_s(self, address: str) -> int:
        owed_s = self._forgiven_at.get(address, -math.inf) - self._clock()
        return math.ceil(max(0, owed_s - (FREE_GUESSES - 1) * GUESS_EVERY_S))

    def count_wrong(self, address: str) -> None:
        self._forgiven_at[address] = max(self._forgiven_at.get(address, -math.inf), self._clock()) + GUESS_EVERY_S


class Login:
    """The read token is the password, and signs the cookie, so a session lasts no longer than its token."""

    def __init__(self, settings: Settings) -> None:
        self._tokens, self._guesses = Tokens("read", settings), Guesses()
        self._tokens.current()
        self._cookie = f"laggard_{settings.dashboard_port}"  # A host's ports share their cookies.

    def admits(self, call: HTTPConnection) -> bool:
        if not self._tokens.are_set:
            return True
        return _signer(self._tokens.current()).validate(call.cookies.get(self._cookie, ""), SESSION_S)

    async def answer(self, request: Request) -> Response | None:
        """None lets the request through. The form stands in for the page asked for, so a deep link survives it."""
        if self._tokens.are_set and request.method == "POST" and request.headers.get("content-type") == _FORM:
            return await self._try(request)
        return None if self.admits(request) else _form()

    async def _try(self, request: Request) -> Response:
        offered, address = await _password(request), request.client.host if request.client else ""
        # A right guess must wait too, or the answer would tell it from a wrong one at any rate.
        if wait_s := self._guesses.wait_s(address):
            response = _form(f"Too many wrong tries. Wait {wait_s} s, then try again.", 429)
            response.headers["Retry-After"] = str(wait_s)
            return response
        if not self._tokens.hold(offered):
            self._guesses.count_wrong(address)
            return _form("That is not the read token.")
        # Relative, so that it cannot lead to another site, and holds behind a proxy's path prefix.
        page, query = quote(request.scope["path"].rpartition("/")[2]), request.scope["query_string"].decode("latin-1")
        response = RedirectResponse(f"./{page}?{query}" if query else f"./{page}", 303, _HEADERS)
        secure = "https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto"))
        session = _signer([offered]).sign("reader").decode()
        response.set_cookie(self._cookie, session, SESSION_S, secure=secure, httponly=True, samesite="lax")
        return response


def _signer(tokens: list[str]) -> TimestampSigner:
    return TimestampSigner(tokens, salt="laggard dashboard", key_derivation="hmac", digest_method=hashlib.sha256)


async def _password(request: Request) -> str:
    body = b""
    try:
        async for piece in request.stream():
            if len(body := body + piece) > MAX_FORM_BYTES:
                return ""
    except ClientDisconnect:
        return ""
    return parse_qs(body.decode("latin-1")).get("password", [""])[0].strip()


def _form(problem: str = "", status: int = 401) -> Response:
    return HTMLResponse(_PAGE.substitute(problem=problem, blue=BLUE), status, _HEADERS)


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, limiter: ConnectionLimiter) -> None:
        self._app, self._settings, self._limiter = app, settings, limiter
        self._login = Login(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await self._stream(HTTPConnection(scope), receive, send)
        elif answer := await self._own_answer(Request(scope, receive)):
            await answer(scope, receive, send)
        else:
            with self._limiter.serving(scope["client"], scope["server"]):
                await self._app(scope, receive, send)

    async def _own_answer(self, request: Request) -> ASGIApp | None:
        if not self._is_called_by_its_name(request):
            return PlainTextResponse("This dashboard answers only to localhost, and to its --dashboard-url.", 403)
        if request.scope["path"] in _HEALTH:
            return PlainTextResponse("ok", headers={"Cache-Control": "no-cache"})
        return await self._login.answer(request)

    async def _stream(self, call: HTTPConnection, receive: Receive, send: Send) -> None:
        refusal = {"type": "websocket.close", "code": _POLICY_VIOLATION}
        if not (self._is_called_by_its_name(call) and self._is_from_its_own_page(call) and self._login.admits(call)):
            await send(refusal)
            return
        ended = False

        async def receive_while_admitted() -> Message:
            """A page that is left open must not outlive its token."""
            nonlocal ended
            message = await receive()
            if message["type"] != "websocket.receive" or self._login.admits(call):
                return message
            ended = True
            await send(refusal)
            return {"type": "websocket.disconnect", "code": _POLICY_VIOLATION}

        async def send_until_ended(message: Message) -> None:
            if not ended:
                await send(message)

        with self._limiter.serving(call.scope["client"], call.scope["server"]):
            await self._app(call.scope, receive_while_admitted, send_until_ended)

    def _is_called_by_its_name(self, call: HTTPConnection) -> bool:
        return answers_to(self._settings, call.headers.get("host", ""), self._settings.dashboard_url)

    def _is_from_its_own_page(self, call: HTTPConnection) -> bool:
        """Streamlit would take any port of localhost, and a browser sends the cookie from any."""
        origin = call.headers.get("origin")
        own = call.headers.get("host"), urlsplit(self._settings.public_dashboard_url).netloc
        return origin is None or origin.partition("://")[2] in own
