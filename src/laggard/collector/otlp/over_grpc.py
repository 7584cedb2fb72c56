"""OTLP over gRPC."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import grpc
from google.protobuf.message import Message

from laggard.collector.otlp.over_http import Receiver
from laggard.collector.otlp.receiving import BODY_TIMEOUT_S, MAX_EXPORT_BYTES, MAX_IN_FLIGHT, PROTOBUF
from laggard.errors import LaggardError
from laggard.runtime.access.connections import FIRST_REQUEST_S, IDLE_S
from laggard.runtime.access.tls import Identity, server_identity
from laggard.runtime.access.tokens import Keys
from laggard.runtime.access.watched import Watched
from laggard.runtime.config.settings import Settings
from laggard.runtime.ports import listen
from laggard.sources.otlp.export import BadExport, ExportTooLarge
from laggard.store.database import StoreError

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
