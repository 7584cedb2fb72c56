"""Which extra a command needs."""

from importlib.util import find_spec

from laggard.errors import LaggardError
from laggard.runtime.config.settings import Settings

MODULES = {
    "agent": (
        *("cachetools", "fastdigest", "httptools", "msgspec", "opentelemetry.exporter.otlp", "opentelemetry.sdk"),
        *("numpy", "prometheus_client", "psutil", "pynvml", "uvloop"),
    ),
    "collector": (
        *("aiohttp", "chdb", "clickhouse_connect", "grpc", "msgspec", "numpy", "opentelemetry.proto"),
        *("cachetools", "prometheus_client", "pyarrow"),
    ),
    "dashboard": ("cachetools", "plotly", "streamlit"),
}


def require(extra: str, *only: str) -> None:
    """`only` names the modules that this use needs, if not all of the extra's."""
    if missing := [module for module in only or MODULES[extra] if not _is_installed(module)]:
        raise LaggardError(
            f"the `{extra}` extra is not installed (no {missing[0]}); add laggard[{extra}] with "
            f"pip install '.[{extra}]' in a clone of Laggard, or '.[all]' for everything"
        )


def require_readers() -> None:
    require("collector", "chardet", "dateutil", "msgspec", "numpy")


def require_for(part: str, settings: Settings) -> None:
    """A collector on a server does without the embedded store, as its image does."""
    extra = "agent" if part == "proxy" else part
    require(extra, *(module for module in MODULES[extra] if module != "chdb"))
    if part == "collector" and not settings.clickhouse and not _is_installed("chdb"):
        raise LaggardError(
            "the embedded store is not installed; give --clickhouse, or add it with pip install '.[collector]' "
            "(in the image: --build-arg EMBEDDED=true)"
        )


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing too.
        return False
