"""Every setting, from flags, the environment (LAGGARD_<NAME>) and a TOML file, in that order of precedence."""

import dataclasses
import difflib
import hashlib
import json
import os
import re
import socket
import tempfile
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from laggard.errors import LaggardError
from laggard.flow_rules import parse_flow_rules
from laggard.objectives import parse_objective
from laggard.receivers import parse_receiver, parse_secret
from laggard.records.rows import MAX_LABEL_CHARS
from laggard.records.wire import SECRET_HEADERS
from laggard.retention import parse_retention

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 1 << 20
MAX_LABELS = 16
_MAX_SOCKET_PATH = 100
_SWITCH = {"1": True, "true": True, "0": False, "false": False}


def _setting(default: Any, about: str, limits: tuple[float, float] | None = None) -> Any:
    return field(default=default, metadata={"about": about, "limits": limits})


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
        False, "With --clickhouse: be the one collector that joins sources, stores verdicts and sends alerts"
    )
    judges: int = _setting(1, "Processes in which a busy collector works out verdicts", (1, 256))
    retention: dict[str, Any] = field(default_factory=dict, metadata={"about": "Days to keep, by table"})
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
    scrape: list[str] = field(
        default_factory=list, metadata={"about": "URLs of an engine's or dcgm-exporter's metrics"}
    )
    scrape_hz: float = _setting(1.0, "Scrapes of each a second", (0.01, 10))
    sample_collectives: bool = _setting(False, "For `run`: time one collective a step on the GPU. Untried on real GPUs")
    gpu_hz: float = _setting(10.0, "GPU readings a second; 0 turns them off", (0, 100))
    own_gpus: bool = _setting(False, "Report only the GPUs of the engines that this agent records")
    host_hz: float = _setting(10.0, "Readings of each engine process a second; 0 turns them off", (0, 100))
    trace_sample: float = _setting(0.01, "Share of ordinary requests whose trace is kept", (0, 1))
    trace_kb_per_s: float = _setting(256.0, "Budget for kept traces; up to a minute of it can be saved up", (0, 1e6))
    spool_mb: float = _setting(512.0, "Batches kept on disk while the collector is away", (1, 1e7))
    labels: dict[str, str] = field(default_factory=dict, metadata={"about": "Labels added to every request"})
    slo: list[str] = field(default_factory=list, metadata={"about": "Objectives, such as 'ttft p99 < 500ms for 5m'"})
    webhook: list[str] = field(
        default_factory=list,
        metadata={"about": "URLs that get alerts; put slack+ or alertmanager+ before one of those"},
    )
    webhook_secret: str = _setting(
        "", "Signs the default webhooks: whsec_ and base64 (default: made in the data folder)"
    )
    dashboard_url: str = _setting(
        "", "The dashboard as its readers reach it, for links in alerts (default: the local one)"
    )
    flow: dict[str, Any] = field(
        default_factory=dict, metadata={"about": "Phases and budgets of an application's spans"}
    )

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
    def replica_name(self) -> str:
        return self.replica or socket.gethostname()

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
        return {_variable(name): value if isinstance(value, str) else json.dumps(value) for name, value in values}


FIELDS = {each.name: each for each in dataclasses.fields(Settings)}


def load_settings(flags: Mapping[str, Any], config: str | None = None) -> Settings:
    """`flags` holds None for what was not given."""
    values = _from_file(Path(config)) if config else {}
    for name in FIELDS:
        text = os.environ.get(_variable(name), "")
        # Kubernetes sets LAGGARD_PORT=tcp://… for a service of that name.
        if text and not text.startswith("tcp://"):
            values[name] = _checked(name, _parsed(name, text), _variable(name))
        if flags.get(name) is not None:
            values[name] = _checked(name, flags[name], f"--{name.replace('_', '-')}")
    return Settings(**values)


def _variable(name: str) -> str:
    return f"LAGGARD_{name.upper()}"


def _parsed(name: str, text: str) -> Any:
    try:
        return (
            text
            if FIELDS[name].type is str
            else _SWITCH[text.lower()]
            if FIELDS[name].type is bool
            else json.loads(text)
        )
    except (KeyError, ValueError, RecursionError):
        return text


def _from_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
        if len(raw) > MAX_CONFIG_BYTES:
            raise LaggardError(f"{path}: over 1 MiB, so not a config file; check the path after --config")
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        table = tomllib.loads(re.sub(r"\r\n?", "\n", text).rstrip("\x1a"))
    except OSError as error:
        raise LaggardError(f"{path}: cannot be read ({error.strerror}); check the path after --config") from None
    except (ValueError, RecursionError) as error:
        raise LaggardError(f"{path}: not valid TOML ({error}); write settings like port = 4318") from None
    if str(table.pop("version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise LaggardError(f"{path}: its `version` is not {CONFIG_VERSION}; upgrade Laggard, or remove that line")
    values = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in FIELDS:
            close = difflib.get_close_matches(name.lower(), FIELDS, n=1)
            fix = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(FIELDS)}"
            raise LaggardError(f"{path}: unknown setting {key!r}; {fix}")
        values[name] = _checked(name, value, f"{path}: {key}", partial(_place, path, text, key))
    return values


def _place(path: Path, text: str, key: str, value: str) -> str:
    """The line that holds the value, or else its key, since a value may be written with escapes."""
    lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if not line.lstrip().startswith("#")]
    holding = (n for wanted in (f'"{value}"', f"'{value}'", key) for n, line in lines if wanted in line)
    return f"{path}, line {next(holding, 1)}: {key}"


def _checked(name: str, value: Any, where: str, where_is: Callable[[str], str] | None = None) -> Any:
    kind, limits = FIELDS[name].type, FIELDS[name].metadata.get("limits")
    if limits:
        if type(value) not in (int, kind) or not limits[0] <= value <= limits[1]:
            raise LaggardError(f"{where} is {value!r}; give a number from {limits[0]:g} to {limits[1]:g}")
    elif name == "labels":
        texts = [*value, *value.values()] if isinstance(value, dict) and len(value) <= MAX_LABELS else [None]
        if not all(isinstance(text, str) and len(text) <= MAX_LABEL_CHARS for text in texts):
            raise LaggardError(f'{where} is not a table of up to {MAX_LABELS} short texts; write labels.zone = "b"')
    elif name in _LISTS:
        value, (most, example, check) = [value] if isinstance(value, str) else value, _LISTS[name]
        if not isinstance(value, list) or len(value) > most or not all(isinstance(each, str) for each in value):
            raise LaggardError(f'{where} is not a list of up to {most} texts; write {name} = ["{example}"]')
        for each in value:
            check(each, where_is(each) if where_is else where)
    elif name == "retention":
        parse_retention(value, where)
    elif name == "flow":
        parse_flow_rules(value, where)
    elif type(value) is not kind:
        raise LaggardError(f"{where} has the wrong type; give {'true or false' if kind is bool else 'text in quotes'}")
    elif kind is str and "\0" in value:
        raise LaggardError(f"{where} holds a NUL character, which no path or name can; remove it")
    elif name in ("clickhouse", "collector", "upstream", "dashboard_url") and value:
        check_url(value, where)
    elif name.endswith("_header") and value.lower() in SECRET_HEADERS:
        raise LaggardError(f"{where} is {value}, which carries keys, and keys are never stored; name another header")
    elif name == "webhook_secret" and value:
        parse_secret(value, where)
    elif name == "replica" and (len(value) > MAX_LABEL_CHARS or not value.isprintable()):
        raise LaggardError(f"{where} is not a name; give up to {MAX_LABEL_CHARS} printable characters")
    return value


def check_url(url: str, where: str) -> None:
    """The URL is not repeated, since it may hold a password."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or any(char.isspace() for char in url):
        raise LaggardError(f"{where} is not an HTTP URL; write it as http://host:port")


# The most entries, an example, and what checks one.
_LISTS: dict[str, tuple[int, str, Callable[[str, str], object]]] = {
    "scrape": (8, "http://host:8000/metrics", check_url),
    "slo": (50, "ttft p99 < 500ms for 5m", parse_objective),
    "webhook": (16, "https://example.com/hook", parse_receiver),
}
