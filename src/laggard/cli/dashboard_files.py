"""`laggard dashboard FILE`: a collector of its own in a temporary folder, with the files imported."""

import argparse
import json
import os
import secrets
import signal
import tempfile
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from laggard.cli.extras import require
from laggard.cli.files.opening import open_files
from laggard.cli.files.upload import Upload
from laggard.cli.parser import settings_of
from laggard.cli.parts import on_stop_signals
from laggard.cli.supervisor import Supervisor
from laggard.cli.terminal import say
from laggard.dashboard import FILES_ENV
from laggard.errors import LaggardError
from laggard.runtime.access import check_part
from laggard.runtime.client import Client, client_for
from laggard.runtime.config.settings import Settings
from laggard.runtime.listening import listen

LOOPBACK = "127.0.0.1"


def show_files(args: argparse.Namespace) -> int:
    settings = settings_of(args)
    for extra in ("collector", "dashboard"):
        require(extra)
    check_part("dashboard", settings)
    listen(settings.host, settings.dashboard_port, "--dashboard-port").close()
    on_stop_signals(_exit)
    with tempfile.TemporaryDirectory(prefix="laggard-files-") as folder, ExitStack() as parts:
        private = _private(settings, folder)
        with open_files(args) as files:
            parts.enter_context(Supervisor(private)).start("collector").require()
            Upload(client := client_for(private)).send(files)
        os.environ[FILES_ENV] = json.dumps(_described(args.sources, client))
        parts.enter_context(Supervisor(replace(settings, collector=client.url))).start("dashboard").require()
        say(f"dashboard: {settings.local_url(settings.dashboard_port)}  Ctrl-C stops it.")
        threading.Event().wait()
    return 0


def _exit(*_: object) -> None:
    """By an exception, which also ends a long import. Later signals do not cut the cleaning up short."""
    on_stop_signals(signal.SIG_IGN)
    raise SystemExit(0)


def _private(settings: Settings, folder: str) -> Settings:
    """Whatever the config says, a file is not stored on a server and pages no one."""
    with listen(LOOPBACK, 0, "--port") as first, listen(LOOPBACK, 0, "--grpc-port") as second:
        port, grpc_port = first.getsockname()[1], second.getsockname()[1]
    plain = Settings(data=folder, host=LOOPBACK, port=port, grpc_port=grpc_port, slo=settings.slo, flow=settings.flow)
    # Otherwise this host's other users could read here what the dashboard's login keeps from them.
    reading = replace(plain, read_token=settings.read_token, read_token_file=settings.read_token_file)
    return replace(reading, write_token=secrets.token_hex())


def _described(sources: list[str], client: Client) -> dict[str, object]:
    tables = {name: table for name, table in client.get("health")["tables"].items() if table["rows"]}
    if not tables:
        raise LaggardError("these files hold no requests or readings to draw; `laggard report` shows what they do hold")
    last = client.get("records", table="requests", start_ns=tables.get("requests", {}).get("last_ns"))["rows"]
    return {
        "names": [Path(source).name or source for source in sources],
        "start_ns": min(table["first_ns"] for table in tables.values()),
        "end_ns": max(table["last_ns"] for table in tables.values()) + 1,
        "dated": all(request["clock"] == "epoch" for request in last),
    }
