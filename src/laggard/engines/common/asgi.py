"""The API server's edge: when a call began, who sent it, and when each chunk left."""

import functools
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any

from laggard.engines.common.calls import Call, current_call
from laggard.engines.common.hooks import Plugin
from laggard.records import wire
from laggard.records.engines import FRONT_END

Message = dict[str, Any]

_INFERENCE_ROUTE = re.compile(
    r"(/inference)?(/v[12])?/(chat/completions(/batch)?|completions|responses|messages|embeddings|embed|pooling"
    r"|classify|score|generative_scoring|chat|rerank|generate|invocations|audio/transcriptions|audio/translations"
    r"|decisions|systemone|encode|vertex_generate)$"
)
_ERRORS = (b'data: {"error"', b"event: error\nd")  # How such a chunk begins.
_ROLE_ONLY = b'"role":"assistant","content":""'  # Chat opens with a chunk that holds no token.


def hook(plugin: Plugin, call_class: type[Call], app_class: Any, request_class: Any) -> None:
    """`app_class` and `request_class` are FastAPI's."""
    _hook_app(plugin, call_class, app_class)
    _hook_body(plugin, request_class)


def _hook_app(plugin: Plugin, call_class: type[Call], app_class: Any) -> None:
    original = app_class.__call__
    header = os.environ.get(wire.TENANT_HEADER_ENV, "").lower()
    tenant_header = b"" if header in wire.SECRET_HEADERS else header.encode()

    @functools.wraps(original)
    async def serve(app: Any, scope: Message, receive: Any, send: Any) -> Any:
        call = None
        try:
            call = _begin(plugin, call_class, app, scope, tenant_header)
        except Exception as error:
            plugin.failed(error)
        if call is None:
            return await original(app, scope, receive, send)
        token = current_call.set(call)
        raised: Any = None
        try:
            return await original(app, scope, _watched_receive(call, receive), _watched_send(plugin, call, send))
        except BaseException as error:
            raised = "failed" if isinstance(error, Exception) and not call.hung_up else "cancelled"
            raise
        finally:
            try:
                if raised:
                    call.end(raised)
                else:
                    call.responded()
                current_call.reset(token)
            except Exception as error:
                plugin.failed(error)

    app_class.__call__ = serve


def _begin(plugin: Plugin, call_class: type[Call], app: Any, scope: Message, tenant_header: bytes) -> Call | None:
    if scope["type"] == "lifespan":
        if call_class.is_served_by(app):
            recorder = plugin.recorder(FRONT_END)
            recorder.describe(model=call_class.model_of(app), settings=call_class.settings_of(app))
            recorder.watch_loop()
        return None
    # A mounted app is called inside its parent's call. A connection's context may also still hold its last call.
    nested = (outer := current_call.get()) is not None and not outer.over
    if scope.get("method") != "POST" or nested or not call_class.is_served_by(app):
        return None
    route, recorder = _INFERENCE_ROUTE.search(scope["path"][-64:]), plugin.recorder(FRONT_END)
    if not route or not recorder.on:
        return None
    headers = dict(scope["headers"])

    def text(name: bytes) -> str:
        return str(headers.get(name, b"").decode(errors="replace"))

    # The engine's id replaces this one, unless the call is refused before it gets there.
    request_id = text(b"x-request-id") or f"http-{os.urandom(8).hex()}"
    request = recorder.request(request_id, route=route[0], tenant=text(tenant_header))
    request.traceparent = text(b"traceparent")
    return call_class(request, scope)


def _watched_receive(call: Call, receive: Callable[[], Awaitable[Message]]) -> Callable[[], Awaitable[Message]]:
    async def watched() -> Message:
        message = await receive()
        if message["type"] == "http.disconnect":
            call.hung_up |= call.scope is not None  # After the response, the server reports one as a matter of course.
        else:
            call.request.request_bytes = (call.request.request_bytes or 0) + len(message.get("body", b""))
        return message

    return watched


def _watched_send(
    plugin: Plugin, call: Call, send: Callable[[Message], Awaitable[None]]
) -> Callable[[Message], Awaitable[None]]:
    chunk = call.request.chunk

    async def watched(message: Message) -> None:
        """Each token passes through here, so it makes few calls."""
        tokens = 0
        try:
            if not (body := message.get("body")):
                _note_start(call, message)
            elif call.streamed:
                if body[:14] in _ERRORS:
                    call.errored = True
                elif call.sent_tokens or _ROLE_ONLY not in bytes(body[:1024]):
                    tokens = call.tokens_so_far() - call.sent_tokens
        except Exception as error:
            plugin.failed(error)
        try:
            await send(message)
        except OSError:
            call.hung_up = True
            raise
        try:
            if tokens and not call.hung_up:
                call.sent_tokens += tokens
                chunk(tokens)
            if not message.get("more_body") and message["type"] == "http.response.body":
                call.responded()
        except Exception as error:
            plugin.failed(error)

    return watched


def _note_start(call: Call, message: Message) -> None:
    if message["type"] == "http.response.start":
        call.request.http_status = None if call.hung_up else message["status"]
        call.streamed = any(value.startswith(b"text/event-stream") for _, value in message.get("headers", ()))


def _hook_body(plugin: Plugin, request_class: Any) -> None:
    """FastAPI parses each body once, here. Nothing of it is kept but what `Call.read` takes."""
    original = request_class.json

    @functools.wraps(original)
    async def json(request: Any, *args: Any, **kwargs: Any) -> Any:
        body = await original(request, *args, **kwargs)
        call = current_call.get()
        if call and type(body) is dict:
            try:
                call.read(body)
            except Exception as error:
                plugin.failed(error)
        return body

    request_class.json = json
