"""Makes spans of calls and sends them, with the OpenTelemetry SDK. Imported only when export is on."""

import logging
from collections.abc import Iterator, Sequence
from enum import Enum

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

import laggard
from laggard.agent.export.call import ExportedCall
from laggard.agent.export.config import GRPC, ExportConfig
from laggard.errors import LaggardError
from laggard.records.latency import PHASES
from laggard.records.rows import Request
from laggard.sources.otlp.export import OWN_SCOPE

REQUEST_SPAN = "laggard.request"
_NO_STATUS = "unreachable or busy"


class _Status(logging.Handler):
    """Keeps only the status from the exporters' log, whose text can quote a header or a URL with a key in it."""

    last = _NO_STATUS

    def emit(self, record: logging.LogRecord) -> None:
        self.last = _NO_STATUS
        for argument in record.args or ():
            if isinstance(argument, Enum):
                self.last = argument.name
            elif type(argument) is int and 400 <= argument < 600:
                self.last = f"HTTP {argument}"


class SpanSender:
    """The SDK's own batch processor would not say what it drops, so the caller does the batching."""

    def __init__(self, config: ExportConfig) -> None:
        self._config, self._status, self._ended = config, _Status(), InMemorySpanExporter()
        logger = logging.getLogger("opentelemetry")
        logger.handlers, logger.propagate = [self._status], False
        provider = TracerProvider(ALWAYS_ON, _resource(), shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._ended))
        self._tracer = provider.get_tracer(OWN_SCOPE, laggard.__version__)
        self._exporter = _exporter(config)

    def batches(self, calls: list[ExportedCall]) -> Iterator[tuple[list[ExportedCall], list[ReadableSpan]]]:
        """A call's spans stay together, so that it is either sent or lost."""
        batch: list[ExportedCall] = []
        spans: list[ReadableSpan] = []
        for call in calls:
            own = self._spans(call)
            if batch and len(spans) + len(own) > self._config.max_batch_spans:
                yield batch, spans
                batch, spans = [], []
            batch.append(call)
            spans += own
        if batch:
            yield batch, spans

    def _spans(self, call: ExportedCall) -> Sequence[ReadableSpan]:
        request = call.request
        whole = self._tracer.start_span(
            REQUEST_SPAN, _caller(request), attributes=call.attributes(), start_time=request.start_ns
        )
        if request.outcome == "failed":
            whole.set_status(trace.StatusCode.ERROR)
        for phase, start_ns, end_ns in call.spans:
            if phase in PHASES and end_ns > start_ns:
                self._tracer.start_span(phase, trace.set_span_in_context(whole), start_time=start_ns).end(end_ns)
        whole.end(request.end_ns)
        spans = self._ended.get_finished_spans()
        self._ended.clear()
        return spans

    def send(self, spans: Sequence[ReadableSpan]) -> None:
        config = self._config
        for first in range(0, len(spans), config.max_batch_spans):
            if self._exporter.export(spans[first : first + config.max_batch_spans]) is not SpanExportResult.SUCCESS:
                raise LaggardError(
                    f"{config.address} does not take them over {config.protocol} ({self._status.last}); "
                    "check the endpoint, protocol, headers and certificate in OTEL_EXPORTER_OTLP_*"
                )


def _resource() -> Resource:
    resource = Resource.create()
    unnamed = str(resource.attributes[SERVICE_NAME]).startswith("unknown_service")
    return resource.merge(Resource({SERVICE_NAME: "laggard"})) if unnamed else resource


def _exporter(config: ExportConfig) -> SpanExporter:
    if config.protocol == GRPC:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(timeout=config.timeout_s)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(timeout=config.timeout_s)


def _caller(request: Request) -> Context:
    if not request.parent_span_id:
        return Context()
    parent = trace.SpanContext(int(request.trace_id, 16), int(request.parent_span_id, 16), is_remote=True)
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())
