"""`laggard recording on` and `off`."""

import argparse
import json
import socket
from pathlib import Path

from laggard.cli.parser import settings_of
from laggard.errors import LaggardError
from laggard.records import wire

MAX_REPLIES = 3


def recording(args: argparse.Namespace) -> int:
    on = ask_agent(settings_of(args).socket_path, None if args.state is None else args.state == "on")
    print(f"Recording is {'on' if on else 'off'}.")
    return 0


def ask_agent(path: Path, on: bool | None = None) -> bool:
    """Sets recording, unless `on` is None, and says how it stands."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(5)
            connection.connect(str(path))
            connection.sendall(wire.line([wire.Switch(on)]))
            with connection.makefile("rb") as replies:
                for _ in range(MAX_REPLIES):  # A heartbeat's may come before the one to this.
                    stands = bool(json.loads(replies.readline(1024))[0])
                    if on in (None, stands):
                        break
                return stands
    except (OSError, ValueError):
        raise LaggardError(f"no agent answers at {path}; start one with `laggard up`, or give its --data") from None
