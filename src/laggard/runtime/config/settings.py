"""Every setting, with its default and its limits."""
# ruff: noqa: RUF009 - `_setting` gives each instance its own list or dict.

import dataclasses
import hashlib
import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

VARIABLE_PREFIX = "LAGGARD_"
_MAX_SOCKET_PATH = 100


def _setting(default: Any, about: str, limits: tuple[float, float] | None = None) -> Any:
    metadata = {"about": about, "limits": limits}
    if isinstance(default, list | dict):
        return field(default_factory=type(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, repr=False)  # It holds tokens and passwords.
class Settings:
    data: str = _setting("", "Folder for the store and the spool (default: ~/.local/share/laggard)")
    host: str = _setting("127.0.0.1", "Address to listen on. Beyond loopback it needs tokens")
    port: int = _setting(4318, "Port of OTLP over HTTP, the collector's API, /healthz and /metrics", (1, 65535))
    grpc_port: int = _setting(4317, "Port of OTLP over gRPC", (1, 65535))
    dashboard_port: int = _setting(8501, "Port of the dashboard", (1, 65535))
    dashboard: bool = _setting(True, "Whether `up`, `run` and `demo` start the dashboard")
    clickhouse: str = _setting(
        "", "A ClickHouse server, http(s)://user:password@host:8123/database (default: embedded)"
    )
    cluster: str = _setting("", "On that server: the cluster to make replicated and distributed tables on")
    evaluate: bool = _setting(
        False, "With --clickhouse: be the one collector that joins sources, rolls up and sends alerts"
    )
    judges: int = _setting(1, "Processes in which a busy collector works out verdicts", (1, 256))
    retention: dict[str, Any] = _setting({}, "Days to keep, by table")
    store_gb: float = _setting(20.0, "Disk for the embedded store; past it the oldest detail goes first", (0.01, 1e6))
    store_memory_mb: float = _setting(2048.0, "Memory for the embedded store", (256, 1e7))
    write_token: str = _setting("", "Token for sending records")
    read_token: str = _setting("", "Token for reading, and the dashboard's password")
    write_token_file: str = _setting("", "File that holds the token for sending records")
    read_token_file: str = _setting("", "File that holds the token for reading")
    allow_anonymous: bool = _setting(False, "Listen beyond loopback without tokens")
    tls_cert: str = _setting("", "PEM file of the certificate chain to serve TLS with")
    tls_key: str = _setting("", "PEM file of its private key")
    tls_ca: str = _setting("", "PEM file of the authority that signed the collector's certificate")
    collector: str = _setting("", "URL of the collector to use (default: the local one)")
    socket: str = _setting("", "The agent's Unix socket (default: agent.sock in the data folder)")
    replica: str = _setting("", "Name of this engine in reports (default: the host's name)")
    tenant_header: str = _setting("", "Request header that names the tenant (default: only the body's `user`)")
    route_header: str = _setting("", "For the proxy: request header that names the route (default: the path)")
    upstream: str = _setting("", "URL of an engine or API to put the timing proxy in front of")
    proxy_port: int = _setting(8318, "Port of that proxy", (1, 65535))
    drain_s: float = _setting(25.0, "Seconds that the proxy gives calls in flight when it is told to stop", (0, 3600))
    scrape: list[str] = _setting([], "URLs of an engine's or dcgm-exporter's metrics")
    scrape_hz: float = _setting(1.0, "Scrapes of each a second", (0.01, 10))
    sample_collectives: bool = _setting(False, "For `run`: time one collective a step on the GPU. Untried on real GPUs")
    gpu_hz: float = _setting(10.0, "GPU readings a second; 0 turns them off", (0, 100))
    own_gpus: bool = _setting(False, "Report only the GPUs of the engines that this agent records")
    host_hz: float = _setting(10.0, "Readings of each engine process a second; 0 turns them off", (0, 100))
    trace_sample: float = _setting(0.01, "Share of ordinary requests whose trace is kept", (0, 1))
    trace_kb_per_s: float = _setting(256.0, "Budget for kept traces; up to a minute of it can be saved up", (0, 1e6))
    spool_mb: float = _setting(512.0, "Batches kept on disk while the collector is away", (1, 1e7))
    labels: dict[str, str] = _setting({}, "Labels added to every request")
    slo: list[str] = _setting([], "Objectives, such as 'ttft p99 < 500ms for 5m'")
    webhook: list[str] = _setting([], "URLs that get alerts; put slack+ or alertmanager+ before one of those")
    webhook_secret: str = _setting(
        "", "Signs the default webhooks: whsec_ and base64 (default: made in the data folder)"
    )
    dashboard_url: str = _setting(
        "", "The dashboard as its readers reach it, for links in alerts (default: the local one)"
    )
    histograms: list[str] = _setting([], "More latency histograms at /metrics: by replica, shape or phase")
    flow: dict[str, Any] = _setting({}, "Phases and budgets of an application's spans")

    @property
    def data_dir(self) -> Path:
        base = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
        return Path(os.path.expanduser(self.data or f"{base}/laggard")).absolute()  # noqa: PTH111 - Path's would raise.

    @property
    def socket_path(self) -> Path:
        if self.socket:
            return Path(self.socket).absolute()
        path = self.data_dir / "agent.sock"
        if len(os.fsencode(path)) <= _MAX_SOCKET_PATH:
            return path
        name = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
        return Path(tempfile.gettempdir(), f"laggard-{os.getuid()}-{name}.sock")

    @property
    def evaluates(self) -> bool:
        return self.evaluate or not self.clickhouse

    @property
    def collector_url(self) -> str:
        return self.collector or self.local_url(self.port)

    @property
    def public_dashboard_url(self) -> str:
        return self.dashboard_url or self.local_url(self.dashboard_port)

    def local_url(self, port: int) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        scheme = "https" if self.tls_cert and port in (self.port, self.dashboard_port) else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"

    def as_environment(self) -> dict[str, str]:
        """For Laggard's own child processes. Unlike a command line, it keeps a password out of `ps`."""
        values = dataclasses.asdict(self).items()
        return {variable(name): value if isinstance(value, str) else json.dumps(value) for name, value in values}


FIELDS = {each.name: each for each in dataclasses.fields(Settings)}


def variable(name: str) -> str:
    return f"{VARIABLE_PREFIX}{name.upper()}"


def flag_of(name: str) -> str:
    return "--label" if name == "labels" else f"--{name.replace('_', '-')}"
