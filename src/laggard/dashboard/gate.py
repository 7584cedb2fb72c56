"""Stands before all of Streamlit's routes: pages, downloads, media and the websocket that carries the data."""

from urllib.parse import urlsplit

from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from laggard.dashboard.login import Login
from laggard.runtime.access.connections import ConnectionLimiter
from laggard.runtime.access.exposure import answers_to
from laggard.runtime.config.settings import Settings

_HEALTH = ("/healthz", "/_stcore/health")
_POLICY_VIOLATION = 1008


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
