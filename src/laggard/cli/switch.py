"""`laggard recording on` and `off`, and what else a command says to a running agent."""

import argparse
import contextlib
import json
import socket
from pathlib import Path
from typing import BinaryIO

from laggard.cli.parser import settings_of
from laggard.errors import LaggardError
from laggard.records import wire

MAX_REPLIES = 3
MAX_REPLY_BYTES = 4096
TELL_EXIT_S = 2


def recording(args: argparse.Namespace) -> int:
    on = ask_agent(settings_of(args).socket_path, None if args.state is None else args.state == "on")
    print(f"Recording is {'on' if on else 'off'}.")
    return 0


def tell_exit(path: Path, exited: wire.Exited) -> None:
    """The reply shows that the agent has read it, so the agent may be stopped next."""
    with contextlib.suppress(OSError), _sent(path, [exited, wire.Switch(None)], TELL_EXIT_S) as replies:
        replies.readline(MAX_REPLY_BYTES)


def ask_agent(path: Path, on: bool | None = None) -> bool:
    """Sets recording, unless `on` is None, and says how it stands."""
    try:
        with _sent(path, [wire.Switch(on)], timeout_s=5) as replies:
            for _ in range(MAX_REPLIES):  # A heartbeat's reply may come first, with the old state.
                stands = bool(json.loads(replies.readline(MAX_REPLY_BYTES))[0])
                if on in (None, stands):
                    break
            return stands
    except (OSError, ValueError):
        raise LaggardError(f"no agent answers at {path}; start one with `laggard up`, or give its --data") from None


def _sent(path: Path, events: list[tuple[object, ...]], timeout_s: float) -> BinaryIO:
    """Returns the agent's replies. The connection lasts until they are closed."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout_s)
        connection.connect(str(path))
        connection.sendall(wire.line(events))
        return connection.makefile("rb")
