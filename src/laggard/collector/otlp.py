"""Takes in spans over OTLP, by HTTP and by gRPC."""

import asyncio
import gzip
import io
import logging
import os
import threading
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import grpc
from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc import code_pb2, status_pb2  # type: ignore[import-untyped]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from laggard.errors import LaggardError
from laggard.runtime.access import Identity, Keys, Watched, server_identity
from laggard.runtime.config.settings import Settings
from laggard.runtime.listening import FIRST_REQUEST_S, IDLE_S, listen
from laggard.sources.otlp.export import BadExport, ExportTooLarge
from laggard.sources.otlp.from_json import decode_json
from laggard.sources.otlp.from_protobuf import decode_protobuf
from laggard.sources.spans import Span
from laggard.store.database import StoreError

MAX_EXPORT_BYTES = 64 << 20  # Before and after decompression.
MAX_SPANS = 50_000
MAX_IN_FLIGHT = 16
BODY_TIMEOUT_S = 30
PROTOBUF, JSON = "application/x-protobuf", "application/json"
DECODERS = {PROTOBUF: decode_protobuf, JSON: decode_json}
ENCODINGS = ("identity", "gzip", "deflate")
BUSY = "the collector is busy; try again"
TOO_LARGE = f"the export is over {MAX_EXPORT_BYTES >> 20} MiB unpacked; send smaller batches"

Take = Callable[[list[Span], int], None]  # Given the valid spans and the count of the others.


MAX_HELD_BYTES = 2 * MAX_EXPORT_BYTES  # Of all bodies together.
_RPC_CODES = {
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    413: code_pb2.RESOURCE_EXHAUSTED,
    503: code_pb2.UNAVAILABLE,
}
MAX_CONNECTIONS = 4096  # Each exporter keeps its own open.
MAX_CALLS_A_CONNECTION = 64
_FLAG = "--grpc-port"
_GRACE_S = 3
_GRPC_OPTIONS = (
    ("grpc.so_reuseport", 0),  # With it, gRPC's default, a second collector would silently take half of the exports.
    ("grpc.max_receive_message_length", MAX_EXPORT_BYTES),
    ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS),
    ("grpc.max_concurrent_streams", MAX_CALLS_A_CONNECTION),
    ("grpc.server_handshake_timeout_ms", int(FIRST_REQUEST_S * 1000)),
    ("grpc.max_connection_idle_ms", int(IDLE_S * 1000)),
)

log = logging.getLogger(__name__)


class Receiver:
    """Answers an export once its spans are on disk. It has HTTP's routes, and `grpc_server` submits to it too."""

    def __init__(self, take: Take) -> None:
        self._take = take
        self._threads = ThreadPoolExecutor(2, "otlp")
        self._places = threading.Semaphore(MAX_IN_FLIGHT)
        self._warned: set[str] = set()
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

    def submit(self, body: bytes, media_type: str, encoding: str = "identity") -> Future[ExportTraceServiceResponse]:
        """It, or the future, raises `StoreError` if the sender should try again, and `BadExport` if not."""
        if not self._places.acquire(blocking=False):
            raise StoreError(BUSY)
        future = self._threads.submit(self._store, body, media_type, encoding)
        future.add_done_callback(lambda _: self._places.release())
        return future

    def discard(self, signal: str) -> ExportTraceServiceResponse:
        """SDKs send metrics and logs to the same endpoint. The answers to all three have one shape on the wire."""
        response = ExportTraceServiceResponse()
        advice = f"Laggard reads traces and discards {signal}; set OTEL_{signal.upper()}_EXPORTER=none on the sender"
        response.partial_success.error_message = advice
        self._warn_once(advice)
        return response

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _store(self, body: bytes, media_type: str, encoding: str) -> ExportTraceServiceResponse:
        export = DECODERS[media_type](_unpacked(body, encoding), MAX_SPANS)
        rejected = export.rejected.total()
        if export.spans or rejected:
            self._take(export.spans, rejected)
        response = ExportTraceServiceResponse()
        if rejected:
            reasons = (f"{count} because {why}" for why, count in export.rejected.most_common())
            response.partial_success.rejected_spans = rejected
            response.partial_success.error_message = f"left out spans: {'; '.join(reasons)}"
        for why in export.rejected:
            self._warn_once(f"left out a span because {why}")
        return response

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


def _unpacked(body: bytes, encoding: str) -> bytes:
    try:
        if encoding == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_EXPORT_BYTES + 1)
        elif encoding == "deflate" and body:
            inflater = zlib.decompressobj()
            body = inflater.decompress(body, MAX_EXPORT_BYTES + 1)
            if not inflater.eof and len(body) <= MAX_EXPORT_BYTES:
                raise EOFError
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise BadExport(f"the body is not {encoding}, or is cut off; check its Content-Encoding") from None
    if len(body) > MAX_EXPORT_BYTES:
        raise ExportTooLarge(TOO_LARGE)
    return body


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


@contextmanager
def grpc_server(receiver: Receiver, host: str, port: int, settings: Settings | None = None) -> Iterator[int]:
    """Serves on threads of its own, and gives the port. `settings` has the tokens and the certificate."""
    settings = settings or Settings()
    keys, identity = Keys(settings), server_identity(settings)
    keys.check()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with listen(host, port, _FLAG) as probe:  # gRPC does not say why it cannot bind.
        address = probe.getsockname()[0]
    place = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    services = [
        _grpc_service("trace.v1.TraceService", keys, partial(_export, receiver)),
        _grpc_service("metrics.v1.MetricsService", keys, lambda *_: receiver.discard("metrics")),
        _grpc_service("logs.v1.LogsService", keys, lambda *_: receiver.discard("logs")),
    ]
    # The spare threads answer UNAVAILABLE. gRPC's own limit on calls answers with a status that is not retried.
    with ThreadPoolExecutor(MAX_IN_FLIGHT + 2, "grpc") as threads:
        server = grpc.server(threads, services, options=_GRPC_OPTIONS)
        try:
            bound = (
                server.add_secure_port(place, _credentials(identity)) if identity else server.add_insecure_port(place)
            )
        except RuntimeError:
            raise LaggardError(f"cannot listen on {host}:{port}; check --host and {_FLAG}") from None
        server.start()
        try:
            yield bound
        finally:
            server.stop(_GRACE_S).wait()


def _credentials(identity: Watched[Identity]) -> grpc.ServerCredentials:
    served = identity.get()

    def configuration() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(served.key, served.chain)])

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        nonlocal served
        before, served = served, identity.get()
        return None if served is before else configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), renewed)  # type: ignore[arg-type]


def _grpc_service(
    name: str, keys: Keys, export: Callable[[bytes, grpc.ServicerContext], Message]
) -> grpc.GenericRpcHandler:
    def call(messages: Iterator[bytes], context: grpc.ServicerContext) -> Message:
        if denial := keys.deny("write", str(dict(context.invocation_metadata()).get("authorization", ""))):
            code = grpc.StatusCode.PERMISSION_DENIED if denial.known else grpc.StatusCode.UNAUTHENTICATED
            context.abort(code, denial.reason)
        return export(_first_message(messages, context), context)

    # On the wire a stream of one message is a unary call, but gRPC would read a unary call's body before its token.
    method: grpc.RpcMethodHandler[bytes, Message] = grpc.stream_unary_rpc_method_handler(
        call, response_serializer=lambda reply: reply.SerializeToString()
    )
    return grpc.method_handlers_generic_handler(f"opentelemetry.proto.collector.{name}", {"Export": method})


def _first_message(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
    late = threading.Timer(BODY_TIMEOUT_S, context.cancel)  # A silent sender would hold its thread for good.
    late.start()
    try:
        return next(messages)
    except StopIteration:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call holds no export; send one")
    finally:
        late.cancel()


def _export(receiver: Receiver, body: bytes, context: grpc.ServicerContext) -> Message:
    try:
        return receiver.submit(body, PROTOBUF).result()
    except ExportTooLarge as error:
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
    except BadExport as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except StoreError as error:
        context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
