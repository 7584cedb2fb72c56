"""`laggard recording on` and `off`, and what else a command says to a running agent."""

import argparse
import contextlib
import json
import socket
from pathlib import Path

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
    """An older agent is not told, since it would count the event as unreadable."""
    with contextlib.suppress(OSError, ValueError, TypeError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(TELL_EXIT_S)
        connection.connect(str(path))
        connection.sendall(wire.line([wire.Switch(None)]))
        with connection.makefile("rb") as replies:
            if len(json.loads(replies.readline(MAX_REPLY_BYTES))) > wire.Reply._fields.index("replica"):
                connection.sendall(wire.line([exited]))


def ask_agent(path: Path, on: bool | None = None) -> bool:
    """Sets recording, unless `on` is None, and says how it stands."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(5)
            connection.connect(str(path))
            connection.sendall(wire.line([wire.Switch(on)]))
            with connection.makefile("rb") as replies:
                for _ in range(MAX_REPLIES):  # A heartbeat's may come before the one to this.
                    stands = bool(json.loads(replies.readline(MAX_REPLY_BYTES))[0])
                    if on in (None, stands):
                        break
                return stands
    except (OSError, ValueError):
        raise LaggardError(f"no agent answers at {path}; start one with `laggard up`, or give its --data") from None
