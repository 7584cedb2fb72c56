"""`laggard dashboard FILE`: a collector of its own in a temporary folder, with the files imported."""

import argparse
import json
import os
import secrets
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from laggard.cli.extras import require
from laggard.cli.files.opening import Files, open_files
from laggard.cli.files.upload import Upload
from laggard.cli.parser import settings_of
from laggard.cli.parts import on_stop_signals
from laggard.cli.supervisor import Supervisor
from laggard.cli.terminal import say
from laggard.dashboard import FILE_LABEL, FILES_ENV
from laggard.errors import LaggardError
from laggard.files import otlp_json
from laggard.files.inputs import GPU_READERS, Inputs
from laggard.files.load import describe_files
from laggard.records.answers.files import FilesRead
from laggard.records.own_figures import OnlySummary
from laggard.records.rows import MAX_LABEL_CHARS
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
        collector, client = parts.enter_context(Supervisor(private)), client_for(private)
        with open_files(args) as files:
            collector.start("collector").require()
            sides, read = _store(files, Upload(client))
        opened = {"names": _names(args.sources), "sides": sides, "read": read, **_extent(client)}
        (described := Path(folder, "files.json")).write_text(json.dumps(opened))
        os.environ[FILES_ENV] = str(described)
        dashboard = parts.enter_context(Supervisor(replace(settings, collector=client.url)))
        dashboard.start("dashboard").require()
        say(f"dashboard: {settings.local_url(settings.dashboard_port)}  Ctrl-C stops it.")
        while True:
            collector.tend()
            dashboard.tend()
            time.sleep(0.2)


def _names(sources: list[str]) -> list[str]:
    """Base names, unless two would be the same."""
    names = [Path(source).name or source for source in sources]
    return [name[-MAX_LABEL_CHARS:] for name in (names if len(set(names)) == len(names) else sources)]


def _sides(inputs: Inputs) -> dict[str, Inputs]:
    """A side for each recording, or for each client's file. Empty with spans or both kinds, which show one run."""
    logs = inputs.request_files
    if (inputs.folders and logs) or any(reader is otlp_json.READER for _, reader in logs):
        return {}
    sides = [Inputs([folder]) for folder in inputs.folders] or [Inputs() for _ in logs]
    if len(sides) < 2:
        return {}
    place = -1
    for file, reader in inputs.files:  # A GPU log goes with the file before it.
        place += reader not in GPU_READERS
        sides[max(0, place)].files.append((file, reader))
    return dict(zip(_names([*map(str, inputs.folders), *(file.name for file, _ in logs)]), sides, strict=True))


def _store(files: Files, upload: Upload) -> tuple[list[str], FilesRead]:
    """The names of the sides, if there are several, and what was read."""
    stored = []
    if not (sides := _sides(files.inputs)):
        upload.send_as_placed(files)
    for name, inputs in sides.items():
        with suppress(OnlySummary):  # Its note says so.
            upload.send_as_placed(files._replace(inputs=inputs), {FILE_LABEL: name})
            stored.append(name)
    read, counts = describe_files(files.inputs), upload.counts()
    if repeated := counts["already_stored"]:
        read["notes"].append(f"{repeated:,} rows repeat earlier ones, and count once.")
    if refused := counts["rejected"]:
        read["notes"].append(f"{refused:,} rows could not be stored.")
    return stored if len(stored) > 1 else [], read


def _exit(*_: object) -> None:
    """Raises, so that a long import ends too. Later signals are ignored, so that the clean-up can finish."""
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


def _extent(client: Client) -> dict[str, object]:
    tables = {name: table for name, table in client.get("health")["tables"].items() if table["rows"]}
    if not tables:
        raise LaggardError("these files hold no requests or readings to draw; `laggard report` shows what they do hold")
    last = client.get("records", table="requests", start_ns=tables.get("requests", {}).get("last_ns"))["rows"]
    return {
        "start_ns": min(table["first_ns"] for table in tables.values()),
        "end_ns": max(table["last_ns"] for table in tables.values()) + 1,
        "dated": all(request["clock"] == "epoch" for request in last),
    }
