"""Starts Streamlit with defaults that are safe beside a production engine."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from streamlit import net_util
from streamlit.web import bootstrap

from laggard.client import Client, is_loopback
from laggard.dashboard.colours import BLUE
from laggard.ports import listen
from laggard.settings import Settings

log = logging.getLogger(__name__)


def run_dashboard(settings: Settings, ready: Callable[[], None]) -> None:
    host, port = settings.host, settings.dashboard_port
    listen(host, port, "--dashboard-port").close()
    os.environ["LAGGARD_COLLECTOR"] = Client(settings.collector_url).url
    # Streamlit asks an outside service for this machine's address when a page of another origin connects.
    vars(net_util).update(get_external_ip=lambda: None, get_internal_ip=lambda: None)
    options = {
        "server.address": host,
        "server.port": port,
        "server.allowedHosts": ["localhost", "127.0.0.1", "::1", host] if is_loopback(host) else [],
        "server.headless": True,
        "server.fileWatcherType": "none",
        "browser.serverAddress": host,
        "browser.gatherUsageStats": False,
        "client.showErrorDetails": "none",
        "client.showErrorLinks": False,
        "client.toolbarMode": "minimal",
        "client.disableDataExport": True,  # A spreadsheet would run a tenant named "=…" as a formula.
        "runner.magicEnabled": False,
        "global.developmentMode": False,
        "logger.level": "warning",
        "logger.enableRich": False,
        "logger.hideWelcomeMessage": True,
        # One for each, since a theme without both no longer follows the system's light or dark.
        "theme.light.primaryColor": BLUE,
        "theme.dark.primaryColor": BLUE,
    }
    bootstrap.load_config_options(options)
    threading.Thread(target=_when_listening, args=(host, port, ready), daemon=True).start()
    bootstrap.run(str(Path(__file__).with_name("app.py")), False, [], options)


def _when_listening(host: str, port: int, ready: Callable[[], None]) -> None:
    while True:
        time.sleep(0.1)
        try:
            socket.create_connection((host, port), timeout=1).close()
        except OSError:
            continue
        log.info("listening on port %d", port)
        return ready()
