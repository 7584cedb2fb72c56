"""OTLP over gRPC."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import grpc
from google.protobuf.message import Message

from laggard.collector.otlp_intake import MAX_EXPORT_BYTES, MAX_IN_FLIGHT, PROTOBUF, Intake
from laggard.errors import LaggardError
from laggard.ports import listen
from laggard.sources.otlp import BadExport, ExportTooLarge
from laggard.store.database import StoreError

_FLAG = "--grpc-port"
_GRACE_S = 3
# With SO_REUSEPORT, gRPC's default, a second collector would silently take half of the exports.
_OPTIONS = (("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_EXPORT_BYTES))


@contextmanager
def grpc_server(receiver: Intake, host: str, port: int) -> Iterator[int]:
    """Serves on threads of its own, and gives the port."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with listen(host, port, _FLAG) as probe:  # gRPC does not say why it cannot bind.
        address = probe.getsockname()[0]
    services = [
        _service("trace.v1.TraceService", partial(_export, receiver)),
        _service("metrics.v1.MetricsService", lambda *_: receiver.discard("metrics")),
        _service("logs.v1.LogsService", lambda *_: receiver.discard("logs")),
    ]
    # The spare threads answer UNAVAILABLE. gRPC's own limit on calls answers with a status that is not retried.
    with ThreadPoolExecutor(MAX_IN_FLIGHT + 2, "grpc") as threads:
        server = grpc.server(threads, services, options=_OPTIONS)
        try:
            bound = server.add_insecure_port(f"[{address}]:{port}" if ":" in address else f"{address}:{port}")
        except RuntimeError:
            raise LaggardError(f"cannot listen on {host}:{port}; check --host and {_FLAG}") from None
        server.start()
        try:
            yield bound
        finally:
            server.stop(_GRACE_S).wait()


def _service(name: str, export: Callable[[bytes, grpc.ServicerContext], Message]) -> grpc.GenericRpcHandler:
    method: grpc.RpcMethodHandler[bytes, Message] = grpc.unary_unary_rpc_method_handler(
        export, response_serializer=lambda reply: reply.SerializeToString()
    )
    return grpc.method_handlers_generic_handler(f"opentelemetry.proto.collector.{name}", {"Export": method})


def _export(receiver: Intake, body: bytes, context: grpc.ServicerContext) -> Message:
    try:
        return receiver.submit(body, PROTOBUF).result()
    except ExportTooLarge as error:
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
    except BadExport as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except StoreError as error:
        context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
