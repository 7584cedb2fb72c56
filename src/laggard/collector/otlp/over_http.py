"""OTLP over HTTP."""

import asyncio

from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc import code_pb2, status_pb2  # type: ignore[import-untyped]

from laggard.collector.otlp.receiving import (
    BODY_TIMEOUT_S,
    BUSY,
    DECODERS,
    ENCODINGS,
    JSON,
    MAX_EXPORT_BYTES,
    PROTOBUF,
    TOO_LARGE,
    Intake,
    Take,
)
from laggard.runtime.config.flow_rules import FlowRules
from laggard.sources.otlp.export import BadExport, ExportTooLarge
from laggard.store.database import StoreError

__all__ = ["Receiver", "refusal"]

MAX_HELD_BYTES = 2 * MAX_EXPORT_BYTES  # Of all bodies together.
_RPC_CODES = {
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    413: code_pb2.RESOURCE_EXHAUSTED,
    503: code_pb2.UNAVAILABLE,
}


class Receiver(Intake):
    def __init__(self, take: Take, rules: FlowRules) -> None:
        super().__init__(take, rules)
        self._held_bytes = 0

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/traces", self.handle), web.post("/v1/{signal:metrics|logs}", self._handle_other)]

    async def handle(self, request: web.Request) -> web.Response:
        # A web page cannot send either type without asking first, so it cannot write here.
        if request.content_type not in DECODERS:
            return refusal(request, 415, f"send an export with the Content-Type {' or '.join(DECODERS)}")
        encoding = request.headers.get("Content-Encoding", "").lower() or "identity"
        if encoding not in ENCODINGS:
            return refusal(request, 415, "that Content-Encoding is not read; use gzip, deflate or none")
        body = bytearray()
        try:
            await self._read(request, body)
            return _reply(request, await asyncio.wrap_future(self.submit(bytes(body), request.content_type, encoding)))
        except BadExport as error:
            return refusal(request, 413 if isinstance(error, ExportTooLarge) else 400, str(error))
        except StoreError as error:
            return refusal(request, 503, str(error))
        finally:
            self._held_bytes -= len(body)

    async def _handle_other(self, request: web.Request) -> web.Response:
        return _reply(request, self.discard(request.match_info["signal"]))

    async def _read(self, request: web.Request, body: bytearray) -> None:
        """A slow sender holds only the bytes that it has sent, so it keeps nobody else out."""
        if (request.content_length or 0) > MAX_EXPORT_BYTES:
            raise ExportTooLarge(TOO_LARGE)
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                async for piece in request.content.iter_any():
                    body += piece
                    self._held_bytes += len(piece)
                    if len(body) > MAX_EXPORT_BYTES:
                        raise ExportTooLarge(TOO_LARGE)
                    if self._held_bytes > MAX_HELD_BYTES:
                        raise StoreError(BUSY)
        except TimeoutError:
            raise StoreError(f"the body took over {BODY_TIMEOUT_S} s to arrive; try again") from None
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
            raise BadExport("the body is cut off; send it again") from None


def refusal(request: web.Request, status: int, reason: str) -> web.Response:
    code = _RPC_CODES.get(status, code_pb2.INVALID_ARGUMENT)
    response = _reply(request, status_pb2.Status(code=code, message=reason), status)
    if status == 503:
        response.headers["Retry-After"] = "1"
    return response


def _reply(request: web.Request, message: Message, status: int = 200) -> web.Response:
    if request.content_type == PROTOBUF:
        return web.Response(body=message.SerializeToString(), status=status, content_type=PROTOBUF)
    return web.Response(body=json_format.MessageToJson(message, indent=None).encode(), status=status, content_type=JSON)
