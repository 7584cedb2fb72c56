"""The OTEL_* variables that say whether and how to export. The SDK and its exporters read the others themselves."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from laggard.errors import LaggardError
from laggard.runtime.config.loading import check_url

GRPC, HTTP = "grpc", "http/protobuf"
_GRPC_PORT = 4317
_MAX_SHOWN_CHARS = 60
_MAX_NUMBER = 10**9
# Whatever is asked for, so that the agent stays small.
MAX_QUEUED_REQUESTS = 4096
MAX_BATCH_SPANS = 2048


@dataclass(frozen=True)
class ExportConfig:
    protocol: str
    address: str  # To show: host and port, without a password.
    timeout_s: float
    delay_s: float
    max_queued_requests: int
    max_batch_spans: int


def export_config(environment: Mapping[str, str]) -> ExportConfig | None:
    """None when export is off."""
    variables = {name: value.strip() for name, value in environment.items() if value.strip()}
    endpoint_name = _for_traces(variables, "ENDPOINT")
    endpoint = variables.get(endpoint_name, "")
    exporters = variables.get("OTEL_TRACES_EXPORTER", "otlp" if endpoint else "").lower()
    if (
        "otlp" not in map(str.strip, exporters.split(","))
        or variables.get("OTEL_SDK_DISABLED", "").lower() == "true"
        or variables.get("OTEL_TRACES_SAMPLER", "").lower() == "always_off"
    ):
        return None
    bare = bool(endpoint) and "://" not in endpoint  # As gRPC allows.
    url = f"http://{endpoint}" if bare else endpoint or "http://localhost"
    check_url(url, endpoint_name)
    protocol_name = _for_traces(variables, "PROTOCOL")
    protocol = variables.get(protocol_name, GRPC if bare or urlsplit(url).port == _GRPC_PORT else HTTP).lower()
    if protocol not in (GRPC, HTTP):
        raise LaggardError(f"{protocol_name} is {protocol[:20]!r}; give {GRPC} or {HTTP}")
    if bare and protocol == HTTP:
        check_url(endpoint, endpoint_name)
    return ExportConfig(
        protocol,
        address=urlsplit(url).netloc.rpartition("@")[2][:_MAX_SHOWN_CHARS],
        # Python's exporters take the first in seconds and other languages' in milliseconds, so it can be huge.
        timeout_s=min(
            _number(variables, _for_traces(variables, "TIMEOUT"), 10, 0.001),
            _number(variables, "OTEL_BSP_EXPORT_TIMEOUT", 30_000, 1) / 1000,
        ),
        delay_s=_number(variables, "OTEL_BSP_SCHEDULE_DELAY", 5000, 0) / 1000,
        max_queued_requests=min(int(_number(variables, "OTEL_BSP_MAX_QUEUE_SIZE", 2048, 1)), MAX_QUEUED_REQUESTS),
        max_batch_spans=min(int(_number(variables, "OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512, 1)), MAX_BATCH_SPANS),
    )


def _for_traces(variables: Mapping[str, str], setting: str) -> str:
    specific = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
    return specific if specific in variables else f"OTEL_EXPORTER_OTLP_{setting}"


def _number(variables: Mapping[str, str], name: str, default: float, least: float) -> float:
    with suppress(ValueError):
        if least <= (number := float(variables.get(name, default))) <= _MAX_NUMBER:
            return number
    raise LaggardError(f"{name} is {variables[name][:20]!r}; give a number from {least:g} to {_MAX_NUMBER:,}")
