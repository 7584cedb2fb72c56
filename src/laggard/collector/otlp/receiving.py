"""What OTLP's two transports share: an export's bytes go in, and are answered once its spans are on disk."""

import gzip
import io
import logging
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from laggard.runtime.config.flow_rules import FlowRules
from laggard.sources.otlp.export import BadExport, ExportTooLarge, wanted_by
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

log = logging.getLogger(__name__)


class Intake:
    def __init__(self, take: Take, rules: FlowRules) -> None:
        self._take, self._wanted = take, wanted_by(rules)
        self._threads = ThreadPoolExecutor(2, "otlp")
        self._places = threading.Semaphore(MAX_IN_FLIGHT)
        self._warned: set[str] = set()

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
        export = DECODERS[media_type](_unpacked(body, encoding), self._wanted, MAX_SPANS)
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
