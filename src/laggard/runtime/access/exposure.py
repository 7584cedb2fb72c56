"""What each part needs before it may listen, and to which names it answers."""

import ipaddress
from urllib.parse import urlsplit

from laggard.errors import LaggardError
from laggard.runtime.access.tls import server_identity
from laggard.runtime.access.tokens import Keys, Role, how_to_give
from laggard.runtime.config.settings import Settings

_ROLES: dict[str, tuple[Role, ...]] = {"collector": ("write", "read"), "dashboard": ("read",)}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_part(part: str, settings: Settings) -> None:
    """Raises if the collector, the dashboard or the proxy must not listen with these settings."""
    guarded = not is_loopback(settings.host) and not settings.allow_anonymous
    opened = f"--host {settings.host} opens the {part} to other machines"
    if part == "proxy":
        # Its callers' Authorization header is the upstream's, so it can ask for no token of its own.
        if guarded:
            raise LaggardError(
                f"{opened}, and only its upstream can check their keys; give --allow-anonymous if it does"
            )
        return
    keys = Keys(settings)
    missing = [role for role in _ROLES[part] if not keys.of[role].current()]
    if guarded and missing:
        wanted = " and ".join(f"a {role} token ({how_to_give(role)})" for role in missing)
        raise LaggardError(f"{opened}; give it {wanted}, or --allow-anonymous to let anyone in")
    if part == "collector":
        keys.check()
    server_identity(settings)


def answers_to(settings: Settings, host_header: str, also_url: str = "") -> bool:
    """A web page can point its own name at 127.0.0.1 and then read what answers there, so loopback checks the name."""
    if not is_loopback(settings.host):
        return True
    try:
        parts = urlsplit(f"//{host_header}")
        name, _ = parts.hostname or "", parts.port
    except ValueError:
        return False
    plain = parts.netloc == host_header and "@" not in host_header
    return plain and (is_loopback(name) or name == urlsplit(also_url).hostname)
