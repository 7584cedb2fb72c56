"""Listening sockets, with an error that says what to do."""

import errno
import socket

from laggard.errors import LaggardError


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LaggardError(f"port {port} is taken; stop what listens there, or give another {flag}") from None
        raise LaggardError(f"cannot listen on {host}:{port} ({error.strerror}); check --host and {flag}") from None
