"""Which extra a command needs."""

from importlib.util import find_spec

from laggard.errors import LaggardError

MODULES = {
    "agent": ("fastdigest", "msgspec", "psutil", "pynvml"),
    "collector": ("aiohttp", "chdb", "clickhouse_connect", "msgspec", "numpy", "prometheus_client", "pyarrow"),
    "dashboard": ("plotly", "streamlit"),
}


def require(extra: str, *only: str) -> None:
    """`only` names the modules that this use needs, if not all of the extra's."""
    if missing := [module for module in only or MODULES[extra] if find_spec(module) is None]:
        raise LaggardError(
            f"the `{extra}` extra is not installed (no {missing[0]}); add laggard[{extra}] with "
            f"pip install '.[{extra}]' in a clone of Laggard, or '.[all]' for everything"
        )
